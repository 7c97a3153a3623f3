"""`deepspeed.runtime.dataloader`."""

from dsbackend.engine.data import DeepSpeedDataLoader, RepeatingLoader

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]
