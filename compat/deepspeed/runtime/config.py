"""`deepspeed.runtime.config`."""

from dsbackend.engine.config_view import DeepSpeedConfig
from dsbackend.errors import ConfigError as DeepSpeedConfigError

__all__ = ["DeepSpeedConfig", "DeepSpeedConfigError"]
