"""Odds and ends of `deepspeed.runtime.utils`."""

import os
import random
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy
import torch

from dsbackend._torch_private import tree_map_only
from dsbackend.accelerator import get_accelerator
from dsbackend.errors import UsageError
from dsbackend.observe.memory import memory_usage
from dsbackend.observe.output import global_rank
from dsbackend.zero.attributes import ZeroParamStatus

T = TypeVar("T")

noop_context = nullcontext


def noop_decorator(func: T) -> T:
    """Return the function, where a program chooses between a decorator and none."""
    return func


def set_random_seed(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch.

    Args:
        seed: The seed for all three.
    """
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def ensure_directory_exists(filename: str | os.PathLike[str]) -> None:
    """Make the folder that is to hold a file.

    Args:
        filename: The file's path.
    """
    Path(filename).parent.mkdir(parents=True, exist_ok=True)


def empty_cache() -> None:
    """Return the allocator's idle memory to the device, and reset its peak."""
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


def memory_status(msg: str, print_rank: int = -1, reset_max: bool = False) -> None:
    """Print a rank's memory use.

    Args:
        msg: Goes before the figures.
        print_rank: The rank that prints, where -1 stands for all.
        reset_max: Whether to reset the GPU's peak first.
    """
    if print_rank in (-1, rank := global_rank()):
        if reset_max:
            get_accelerator().reset_peak_memory_stats()
        print(f"Rank {rank}: {msg}: {memory_usage()}")


def get_ma_status() -> int:
    """Return the bytes that rank 0 has allocated on its GPU. Other ranks get 0."""
    return 0 if global_rank() else get_accelerator().memory_allocated()


def has_inf_or_nan(x: torch.Tensor) -> torch.Tensor:
    """Return whether any element is not finite, as a tensor on the same device."""
    return ~(x.coalesce().values() if x.is_sparse else x).isfinite().all()


def get_only_unique_item(items: Iterable[T]) -> T:
    """Return the value that all the items have, and raise if they differ."""
    distinct = set(items)
    if len(distinct) != 1:
        raise UsageError(f"The items should all be the same, and are {distinct or 'none'}.")
    return distinct.pop()


def call_to_str(base: str, *args: Any, **kwargs: Any) -> str:
    """Write the call of the function named `base` as source text."""
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{base}({', '.join(words)})"


def move_to_device(item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None) -> Any:
    """Move the tensors in nested containers.

    Args:
        item: A tensor, or lists, tuples and dicts that hold some.
        device: Where they go.
        criterion_func: The tensors for which it returns True are moved in place; others are copied.

    Returns:
        The same structure, with the moved tensors.
    """

    def move(value: Any) -> Any:
        if criterion_func is None or not criterion_func(value):
            return value.to(device)
        value.data = value.data.to(device)
        return value

    return tree_map_only(lambda value: hasattr(value, "to"), move, item)


def copy_to_device(item: Any, device: Any, criterion_func: Callable[[Any], bool]) -> Any:
    """Copy some of the tensors in nested containers.

    Args:
        item: A tensor, or lists, tuples and dicts that hold some.
        device: Where they go.
        criterion_func: Chooses the tensors.

    Returns:
        The same structure, with the copies in their places.
    """
    return tree_map_only(criterion_func, lambda value: value.to(device), item)


def get_inactive_params(param_list: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Pick the parameters that are partitioned at the moment.

    Args:
        param_list: Any parameters.

    Returns:
        Those that need `GatheredParameters`.
    """
    return [param for param in param_list if getattr(param, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]


def prefix_sum_inc(weights: Iterable[float]) -> list[float]:
    """Add up a list.

    Args:
        weights: The numbers.

    Returns:
        For each number, the sum up to and including it.
    """
    return list(accumulate(weights))


def required_torch_version(min_version: object = None, max_version: object = None) -> bool:
    """Tell whether torch's major and minor version lie in a range.

    Args:
        min_version: The first version that will do, such as 2.1 or "2.10".
        max_version: The last.

    Returns:
        Whether they do.
    """

    def release(version: object) -> list[int]:
        return [int(part) for part in f"{version}.0".split(".")[:2]]

    return release(min_version or 0) <= release(torch.__version__) <= release(max_version or torch.__version__)
