"""`deepspeed.monitor.config`."""

from dsbackend.config.monitors import Monitors as DeepSpeedMonitorConfig

__all__ = ["DeepSpeedMonitorConfig"]
