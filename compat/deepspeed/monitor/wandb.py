"""`deepspeed.monitor.wandb`."""

from dsbackend.observe.monitors import WandbMonitor

__all__ = ["WandbMonitor"]
