"""How long an update takes on the device, and for how much of that the device waits for other ranks."""

import weakref
from collections import deque
from typing import NamedTuple

import torch

from dsbackend.device.current import TimingEvent, record_timing_event
from dsbackend.distributed.waits import waits

_MAX_EVENTS = 1 << 16  # More would be a long evaluation or generation, and no update.


class Sample(NamedTuple):
    seconds: float
    waiting: float


class WaitTimer:
    """It puts an event before and after each wait, and reads them once the device has passed them. It never waits.

    A transfer that computation has hidden leaves no time between its two events, and nor does a wait of the host while
    the device has work queued.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[TimingEvent] = []  # The update's start, and then each wait's start and end.
        self._ended: deque[list[TimingEvent]] = deque()
        self._stop_marking: weakref.finalize | None = None

    def start(self) -> None:
        device = self._device
        self._events = events = [record_timing_event(device)]

        def mark() -> None:
            if len(events) <= _MAX_EVENTS:
                events.append(record_timing_event(device))

        waits.timers.append(mark)
        self._stop_marking = weakref.finalize(self, waits.timers.remove, mark)

    def stop(self) -> None:
        """End the update that is being timed, if any."""
        if self._stop_marking:
            self._stop_marking()
            self._stop_marking = None
            if len(self._events) <= _MAX_EVENTS:
                self._ended.append([*self._events, record_timing_event(self._device)])
            self._events = []

    def take(self) -> list[Sample]:
        """The updates that the device has finished since the last call."""
        samples = []
        while self._ended and all(event.query() for event in reversed(self._ended[0])):
            first, *marks, last = self._ended.popleft()
            waiting = sum(start.elapsed_time(end) for start, end in zip(marks[::2], marks[1::2], strict=False))
            samples.append(Sample(first.elapsed_time(last) / 1000, waiting / 1000))
        return samples
