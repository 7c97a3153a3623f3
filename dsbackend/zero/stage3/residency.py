"""Which of stage 3's units are unsharded right now, and why."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch.autograd.graph import Node
from torch.nn import Parameter

from dsbackend.zero.bucket import Bucket, BufferState
from dsbackend.zero.gradient import Gradient

# The reasons for which a unit's parameters are in use, as bits.
FORWARD = 1  # Its module is running.
BACKWARD = 2  # Autograd is between its outputs and its inputs.
HELD = 4  # It is used outside its module, so it cannot safely be resharded before the pass ends.


@dataclass(eq=False)
class Unit:
    """The buckets of one block, which are unsharded and resharded together."""

    index: int
    buckets: list[Bucket]
    gradients: list[Gradient]
    untrained: list[Parameter]  # They get gradients that no optimizer wants.
    uses: int = 0
    reservations: int = 0  # All-gathers that the collective order has started and not yet passed.
    is_unsharded: bool = False
    sharded_buckets: list[Bucket] = field(init=False)
    numel: int = field(init=False)

    def __post_init__(self) -> None:
        self._measure()

    def replace_buckets(self, old: Collection[Bucket], new: "Unit") -> None:
        """Drop the buckets that are among `old`, and take those of `new`."""
        moved = {param for bucket in new.buckets for param in bucket.params}
        self.buckets = [bucket for bucket in self.buckets if bucket not in old] + new.buckets
        self.gradients = [gradient for gradient in self.gradients if gradient.bucket not in old] + new.gradients
        self.untrained = [param for param in self.untrained if param not in moved] + new.untrained
        self._measure()

    def _measure(self) -> None:
        self.sharded_buckets = [bucket for bucket in self.buckets if bucket.is_sharded]
        self.numel = sum(bucket.layout.numel for bucket in self.sharded_buckets)

    @property
    def is_resident(self) -> bool:
        return BufferState.FREED not in [bucket.buffer_state for bucket in self.sharded_buckets]

    @property
    def has_aliased_shards(self) -> bool:
        return any(bucket.writes.is_shard_aliased for bucket in self.sharded_buckets)

    def free_duplicate_shards(self) -> None:
        for bucket in self.sharded_buckets:
            bucket.free_duplicate_shard()


class Residency:
    """A unit stays gathered while it is in use or reserved. After that it may stay in a cache of `cache_numel`.

    The cache spares backward the gathers of the last units of forward, and of all of them if the model fits. Ranks
    need not cache alike, because one that lacks a unit requests its all-gather.

    The last units of a pass are the first of the next. They are kept even if the cache has no room for them, until
    another unit is claimed, so they raise no peak.
    """

    def __init__(self, units: Sequence[Unit], cache_numel: int, graph_of: Callable[[Unit], Iterable[Node]]) -> None:
        """`graph_of` gives the autograd nodes that a unit's calls have made."""
        self._units = units
        self._graph_of = graph_of
        self._cache_numel = cache_numel
        self.fits_in_cache = sum(unit.numel for unit in units) <= cache_numel
        self.is_caching = False
        self._cache: dict[Unit, None] = {}  # The least recently used comes first.
        self._cached_numel = 0
        self._last: dict[Unit, None] = {}

    def claim(self, unit: Unit, use: int) -> None:
        unit.uses |= use
        if not self._uncache(unit) and not unit.is_unsharded:
            self._free_last()

    def to_unsharded(self, unit: Unit) -> None:
        for bucket in unit.sharded_buckets:
            bucket.to_unsharded()
        unit.is_unsharded = True

    def release(self, unit: Unit, use: int, is_last: bool = False) -> None:
        if not unit.uses & use:
            return
        unit.uses &= ~use
        if not unit.uses:
            unit.is_unsharded = False
            for bucket in unit.buckets:
                bucket.to_sharded()
            self._retire_if_idle(unit, is_last)

    def release_all(self, use: int) -> None:
        for unit in self._units:
            self.release(unit, use, is_last=unit is self._units[0])

    def reserve(self, unit: Unit) -> bool:
        was_cached = self._uncache(unit)
        for bucket in unit.buckets:
            bucket.start_unshard()
        unit.reservations += 1  # Counted last, so that the call can be repeated after memory has run out.
        return not was_cached

    def unreserve(self, unit: Unit) -> None:
        unit.reservations -= 1
        self._retire_if_idle(unit)

    def clear_cache(self) -> None:
        self._free_last()
        self._shrink_cache(0)

    def _free_last(self) -> None:
        while self._last:
            self._free(self._last.popitem()[0])

    def _shrink_cache(self, numel: int) -> None:
        while self._cache and (self._cached_numel > numel or not numel):
            oldest = next(iter(self._cache))
            self._uncache(oldest)
            self._free(oldest)

    def _retire_if_idle(self, unit: Unit, is_last: bool = False) -> None:
        if unit.uses or unit.reservations:
            return
        if self.is_caching and unit.numel <= self._cache_numel:
            self._cache[unit] = None
            self._cached_numel += unit.numel
            self._shrink_cache(self._cache_numel)
            unit.free_duplicate_shards()
        elif self.is_caching and is_last:
            self._last[unit] = None
        else:
            self._free(unit)

    def _uncache(self, unit: Unit) -> bool:
        if unit in self._last:
            del self._last[unit]
            return True
        if unit not in self._cache:
            return False
        del self._cache[unit]
        self._cached_numel -= unit.numel
        return True

    def _free(self, unit: Unit) -> None:
        for bucket in unit.sharded_buckets:
            bucket.free_unsharded(partial(self._graph_of, unit))
