"""`deepspeed.moe.layer`."""

from dsbackend.parallel.moe.layer import MoE

__all__ = ["MoE"]
