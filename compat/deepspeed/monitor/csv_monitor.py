"""`deepspeed.monitor.csv_monitor`."""

from dsbackend.observe.monitors import CsvMonitor as csvMonitor

__all__ = ["csvMonitor"]
