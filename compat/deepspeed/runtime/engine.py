"""`deepspeed.runtime.engine`."""

from dsbackend.engine.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
