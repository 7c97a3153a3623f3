"""User code tells the ZeRO stage by `isinstance` on DeepSpeed's optimizer classes, but dsbackend has only one class."""

from typing import Any, NoReturn

from dsbackend.errors import UnsupportedError
from dsbackend.optim.sharded import ShardedOptimizer


class OptimizerKind(type):
    """The type of a class that answers `isinstance` for our optimizer at stage 3, or at 1 and 2, and no more."""

    shards_weights: bool

    def __instancecheck__(cls, instance: Any) -> bool:
        buckets = instance.runtime.buckets if isinstance(instance, ShardedOptimizer) else []
        is_zero = any(bucket.sharding.splits_state for bucket in buckets)
        return is_zero and any(bucket.is_sharded for bucket in buckets) == cls.shards_weights

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"dsbackend does not have a {cls.__name__} to build. `initialize` makes the optimizer.")

    def __setattr__(cls, name: str, value: Any) -> NoReturn:
        raise UnsupportedError(
            f"dsbackend does not have {cls.__name__}.{name}, so this patch would have no effect. Remove the patch."
        )
