"""The queue of reductions in flight. All ranks start and finish them at the same points."""

from collections import deque
from collections.abc import Sequence

from dsbackend.zero.gradient import Gradient
from dsbackend.zero.reducers import PendingReduction

_SMALL_NUMEL = 8_000_000  # Up to this total, ranks gain more by not waiting for each other than the memory is worth.
_MAX_COUNT = 64


class Reductions:
    """At most `max_numel` elements are in flight, or else one unit's.

    Each holds a full buffer until it is waited for. So within that limit, the largest of this backward is given the
    time in which backward makes as many elements again. Those that queue up behind it may then use the same room.
    """

    def __init__(self, max_numel: int) -> None:
        self._max_numel = max_numel
        self._queue: deque[tuple[Gradient, PendingReduction]] = deque()
        self._across_nodes: deque[tuple[Gradient, PendingReduction]] = deque()  # With hpZ, the second reductions.
        self._numel = 0
        self._largest_numel = 0  # Since the queue was last finished.

    def start(self, *gradients: Gradient) -> None:
        """Gradients that are given together do not wait for each other."""
        self.make_room_for(*gradients)
        for gradient in gradients:
            self._queue.append((gradient, gradient.start_reduction()))
            self._numel += gradient.bucket.layout.numel
            self._largest_numel = max(self._largest_numel, gradient.bucket.layout.numel)

    def make_room_for(self, *gradients: Gradient) -> None:
        """The first half of `start`. One rank may call it alone, if these are the next to start."""
        numel = sum(gradient.bucket.layout.numel for gradient in gradients)
        while self._queue and not self._has_room_for(numel):
            self._finish_oldest()

    def finish(self) -> None:
        while self._queue:
            self._finish_oldest()
        self._finish_across_nodes(keep=0)
        self._largest_numel = 0

    def exchange_between_groups(self, gradients: Sequence[Gradient]) -> None:
        """Average the shards that have new terms over the shard groups. See Note [Shard groups]."""
        in_flight: deque[tuple[Gradient, PendingReduction]] = deque()
        for gradient in gradients:
            if gradient.awaits_exchange:
                in_flight.append((gradient, gradient.start_exchange()))
            if len(in_flight) > 2:  # An offloaded shard is on the device meanwhile.
                oldest, pending = in_flight.popleft()
                oldest.write(pending.wait())
        for gradient, pending in in_flight:
            gradient.write(pending.wait())

    def _has_room_for(self, numel: int) -> bool:
        total = self._numel + numel
        if total > self._max_numel or len(self._queue) >= _MAX_COUNT:
            return False
        return len(self._queue) == 1 or total <= max(_SMALL_NUMEL, 2 * self._largest_numel)

    def _finish_oldest(self) -> None:
        gradient, pending = self._queue.popleft()
        self._numel -= gradient.bucket.layout.numel
        if second := gradient.finish_reduction(pending):
            self._across_nodes.append((gradient, second))
        self._finish_across_nodes(keep=1)

    def _finish_across_nodes(self, keep: int) -> None:
        while len(self._across_nodes) > keep:
            gradient, pending = self._across_nodes.popleft()
            gradient.finish_reduction(pending)
