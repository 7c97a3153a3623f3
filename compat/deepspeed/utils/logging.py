"""`deepspeed.utils.logging`."""

from dsbackend.utils import log_dist, logger

__all__ = ["log_dist", "logger"]
