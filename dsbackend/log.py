"""The library's one logger."""

import logging
import sys

logger = logging.getLogger("dsbackend")
logger.setLevel(logging.INFO)
logger.propagate = False

_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(logging.Formatter("[dsbackend] %(message)s"))
logger.addHandler(_handler)


def log_always(message: str, configured_level: object) -> None:
    """Log at INFO even if a library has turned the logger down, as the Trainer does. A config's `log_level` counts."""
    if configured_level is None or logger.isEnabledFor(logging.INFO):
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None))
