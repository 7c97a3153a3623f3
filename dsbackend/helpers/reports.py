"""What training programs take from DeepSpeed to log and to report their times."""

import json
import logging
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist

from dsbackend.errors import ConfigError
from dsbackend.utils import is_among


class LoggerFactory:
    """Makes loggers for user code."""

    @staticmethod
    def create_logger(name: str, level: int = logging.WARNING) -> logging.Logger:
        """Return the logger of this name. It writes to stdout, with the time and the place of each message."""
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(handler := logging.StreamHandler(sys.stdout))
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s"))
        return logger


def print_json_dist(message: Mapping[str, Any], ranks: Collection[int] | None, path: str | os.PathLike[str]) -> None:
    """Write a dict as a JSON file, with the writer's number under "rank".

    Args:
        message: The dict.
        ranks: The global ranks that write it, where -1 stands for all.
        path: The file, which is replaced.
    """
    if is_among(ranks):
        Path(path).write_text(json.dumps({**message, "rank": dist.get_rank() if dist.is_initialized() else -1}))


def trim_mean(data: Iterable[float], trim_percent: float) -> float:
    """Average some numbers without their extremes.

    Args:
        data: The numbers. The mean of none is 0.
        trim_percent: The share to leave out at each end, such as 0.1.

    Returns:
        The mean of the rest.
    """
    ordered = sorted(data)
    count = round(len(ordered) * trim_percent)
    if trim_percent < 0 or (ordered and 2 * count >= len(ordered)):
        raise ConfigError(f"Cannot trim {trim_percent} of {len(ordered)} numbers at each end. Give a share below 0.5.")
    return fmean(ordered[count : len(ordered) - count] or [0])
