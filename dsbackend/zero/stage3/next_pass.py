"""Prefetching from the update into the pass that follows it.

The all-gathers start as soon as their units have been updated, and are waited for before the step returns. So nothing
is in flight between steps, and user code meets only what it meets after a forward: some units that are still gathered.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.zero.stage3.order import SAME_CALLS_ADVICE, CollectiveOrder, OrderCursor
from dsbackend.zero.stage3.residency import Unit


class NextPass:
    """The cursor of a pass that has yet to begin.

    One rank may drop the gathered weights alone, as when it writes to its shards. So the ranks agree at the start of
    the pass on whether to use them. A program in which they go to waste gets them less and less often.
    """

    def __init__(self, units: Sequence[Unit], group: Group, unreserve: Callable[[int], None]) -> None:
        self._units = units
        self._group = group
        self._unreserve = unreserve
        self._cursor: OrderCursor | None = None
        self._has_prefetched = False  # Unlike the cursor, it is the same on all ranks.
        self._num_wasted = 0  # In a row.
        self._updates_to_skip = 0

    def is_due(self) -> bool:
        """Every rank calls it once in each update."""
        self._updates_to_skip -= 1
        return self._updates_to_skip < 0

    @contextmanager
    def prefetching(self, cursor: OrderCursor) -> Iterator[OrderCursor]:
        self._cursor = cursor
        yield cursor
        buckets = [bucket for unit in cursor.reserved_units for bucket in self._units[unit].sharded_buckets]
        self._has_prefetched = bool(cursor.reserved_units)
        for bucket in buckets:
            bucket.wait_for_weights()
        # A write through a view that user code has kept would not reach the gathered weights.
        if not self._has_prefetched or any(bucket.may_have_aliases for bucket in buckets):
            self.cancel()

    def cancel(self) -> None:
        """Free what has been gathered. It needs no other rank."""
        cursor, self._cursor = self._cursor, None
        for unit in cursor.reserved_units if cursor else ():
            self._unreserve(unit)

    def take(self, order: CollectiveOrder, call: str) -> OrderCursor | None:
        """Every rank calls it at the start of a pass. Returns the cursor if that pass is the expected one."""
        if not self._has_prefetched:
            self.cancel()  # An update that failed may have left some.
            return None
        self._has_prefetched = False
        is_wasted = self._cursor is None or self._cursor.order is not order
        if control.checked_all_reduce_flags(self._group, call, is_wasted, 1, SAME_CALLS_ADVICE):
            self.cancel()
            self._updates_to_skip = 2**self._num_wasted - 1
            self._num_wasted += 1
            return None
        self._num_wasted = 0
        cursor, self._cursor = self._cursor, None
        return cursor
