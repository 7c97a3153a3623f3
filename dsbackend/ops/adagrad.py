"""The Adagrad classes, where DeepSpeed programs look for them."""

from dsbackend.optim.optimizers import DeepSpeedCPUAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]
