"""`deepspeed.sequence.layer`."""

from dsbackend.parallel.sequence.layer import DistributedAttention

__all__ = ["DistributedAttention"]
