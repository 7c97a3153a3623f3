"""`deepspeed.accelerator.real_accelerator`."""

from dsbackend.accelerator import get_accelerator

__all__ = ["get_accelerator"]
