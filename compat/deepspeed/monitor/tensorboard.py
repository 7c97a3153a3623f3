"""`deepspeed.monitor.tensorboard`."""

from dsbackend.observe.monitors import TensorBoardMonitor

__all__ = ["TensorBoardMonitor"]
