"""Trying again after an error of the storage that may pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from dsbackend.log import logger

T = TypeVar("T")

DELAYS = (1.0, 2.0, 4.0, 8.0, 16.0)  # In seconds. The clients of object stores add short retries of their own.
_jitter = random.SystemRandom()  # Ranks must not all come back at once, and the job's generator must not move.
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ECONNRESET}


def may_pass(error: OSError) -> bool:
    return error.errno in _PASSING


def retrying(work: Callable[[], T], path: object) -> T:
    """`work` must be safe to repeat from its start."""
    for delay in DELAYS:
        try:
            return work()
        except OSError as error:
            if not may_pass(error):
                raise
            logger.warning(f"{path}: {error.strerror}. Trying again in about {delay:g} s.")
        time.sleep(delay * _jitter.uniform(0.75, 1.25))
    return work()
