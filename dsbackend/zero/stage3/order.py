"""The order of stage 3's collectives, which all ranks keep to whatever their data makes the model do.

Note [Collective order]: NCCL hangs unless all ranks issue the same collectives in the same order, but ranks may run
different layers. So each kind of pass (an outermost module call, or a backward) has a list of all-gathers and
reduce-scatters that is the same on every rank. A rank that skips a layer still joins that layer's collectives, with its
shard or a zero gradient. A rank that needs a collective which is not in the rest of the list, or has finished its pass,
first runs to the end of the list. The ranks then exchange their requests on the host and all append them, until there
are none. The list changes only in that exchange, and a pass that follows it needs one exchange, at its end.

A rank cannot run past an MoE layer's all-to-alls on another's behalf. So the ranks meet before those: the list ends
there as it does with the pass, and another follows.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import CommunicationError

_MAX_IDLE_PASSES = 8  # An entry that no rank has used for this many passes is removed.
SAME_CALLS_ADVICE = (
    "At stage 3 every rank must call the same outermost modules, and backward, equally often and in one order. For "
    "`generate`, pass synced_gpus=True."
)
SAME_EXPERTS_ADVICE = (
    "Every rank must run each MoE layer whose experts are spread, because it holds some of them. If the layer is in a "
    "vision tower, give every rank an image or none."
)


class Entry(NamedTuple):
    is_reduction: bool  # Otherwise it is an all-gather.
    unit: int


@dataclass
class CollectiveOrder:
    """The collectives of one kind of pass, each with the number of passes since any rank last used it."""

    entries: list[Entry] = field(default_factory=list)
    idle_passes: list[int] = field(default_factory=list)
    following: "CollectiveOrder | None" = None  # The list after the place where the ranks next meet.


class Collectives(Protocol):
    """What carries out the entries of an order."""

    def reserve(self, unit: int) -> bool:
        """Start an all-gather, and keep the unit until `unreserve`. Returns False if this rank had it cached."""

    def unreserve(self, unit: int) -> None: ...

    def prepare(self, unit: int) -> None:
        """Get ready for the unit's all-gather, which is the next to start."""

    def reduce(self, unit: int) -> bool:
        """Start a reduction. Returns False if this rank had nothing to send."""


class OrderCursor:
    """One pass through an order. What it starts depends on the order alone, so it is the same on every rank."""

    def __init__(
        self,
        order: CollectiveOrder,
        name: str,
        collectives: Collectives,
        group: Group,
        unit_numels: Sequence[int],
        prefetch_numel: int,
    ) -> None:
        self._name = name
        self._collectives = collectives
        self._group = group
        self._numels = unit_numels
        self._prefetch_numel = prefetch_numel
        self._used_bits = 4 * len(unit_numels) + 64
        self._start(order)

    def _start(self, order: CollectiveOrder) -> None:
        self.order = order
        self._num_recorded = len(order.entries)
        self._position = 0  # The next entry to carry out.
        self._frontier = 0  # The all-gathers before this position have started.
        self._numel_ahead = 0
        self._has_begun = False
        self._cache_misses: set[int] = set()  # The positions whose all-gather brought weights that were not cached.
        # A bit for each position that was used. Positions wrap around, so that the exchange has a fixed size.
        self._used = 0

    @property
    def has_gathers_left(self) -> bool:
        entries = self.order.entries
        for position in range(self._position, len(entries)):
            if not entries[position].is_reduction:
                return True
        return self.order.following is not None

    @property
    def reserved_units(self) -> list[int]:
        """Those whose all-gathers have started and have not been passed."""
        return [unit for is_reduction, unit in self.order.entries[self._position : self._frontier] if not is_reduction]

    def prefetch_before_pass(self, is_ready: Callable[[int], bool]) -> None:
        """Start what the first entry would start, as far as the units are ready. It may be called again for more."""
        entries = self.order.entries
        if not (entries and self._prefetch_numel) or entries[0].is_reduction or not is_ready(entries[0].unit):
            return
        if not self._frontier:
            self._start_gather()
        self._prefetch(self._numels[entries[0].unit], is_ready)

    def begin(self) -> None:
        """Start the first all-gathers, so that they run beside the units that are gathered already."""
        if not self._has_begun:
            self._prefetch()
            self._has_begun = True

    def advance_to(self, entry: Entry) -> None:
        """Carry out the entries up to and including this one, which is requested first if it is not listed."""
        target = self._position_of(entry)
        self._advance_until(target + 1)
        if target in self._cache_misses:
            self._mark_used(target)

    def stop_before(self, entry: Entry) -> None:
        """Like `advance_to`, but leave that entry as the next."""
        self._advance_until(self._position_of(entry))

    def meet(self, place: str) -> None:
        """Join the other ranks' collectives until all are at `place`, and prefetch for what comes after it."""
        self.finish(tuple, place)
        self.order.following = self.order.following or CollectiveOrder()
        self._start(self.order.following)
        self.begin()

    def finish(self, outstanding: Callable[[], Iterable[Entry]], place: str = "its end") -> None:
        """Join the other ranks' collectives until all have finished. `outstanding` gives what is yet to be reduced."""
        self._advance_until(len(self.order.entries))
        while self._exchange_requests(outstanding(), place):
            self._advance_until(len(self.order.entries))
        self._prune()

    def _position_of(self, entry: Entry) -> int:
        entries = self.order.entries
        try:
            return entries.index(entry, self._position)
        except ValueError:
            self._advance_until(len(entries))
            self._exchange_requests([entry])
            return entries.index(entry, self._position)

    def _advance_until(self, stop: int) -> None:
        self.begin()
        while self._position < stop:
            entry = self.order.entries[self._position]
            if not entry.is_reduction:
                if self._frontier <= self._position:
                    self._frontier = self._position
                    self._start_gather()
                self._prefetch(numel_in_use=self._numels[entry.unit])
                self._numel_ahead -= self._numels[entry.unit]
                self._collectives.unreserve(entry.unit)
            elif self._collectives.reduce(entry.unit):
                self._mark_used(self._position)
            self._position += 1

    def _prefetch(self, numel_in_use: int = 0, is_ready: Callable[[int], bool] | None = None) -> None:
        """Start the next all-gather, and any further ones that fit in the prefetch budget."""
        entries = self.order.entries
        while self._frontier < len(entries):
            is_reduction, unit = entries[self._frontier]
            ahead = self._numel_ahead - numel_in_use
            if is_reduction:
                self._frontier += 1
            elif is_ready and not is_ready(unit):
                break
            elif ahead + (self._numels[unit] if ahead else 1) <= self._prefetch_numel:
                self._start_gather()
            else:
                self._collectives.prepare(unit)
                break

    def _start_gather(self) -> None:
        unit = self.order.entries[self._frontier].unit
        if self._collectives.reserve(unit):
            self._cache_misses.add(self._frontier)
        self._numel_ahead += self._numels[unit]
        self._frontier += 1

    def _mark_used(self, position: int) -> None:
        self._used |= 1 << position % self._used_bits

    def _exchange_requests(self, needs: Iterable[Entry], place: str = "") -> bool:
        """Append the entries that any rank needs. Returns whether there were any."""
        need_bits = 2 * len(self._numels)
        flags = self._used << need_bits
        for is_reduction, unit in needs:
            flags |= 1 << 2 * unit + is_reduction
        call = f"{self._name} {len(self.order.entries)}"
        key = zlib.crc32(place.encode())
        own_place = key << 32 | ~key % (1 << 32)  # Under OR it is unchanged only if all ranks have the same.
        num_bits = self._used_bits + need_bits + 64
        result = control.all_reduce_flags_if_same(self._group, call, flags << 64 | own_place, num_bits, self._name)
        if result is None:
            raise CommunicationError(
                f"The ranks have diverged: rank {self._group.global_ranks[self._group.rank]} is in {self._name}, and "
                f"another is not. {SAME_CALLS_ADVICE}"
            )
        result, places = divmod(result, 1 << 64)
        self._used, wanted = divmod(result, 1 << need_bits)
        if not wanted and places != own_place:
            raise CommunicationError(
                f"The ranks have diverged: in {self._name}, rank {self._group.global_ranks[self._group.rank]} is at "
                f"{place}, and another is not. {SAME_EXPERTS_ADVICE}"
            )
        added = [Entry(bool(bit % 2), bit // 2) for bit in range(wanted.bit_length()) if wanted >> bit & 1]
        self.order.entries += added
        self.order.idle_passes += [0] * len(added)
        return bool(added)

    def _prune(self) -> None:
        """Remove the unused entries that have been idle for too long, or that this pass has listed again later."""
        order = self.order
        recorded_again = set(order.entries[self._num_recorded :])
        kept = []
        for position, (entry, idle) in enumerate(zip(order.entries, order.idle_passes, strict=True)):
            if position >= self._num_recorded or self._used >> position % self._used_bits & 1:
                kept.append((entry, 0))
            elif idle + 1 < _MAX_IDLE_PASSES and entry not in recorded_again:
                kept.append((entry, idle + 1))
        order.entries = [entry for entry, _ in kept]
        order.idle_passes = [idle for _, idle in kept]
