"""The signals with which a scheduler warns a job, and how a rank's data loaders survive them."""

import functools
import os
import signal
import threading

# The script may catch these and go on training.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
PREEMPTION_SIGNALS = (signal.SIGTERM, *WARNING_SIGNALS)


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
