"""Sequence parallelism, after DeepSpeed-Ulysses: `deepspeed.sequence`."""

from dsbackend.parallel.sequence import cross_entropy, layer
from dsbackend.parallel.sequence.hugging_face import UlyssesSPAttentionHF
from dsbackend.parallel.sequence.layer import DistributedAttention
from dsbackend.parallel.sequence.loader import UlyssesSPDataLoaderAdapter

__all__ = ["DistributedAttention", "UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter", "cross_entropy", "layer"]
