"""Makes DataLoader workers leave a scheduler's signals to their rank.

A batch system signals every process. When a worker dies of that, torch raises in the rank before it can save. So a
worker is started with those signals blocked, which also covers the seconds of a spawned one's imports.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from dsbackend._torch_private import is_loader_worker_loop
from dsbackend.preemption import PREEMPTION_SIGNALS

# Workers end with their fork server, so it must block the signals too, which its other children must not inherit.
_workers_server: Any = forkserver.ForkServer()


@functools.cache
def shield_loader_workers() -> None:
    """It holds for the workers that this process starts from now on, with any start method."""
    if not hasattr(signal, "sigtimedwait"):  # macOS
        return
    start, start_tracker = BaseProcess.start, resource_tracker.ResourceTracker.ensure_running

    def start_process(process: Any) -> None:
        if not is_loader_worker_loop(getattr(process, "_target", None)):
            return start(process)
        process._target = functools.partial(_work, process._target)
        with _signals_blocked(), _own_fork_server():
            return start(process)

    def ensure_tracker(tracker: resource_tracker.ResourceTracker) -> None:
        """It cleans up after spawned workers. Left alone it dies of SIGUSR1, and its start unblocks SIGTERM here."""
        with _signals_blocked():
            start_tracker(tracker)

    BaseProcess.start = start_process  # type: ignore[method-assign, assignment]
    resource_tracker.ResourceTracker.ensure_running = ensure_tracker  # type: ignore[method-assign, assignment]
    resource_tracker.ensure_running = resource_tracker._resource_tracker.ensure_running


@contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _own_fork_server() -> Iterator[None]:
    usual: Any = forkserver._forkserver
    connect = forkserver.connect_to_new_process
    _workers_server.set_forkserver_preload(usual._preload_modules)
    forkserver.connect_to_new_process = _workers_server.connect_to_new_process
    try:
        yield
    finally:
        forkserver.connect_to_new_process = connect


def _work(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    threading.Thread(target=_exit_with_rank, args=(os.getppid(),), daemon=True).start()
    loop(*args, **kwargs)


def _exit_with_rank(parent: int) -> None:
    """Ignoring SIGTERM would not do, because the rank itself ends its workers with it."""
    rank = multiprocessing.parent_process()  # With a fork server, it is not `parent`.
    assert rank is not None
    while os.getppid() == parent and rank.is_alive():
        received = signal.sigtimedwait(PREEMPTION_SIGNALS, 1)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank.pid):
            break
    os._exit(0)
