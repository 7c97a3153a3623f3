"""`deepspeed.ops.adagrad.cpu_adagrad`."""

from dsbackend.optim.optimizers import DeepSpeedCPUAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]
