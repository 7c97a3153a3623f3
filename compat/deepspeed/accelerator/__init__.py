"""`deepspeed.accelerator`."""

from dsbackend.accelerator import Accelerator as DeepSpeedAccelerator
from dsbackend.accelerator import get_accelerator

__all__ = ["DeepSpeedAccelerator", "get_accelerator"]
