"""The one save that this process may have under way."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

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


def wait() -> None:
    """Return once no save is under way. Raises if the last one failed, once."""
    global _pending
    if _pending is None or _pending.process != os.getpid():  # A forked worker has the record but not the thread.
        return
    _pending.join()
    save, _pending = _pending, None
    if save.failure:
        raise CheckpointError(f"The background save of {save.what} failed: {save.failure}") from save.failure


@atexit.register
def _fail_the_process() -> None:
    try:
        wait()
    except CheckpointError as error:
        logger.error(str(error))
        sys.stdout.flush()
        os._exit(1)  # The only way to set the status from here. A scheduler must not think that the job is saved.
