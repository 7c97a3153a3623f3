"""The library's one logger."""

import logging
import sys

logger = logging.getLogger("dsbackend")
logger.setLevel(logging.INFO)
logger.propagate = False

_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(logging.Formatter("[dsbackend] %(message)s"))
logger.addHandler(_handler)
