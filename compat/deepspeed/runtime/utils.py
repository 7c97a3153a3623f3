"""`deepspeed.runtime.utils`."""

import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

from dsbackend._torch_private import tree_map_only
from dsbackend.accelerator import get_accelerator
from dsbackend.observe.memory import see_memory_usage  # noqa: F401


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
