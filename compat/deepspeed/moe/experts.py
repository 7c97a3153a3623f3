"""`deepspeed.moe.experts`."""

from dsbackend.parallel.moe.layer import Experts

__all__ = ["Experts"]
