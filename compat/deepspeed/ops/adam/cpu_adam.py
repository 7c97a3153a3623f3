"""`deepspeed.ops.adam.cpu_adam`."""

from dsbackend.optim.optimizers import DeepSpeedCPUAdam

__all__ = ["DeepSpeedCPUAdam"]
