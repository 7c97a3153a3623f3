"""`deepspeed.accelerator`."""

from dsbackend.accelerator import get_accelerator

__all__ = ["get_accelerator"]
