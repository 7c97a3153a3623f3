"""`deepspeed.utils`: helpers for user code."""

import logging
from collections.abc import Callable, Collection
from functools import cache, wraps
from operator import attrgetter
from typing import Any

import torch.distributed as dist

from dsbackend.accelerator import get_accelerator
from dsbackend.engine.data import RepeatingLoader
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from dsbackend.optim.access import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_fp32_param,
    safe_get_local_grad,
    safe_get_local_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_grad,
    safe_set_full_optimizer_state,
    safe_set_local_fp32_param,
    safe_set_local_grad,
    safe_set_local_optimizer_state,
    safe_update_full_grad_vectorized,
)
from dsbackend.zero.stage3.leaves import (
    get_z3_leaf_modules,
    set_z3_leaf_module,
    set_z3_leaf_modules,
    set_z3_leaf_modules_by_name,
    set_z3_leaf_modules_by_suffix,
    unset_z3_leaf_modules,
    z3_leaf_module,
)
from dsbackend.zero.tensor_defaults import OnDevice

__all__ = [
    "OnDevice",
    "RepeatingLoader",
    "get_current_level",
    "get_log_level_from_string",
    "get_z3_leaf_modules",
    "instrument_w_nvtx",
    "log_dist",
    "log_dist_once",
    "logger",
    "print_dist",
    "recursive_getattr",
    "recursive_setattr",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
    "set_log_level_from_string",
    "set_z3_leaf_module",
    "set_z3_leaf_modules",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "should_log_le",
    "unset_z3_leaf_modules",
    "warning_once",
    "z3_leaf_module",
]


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log a message on some ranks. Without a process group it is always logged.

    Args:
        message: The text.
        ranks: The global ranks that log it, where -1 stands for all. By default none does.
        level: A level of the `logging` module.
    """
    if is_among(ranks):
        logger.log(level, message)


def log_dist_once(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Like `log_dist`, but a message that this function has logged before is dropped.

    Args:
        message: The text.
        ranks: The global ranks that log it, where -1 stands for all. By default none does.
        level: A level of the `logging` module.
    """
    if is_among(ranks):
        _log_once(level, message)


def print_dist(message: str, ranks: Collection[int] | None = None) -> None:
    """Print a message on some ranks. Without a process group it is always printed.

    Args:
        message: The text.
        ranks: The global ranks that print it, where -1 stands for all. By default none does.
    """
    if is_among(ranks):
        print(message)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    """Set a logger's level by name.

    Args:
        log_level_str: A name such as "warning", in any case.
        custom_logger: The logger. The default is dsbackend's.
    """
    (custom_logger or logger).setLevel(get_log_level_from_string(log_level_str))


def get_log_level_from_string(log_level_str: str) -> int:
    """Look a level up by name.

    Args:
        log_level_str: A name such as "warning", in any case.

    Returns:
        The level of the `logging` module.
    """
    level = logging.getLevelName(log_level_str.upper())
    if not isinstance(level, int):
        raise ConfigError(f"{log_level_str!r} is not a log level. Use debug, info, warning, error or critical.")
    return level


def get_current_level() -> int:
    """Return the level of dsbackend's logger."""
    return logger.getEffectiveLevel()


def should_log_le(max_log_level_str: str) -> bool:
    """Tell whether messages of a level are logged.

    Args:
        max_log_level_str: A name such as "info".

    Returns:
        Whether the logger's level is that or a lower one.
    """
    return get_current_level() <= get_log_level_from_string(max_log_level_str)


def warning_once(message: str) -> None:
    """Log a warning, unless this function has logged it before.

    Args:
        message: The text.
    """
    _log_once(logging.WARNING, message)


def recursive_getattr(model: Any, module_name: str) -> Any:
    """Read a nested attribute.

    Args:
        model: The object to start from.
        module_name: A dotted path, such as "layers.0.mlp".

    Returns:
        The value at that path.
    """
    return attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    """Set a nested attribute.

    Args:
        model: The object to start from.
        module_name: A dotted path, such as "layers.0.mlp".
        module: The new value.
    """
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def instrument_w_nvtx(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that each call shows as a range in NVIDIA's profilers.

    Args:
        function: The function, whose name labels the range.

    Returns:
        The wrapped function.
    """

    @wraps(function)
    def instrumented(*args: Any, **kwargs: Any) -> Any:
        get_accelerator().range_push(function.__qualname__)
        try:
            return function(*args, **kwargs)
        finally:
            get_accelerator().range_pop()

    return instrumented


def is_among(ranks: Collection[int] | None) -> bool:
    return not dist.is_initialized() or bool({-1, dist.get_rank()} & set(ranks or ()))


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
