"""The tape: how ranks keep to one order of gathers and reductions, whatever their data makes the model do.

A pass (one outermost module call, or one backward) replays a tape that all ranks share. A rank plays through the
entries that it does not need, serving its shard or zeros. When it needs what is not on the rest of the tape, or is
done, it plays to the end and votes. The ranks append the union of their needs and go on, until nobody needs
anything. So tapes change only by vote, and a steady pass costs one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import CommunicationError

_PATIENCE = 8  # An entry that no rank has used for this many passes leaves the tape.
SAME_CALLS_ADVICE = (
    "At stage 3 every rank must call the same outermost modules, and backward, equally often and in one order. For "
    "`generate`, pass synced_gpus=True."
)


class Entry(NamedTuple):
    is_reduction: bool  # Else a gather.
    unit: int


@dataclass
class CollectiveOrder:
    entries: list[Entry] = field(default_factory=list)
    idle_passes: list[int] = field(default_factory=list)


class Collectives(Protocol):
    def reserve(self, unit: int) -> bool:
        """Start a gather, and keep the unit until `unreserve`. False if this rank would have had it anyway."""

    def unreserve(self, unit: int) -> None: ...

    def prepare(self, unit: int) -> None:
        """The unit's gather is the next to start."""

    def reduce(self, unit: int) -> bool:
        """Start a reduction. False if this rank had nothing to send."""


class OrderCursor:
    """One pass. What it starts at each position depends on the tape alone, so it is the same on every rank."""

    def __init__(
        self,
        tape: CollectiveOrder,
        name: str,
        player: Collectives,
        group: Group,
        unit_numels: Sequence[int],
        prefetch_numel: int,
        outstanding: Callable[[], Iterable[Entry]],
    ) -> None:
        """`outstanding` gives what this rank still has to reduce when the pass ends."""
        self._outstanding = outstanding
        self._order, self._name, self._collectives, self._group = tape, name, player, group
        self._numels, self._prefetch_numel = unit_numels, prefetch_numel
        self._num_recorded = len(tape.entries)
        self._position = 0  # The next entry to play.
        self._frontier = 0  # Gathers before it have started.
        self._numel_ahead = 0
        self._helpful: set[int] = set()  # Positions whose gather brought something.
        self._used = 0  # A bit per position, modulo the width: the vote has one size, however long the tape.
        self._used_bits = 4 * len(unit_numels) + 64

    def advance_to(self, entry: Entry) -> None:
        entries = self._order.entries
        try:
            target = entries.index(entry, self._position)
        except ValueError:
            self._advance_until(len(entries))
            self._vote([entry])
            target = entries.index(entry, self._position)
        self._advance_until(target + 1)
        if target in self._helpful:
            self._mark_used(target)

    def finish(self) -> None:
        """Serve the other ranks until all are done."""
        self._advance_until(len(self._order.entries))
        while self._vote(self._outstanding()):
            self._advance_until(len(self._order.entries))
        self._prune()

    def _advance_until(self, stop: int) -> None:
        while self._position < stop:
            entry = self._order.entries[self._position]
            if not entry.is_reduction:
                self._prefetch()
                self._collectives.unreserve(entry.unit)
            elif self._collectives.reduce(entry.unit):
                self._mark_used(self._position)
            self._position += 1

    def _prefetch(self) -> None:
        """Start the gather at the position, and those after it that fit in the budget: one at the least."""
        entries = self._order.entries
        if self._frontier <= self._position:
            self._frontier = self._position
            self._start_gather()
        self._numel_ahead -= self._numels[entries[self._position].unit]
        while self._frontier < len(entries):
            is_reduction, unit = entries[self._frontier]
            if is_reduction:
                self._frontier += 1
            elif self._numel_ahead + (self._numels[unit] if self._numel_ahead else 1) <= self._prefetch_numel:
                self._start_gather()
            else:
                self._collectives.prepare(unit)
                break

    def _start_gather(self) -> None:
        unit = self._order.entries[self._frontier].unit
        if self._collectives.reserve(unit):
            self._helpful.add(self._frontier)
        self._numel_ahead += self._numels[unit]
        self._frontier += 1

    def _mark_used(self, position: int) -> None:
        self._used |= 1 << position % self._used_bits

    def _vote(self, needs: Iterable[Entry]) -> bool:
        """Append what any rank needs, and say whether there was anything."""
        need_bits = 2 * len(self._numels)
        ballot = self._used << need_bits
        for is_reduction, unit in needs:
            ballot |= 1 << 2 * unit + is_reduction
        target = f"{self._name} {len(self._order.entries)}"
        result = control.all_reduce_flags_if_same(self._group, target, ballot, self._used_bits + need_bits, self._name)
        if result is None:
            raise CommunicationError(
                f"The ranks have diverged: rank {self._group.global_ranks[self._group.rank]} is in {self._name}, and "
                f"another is not. {SAME_CALLS_ADVICE}"
            )
        self._used, wanted = divmod(result, 1 << need_bits)
        added = [Entry(bool(bit % 2), bit // 2) for bit in range(wanted.bit_length()) if wanted >> bit & 1]
        self._order.entries += added
        self._order.idle_passes += [0] * len(added)
        return bool(added)

    def _prune(self) -> None:
        tape, recorded_again = self._order, set(self._order.entries[self._num_recorded :])
        kept = []
        for position, (entry, idle) in enumerate(zip(tape.entries, tape.idle_passes, strict=True)):
            if position >= self._num_recorded or self._used >> position % self._used_bits & 1:
                kept.append((entry, 0))
            elif idle + 1 < _PATIENCE and entry not in recorded_again:
                kept.append((entry, idle + 1))
        tape.entries, tape.idle_passes = [entry for entry, _ in kept], [idle for _, idle in kept]
