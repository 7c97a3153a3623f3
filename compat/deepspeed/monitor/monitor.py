"""`deepspeed.monitor.monitor`."""

from dsbackend.observe.monitors import MonitorMaster

__all__ = ["MonitorMaster"]
