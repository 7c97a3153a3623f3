"""Tensor, expert and sequence parallelism. These names are for hand-written models; see docs/parallelism.md.

They are imported on first use, because the pipeline's schedules lie in this package and must load without torch.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "ColumnParallelLinear": "tensor.layers",
    "RowParallelLinear": "tensor.layers",
    "VocabParallelEmbedding": "tensor.layers",
    "gather_sequence": "tensor.layers",
    "gathered_slices": "tensor.shards",
    "independent_randomness": "tensor.randomness",
    "initialize_model_parallel": "mpu",
    "mark_sequence_sharded": "tensor.layers",
    "split_sequence": "tensor.layers",
    "use_mpu": "groups",
    "vocab_parallel_cross_entropy": "tensor.losses",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
