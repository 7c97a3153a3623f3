"""`deepspeed.ops.lamb.fused_lamb`."""

from dsbackend.optim.optimizers import FusedLamb

__all__ = ["FusedLamb"]
