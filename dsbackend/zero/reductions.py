"""The reductions that are in flight. All ranks start and finish them at the same points."""

from collections import deque
from collections.abc import Callable

from dsbackend.zero.gradient import Gradient

# One reduction of any size runs on while the next starts. More small ones may, so that ranks need not keep in step.
_MAX_NUMEL = 8_000_000
_MAX_COUNT = 64


class Reductions:
    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], Callable[[], None] | None], int]] = deque()  # With each one's size.
        self._numel = 0
        self._across_nodes: deque[Callable[[], None]] = deque()  # Second halves, under hybrid sharding.

    def start(self, gradient: Gradient) -> None:
        numel = gradient.bucket.layout.numel
        while len(self._queue) >= _MAX_COUNT or (len(self._queue) > 1 and self._numel + numel > _MAX_NUMEL):
            self._finish_oldest()
        self._queue.append((gradient.start_reduction(), numel))
        self._numel += numel

    def finish(self) -> None:
        while self._queue:
            self._finish_oldest()
        while self._across_nodes:
            self._across_nodes.popleft()()

    def _finish_oldest(self) -> None:
        finish, numel = self._queue.popleft()
        self._numel -= numel
        if second_half := finish():
            self._across_nodes.append(second_half)
        if len(self._across_nodes) > 1:
            self._across_nodes.popleft()()
