"""The one save that this process may have under way."""

import atexit
import concurrent.futures.thread  # noqa: F401  It registers its exit hook, which must precede ours.
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from dsbackend.errors import CheckpointError
from dsbackend.log import logger


class _Save(threading.Thread):
    """Not a daemon, so the interpreter waits for it before it exits."""

    def __init__(self, work: Callable[[], None], what: str) -> None:
        super().__init__(name="dsbackend-checkpoint", daemon=False)
        self.work: Callable[[], None] | None = work
        self.what = what
        self.process = os.getpid()
        self.failure: Exception | None = None

    def run(self) -> None:
        work, self.work = self.work, None
        assert work is not None
        try:
            work()
        except Exception as error:
            self.failure = error
            logger.error(f"The background save of {self.what} failed: {error}")


_pending: _Save | None = None


def start(work: Callable[[], None], what: str) -> None:
    global _pending
    wait()
    _pending = _Save(work, what)
    _pending.start()


def _join() -> bool:
    """Whether there was a save to wait for. A forked worker has its record, but not its thread."""
    if _pending is None or _pending.process != os.getpid():
        return False
    _pending.join()
    return True


def wait() -> None:
    """Return once no save is under way. Raises if the last one failed, once."""
    global _pending
    if not _join():
        return
    assert _pending is not None
    save, _pending = _pending, None
    if save.failure:
        raise CheckpointError(f"The background save of {save.what} failed: {save.failure}") from save.failure


# At exit Python closes all thread pools before it joins threads, and the clients of object stores need such a pool. A
# hook that is registered after that of the pools runs before it. `atexit` would be too late.
with suppress(RuntimeError):  # The exit has begun already.
    threading._register_atexit(_join)  # type: ignore[attr-defined]


@atexit.register
def _fail_the_process() -> None:
    try:
        wait()
    except CheckpointError as error:
        logger.error(str(error))
        sys.stdout.flush()
        os._exit(1)  # The only way to set the status from here. A scheduler must not think that the job is saved.
