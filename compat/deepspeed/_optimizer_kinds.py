"""User code tells the ZeRO stage by `isinstance` on DeepSpeed's optimizer classes, but dsbackend has only one class."""

from typing import Any, NoReturn

import torch

from dsbackend.errors import UnsupportedError
from dsbackend.optim.sharded import ShardedOptimizer


class OptimizerKind(type):
    """The type of a class that answers `isinstance` for our optimizer in some jobs, and does no more."""

    stages: tuple[int, ...]
    dtype: torch.dtype | None = None  # If set, some of the weights must have it.

    def __instancecheck__(cls, instance: Any) -> bool:
        if not isinstance(instance, ShardedOptimizer):
            return False
        has_dtype = cls.dtype is None or any(bucket.dtype == cls.dtype for bucket in instance.runtime.buckets)
        return has_dtype and instance.zero_stage in cls.stages

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"dsbackend does not have a {cls.__name__} to build. `initialize` makes the optimizer.")

    def __setattr__(cls, name: str, value: Any) -> NoReturn:
        raise UnsupportedError(
            f"dsbackend does not have {cls.__name__}.{name}, so this patch would have no effect. Remove the patch."
        )
