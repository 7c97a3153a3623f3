"""The signals that a launcher has received, and the time that they leave its ranks."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from dsbackend.preemption import PREEMPTION_SIGNALS, WARNING_SIGNALS

STOP_SECONDS = 30  # For ranks to end after a failure, or after a signal from the terminal.
SPREAD_SECONDS = 0.5  # A signal that is sent to all processes reaches them within this time.
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


class Signals:
    """Times are those of `time.monotonic`."""

    def __init__(self, shutdown_timeout: float) -> None:
        self.stop: int | None = None  # The first signal that told the job to end.
        self.kill_at = math.inf
        self.saving_until = -math.inf  # Until then, ranks may be saving because of a signal.
        self._shutdown_timeout = shutdown_timeout
        self._pending: deque[tuple[int, float]] = deque()
        self._last_received: dict[int, float] = {}

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = {*PREEMPTION_SIGNALS, *TERMINAL_SIGNALS}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup. The ranks inherit that.
            numbers.remove(signal.SIGHUP)
        before = {number: signal.signal(number, lambda number, frame: self.receive(number)) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def receive(self, number: int) -> None:
        now = time.monotonic()
        # One signal often arrives twice: from its sender, and from a parent that passes it on.
        if now < self._last_received.get(number, -math.inf) + 3 * SPREAD_SECONDS:
            return
        is_second_interrupt = number == signal.SIGINT and number in self._last_received
        self._last_received[number] = now
        self._pending.append((number, now))
        seconds = self._shutdown_timeout if number in PREEMPTION_SIGNALS else STOP_SECONDS
        if number not in WARNING_SIGNALS:
            self.stop = self.stop or int(number)
            self.kill_at = min(self.kill_at, now if is_second_interrupt else now + seconds)
        self.saving_until = min(now + seconds, self.kill_at)

    def abort(self) -> None:
        """Stop the job as after a failure."""
        self.receive(signal.SIGTERM)
        self.kill_at = self.saving_until = min(self.kill_at, time.monotonic() + STOP_SECONDS)

    def ask_ranks_to_end(self) -> float:
        """Give the ranks a SIGTERM that does not end the job, and return when their time to save is up."""
        now = time.monotonic()
        if not self.stop:
            self._pending.append((signal.SIGTERM, now))
        self.saving_until = min(now + self._shutdown_timeout, self.kill_at)
        return self.saving_until

    def forget_pending(self) -> None:
        """What was meant for ranks that have ended must not reach the next ones."""
        self._pending.clear()
        self.saving_until = -math.inf

    def take(self, min_age: float = 0) -> Iterator[tuple[int, float]]:
        """The signals that are yet to be passed on, each with the time of its arrival."""
        while self._pending and self._pending[0][1] + min_age <= time.monotonic():
            yield self._pending.popleft()
