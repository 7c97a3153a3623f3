"""`deepspeed.accelerator.abstract_accelerator`."""

from dsbackend.accelerator import Accelerator as DeepSpeedAccelerator

__all__ = ["DeepSpeedAccelerator"]
