"""The library's log on a rank, where pytest's fixtures do not reach."""

import logging
from contextlib import contextmanager

from dsbackend.log import logger


@contextmanager
def captured_log(keeps_level=False):
    """Gives the list of messages. An earlier test's Trainer may have turned the logger down, which this undoes."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level if keeps_level else logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
