"""The Adam classes, where DeepSpeed programs look for them."""

from dsbackend.optim.optimizers import DeepSpeedCPUAdam, FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
