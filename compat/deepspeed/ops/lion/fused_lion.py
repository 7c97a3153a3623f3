"""`deepspeed.ops.lion.fused_lion`."""

from dsbackend.optim.optimizers import FusedLion

__all__ = ["FusedLion"]
