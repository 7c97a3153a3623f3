"""The queue of reductions in flight. All ranks start and finish them at the same points."""

from collections import deque
from collections.abc import Sequence

from dsbackend.zero.gradient import Gradient
from dsbackend.zero.reducers import PendingReduction

# Two reductions of any size may be in flight. More may be if they are small, so that ranks wait less for each other.
_MAX_NUMEL = 8_000_000
_MAX_COUNT = 64


class Reductions:
    def __init__(self) -> None:
        self._queue: deque[tuple[Gradient, PendingReduction]] = deque()
        self._across_nodes: deque[tuple[Gradient, PendingReduction]] = deque()  # With hpZ, the second reductions.
        self._numel = 0

    def start(self, gradient: Gradient) -> None:
        numel = gradient.bucket.layout.numel
        while len(self._queue) >= _MAX_COUNT or (len(self._queue) > 1 and self._numel + numel > _MAX_NUMEL):
            self._finish_oldest()
        self._queue.append((gradient, gradient.start_reduction()))
        self._numel += numel

    def finish(self) -> None:
        while self._queue:
            self._finish_oldest()
        self._finish_across_nodes(keep=0)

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
