"""`deepspeed.ops.adam.fused_adam`."""

from dsbackend.optim.optimizers import FusedAdam

__all__ = ["FusedAdam"]
