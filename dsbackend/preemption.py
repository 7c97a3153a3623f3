"""The signals with which a scheduler warns a job: how a rank notes them, and how its data loaders survive them."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from dsbackend.errors import ConfigError

# The script may catch these and go on training.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
PREEMPTION_SIGNALS = (signal.SIGTERM, *WARNING_SIGNALS)
# A rank's exit status after it has saved because of a signal. Grid Engine requeues on it, and others can be told to.
REQUEUE_STATUS = 99

_Handler = Callable[[int, FrameType | None], object] | int | None


class Notice:
    """Whether the job has been told to save and exit.

    Note [Agreeing on a preemption]: a signal may reach one rank only, and reaches several at different steps. So the
    handler only sets `is_caught`, which travels as one more bit of the flags that the hosts exchange in every update.
    """

    def __init__(self) -> None:
        self.is_caught = False
        self.is_agreed = False  # It changes in the same update on every rank.
        self._handlers: dict[int, tuple[_Handler, _Handler]] = {}  # Ours, and the one before it.
        # A forked helper, such as a pool's worker, must still end when its parent terminates it.
        os.register_at_fork(after_in_child=self.stop_listening)

    def listen(self) -> None:
        """Catch SIGTERM and SIGUSR1. The handlers that the script has set so far still run."""
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError("dsbackend.preemption_dir needs training on the main thread, which alone gets signals.")
        for number in (signal.SIGTERM, signal.SIGUSR1):
            before = signal.getsignal(number)
            if number not in self._handlers or self._handlers[number][0] is not before:
                handler = functools.partial(self._catch, before)
                self._handlers[number] = handler, before
                signal.signal(number, handler)
                signal.siginterrupt(number, False)  # Not every library that is in a system call would try it again.

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, (ours, before) in self._handlers.items():
                if signal.getsignal(number) is ours:
                    signal.signal(number, signal.SIG_DFL if before is None else before)
            self._handlers.clear()
        self.is_caught = self.is_agreed = False

    def _catch(self, before: _Handler, number: int, frame: FrameType | None) -> None:
        self.is_caught = True
        if callable(before):
            before(number, frame)


notice = Notice()


@functools.cache
def shield_loader_workers() -> None:
    """Make the workers that this process's DataLoaders fork leave these signals to it.

    A batch system signals every process. When a worker dies of that, torch raises in the rank before it can save.
    """
    if not hasattr(signal, "sigtimedwait"):  # macOS
        return
    from dsbackend._torch_private import call_in_new_loader_workers  # The launcher imports this file without torch.

    call_in_new_loader_workers(_shield_this_worker)


def _shield_this_worker() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """Ignoring SIGTERM would not do, because the rank itself ends its workers with it."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(PREEMPTION_SIGNALS, 1)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            break
    os._exit(0)
