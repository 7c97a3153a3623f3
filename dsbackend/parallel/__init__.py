"""Tensor, expert and sequence parallelism. These names are for hand-written models; see docs/parallelism.md."""

from dsbackend.parallel.groups import use_mpu
from dsbackend.parallel.mpu import initialize_model_parallel
from dsbackend.parallel.tensor.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    gather_sequence,
    mark_sequence_sharded,
    split_sequence,
)
from dsbackend.parallel.tensor.losses import vocab_parallel_cross_entropy
from dsbackend.parallel.tensor.randomness import independent_randomness
from dsbackend.parallel.tensor.shards import gathered_slices

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "gather_sequence",
    "gathered_slices",
    "independent_randomness",
    "initialize_model_parallel",
    "mark_sequence_sharded",
    "split_sequence",
    "use_mpu",
    "vocab_parallel_cross_entropy",
]
