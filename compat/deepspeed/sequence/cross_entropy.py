"""`deepspeed.sequence.cross_entropy`."""

from dsbackend.parallel.sequence.cross_entropy import (
    vocab_parallel_cross_entropy,
    vocab_sequence_parallel_cross_entropy,
)

__all__ = ["vocab_parallel_cross_entropy", "vocab_sequence_parallel_cross_entropy"]
