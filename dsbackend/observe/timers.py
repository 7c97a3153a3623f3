"""Named stopwatches, in milliseconds. On a GPU they record events on the stream, so only reading one waits."""

from collections import deque
from collections.abc import Iterable

import torch

from dsbackend.device.current import TimingEvent, device_in_use, record_timing_event
from dsbackend.errors import UsageError
from dsbackend.observe.memory import memory_usage
from dsbackend.observe.output import global_rank, show


class Timer:
    """Adds up the intervals between `start` and `stop`. With no `device` it times the GPU if one is in use."""

    def __init__(self, name: str, device: torch.device | None = None) -> None:
        self.name = name
        self._device = device
        self._unread: deque[tuple[TimingEvent, TimingEvent]] = deque()
        self.reset()

    @property
    def is_running(self) -> bool:
        return self._start is not None

    def reset(self) -> None:
        self._start: TimingEvent | None = None
        self._unread.clear()
        self._latest = self._total = 0.0
        self.num_intervals = 0

    def start(self) -> None:
        if self.is_running:
            raise UsageError(f"The timer {self.name!r} is already running. Call stop() or reset() first.")
        self._timed_device = self._device or device_in_use()
        self._start = record_timing_event(self._timed_device)

    def stop(self, reset: bool = False, record: bool = False) -> None:
        """End an interval. The arguments are DeepSpeed's, which reads neither."""
        if self._start is None:
            raise UsageError(f"The timer {self.name!r} is not running. Call start() first.")
        self._unread.append((self._start, record_timing_event(self._timed_device)))
        self._start = None
        self.num_intervals += 1
        self._collect(wait=False)

    def elapsed(self, reset: bool = True) -> float:
        """Return the latest interval."""
        return self._read(reset)[0]

    def elapsed_total(self, reset: bool = True) -> float:
        """Return the sum of all intervals since the last reset."""
        return self._read(reset)[1]

    def mean(self) -> float:
        return self.elapsed_total(reset=False) / max(1, self.num_intervals)

    def _read(self, reset: bool) -> tuple[float, float]:
        if self.is_running:
            self.stop()
        self._collect(wait=True)
        figures = self._latest, self._total
        if reset:
            self.reset()
        return figures

    def _collect(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0][1].query()):
            start, end = self._unread.popleft()
            end.synchronize()
            self._latest = start.elapsed_time(end)
            self._total += self._latest


class SynchronizedWallClockTimer:
    """A set of timers. `timers("name")` gives the timer of that name, and makes it if need be.

    Args:
        device: The device whose work is timed. The default is the accelerator if one is in use.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.timers: dict[str, Timer] = {}
        self._device = device

    def __call__(self, name: str) -> Timer:
        if name not in self.timers:
            self.timers[name] = Timer(name, self._device)
        return self.timers[name]

    def get_timers(self) -> dict[str, Timer]:
        """Return the timers by name."""
        return self.timers

    memory_usage = staticmethod(memory_usage)

    def log(
        self,
        names: Iterable[str],
        normalizer: float = 1.0,
        reset: bool = True,
        memory_breakdown: bool = False,
        ranks: Iterable[int] | None = None,
    ) -> None:
        """Print the totals of some timers, in milliseconds.

        Args:
            names: The timers. Unknown names are skipped.
            normalizer: Each total is divided by it.
            reset: Whether the timers start again from 0.
            memory_breakdown: Whether to add the memory in use.
            ranks: The global ranks that print, where -1 stands for all. The default is rank 0.
        """
        timers = [self.timers[name] for name in names if name in self.timers]
        parts = [f"{timer.name}: {timer.elapsed_total(reset) / normalizer:.2f}" for timer in timers]
        if memory_breakdown:
            parts.append(memory_usage())
        if {global_rank(), -1} & set(ranks or [0]):
            show(" | ".join(["time (ms)", *parts]))
