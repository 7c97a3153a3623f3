"""The signals with which a scheduler warns a job, and how a rank notes them."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from dsbackend.errors import ConfigError

# The script may catch these and go on training.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
PREEMPTION_SIGNALS = (signal.SIGTERM, *WARNING_SIGNALS)
# A rank's exit status after it has saved because of a signal. Grid Engine requeues on it, and others can be told to.
REQUEUE_STATUS = 99
_SAVE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Notice:
    """Whether the job has been told to save and exit.

    Note [Agreeing on a preemption]: a signal may reach one rank only, and reaches several at different steps. So the
    handler only sets `is_caught`, which travels as one more bit of the flags that the hosts exchange in every update.
    """

    def __init__(self) -> None:
        self.is_caught = False
        self.is_agreed = False  # It changes in the same update on every rank.
        # A forked helper, such as a pool's worker, must still end when its parent terminates it.
        os.register_at_fork(after_in_child=self.stop_listening)

    def listen(self) -> None:
        """Catch SIGTERM and SIGUSR1. It is repeated in each update, as the script may set handlers, which still run."""
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError("dsbackend.preemption_dir needs training on the main thread, which alone gets signals.")
        for number in _SAVE_SIGNALS:
            if not isinstance(before := signal.getsignal(number), _Catcher):
                signal.signal(number, _Catcher(self, before))
                signal.siginterrupt(number, False)  # Not every library that is in a system call would try it again.

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SAVE_SIGNALS:
                if isinstance(ours := signal.getsignal(number), _Catcher):
                    signal.signal(number, signal.SIG_DFL if ours.before is None else ours.before)
        self.is_caught = self.is_agreed = False


@dataclass
class _Catcher:
    notice: Notice
    before: Callable[[int, FrameType | None], object] | int | None  # The handler that it has replaced.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.notice.is_caught = True
        if callable(self.before):
            self.before(number, frame)


def ignore_preemption() -> None:
    for number in PREEMPTION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


notice = Notice()
