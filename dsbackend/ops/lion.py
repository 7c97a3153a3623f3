"""The Lion classes, where DeepSpeed programs look for them."""

from dsbackend.optim.optimizers import DeepSpeedCPULion, FusedLion

__all__ = ["DeepSpeedCPULion", "FusedLion"]
