"""Tensor, expert and sequence parallelism. These names are for hand-written models; see docs/parallelism.md.

They are imported on first use, because the pipeline's schedules lie in this package and must load without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsbackend.parallel.groups import use_mpu
    from dsbackend.parallel.mpu import initialize_model_parallel
    from dsbackend.parallel.tensor.layers import (
        ColumnParallelLinear,
        RowParallelLinear,
        VocabParallelEmbedding,
        gather_hidden,
        gather_sequence,
        mark_sequence_sharded,
        split_batch,
        split_hidden,
        split_sequence,
    )
    from dsbackend.parallel.tensor.losses import vocab_parallel_cross_entropy
    from dsbackend.parallel.tensor.norms import ParallelLayerNorm, ParallelRMSNorm
    from dsbackend.parallel.tensor.randomness import independent_randomness
    from dsbackend.parallel.tensor.shards import gathered_slices

_MODULES = ("groups", "mpu", "tensor.layers", "tensor.losses", "tensor.norms", "tensor.randomness", "tensor.shards")

__all__ = [
    "ColumnParallelLinear",
    "ParallelLayerNorm",
    "ParallelRMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "gather_hidden",
    "gather_sequence",
    "gathered_slices",
    "independent_randomness",
    "initialize_model_parallel",
    "mark_sequence_sharded",
    "split_batch",
    "split_hidden",
    "split_sequence",
    "use_mpu",
    "vocab_parallel_cross_entropy",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
    globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
