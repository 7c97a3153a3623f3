"""`deepspeed.ops.lion.cpu_lion`."""

from dsbackend.optim.optimizers import DeepSpeedCPULion

__all__ = ["DeepSpeedCPULion"]
