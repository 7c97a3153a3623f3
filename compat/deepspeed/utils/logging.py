"""`deepspeed.utils.logging`."""

from dsbackend.helpers.reports import LoggerFactory, print_json_dist
from dsbackend.utils import (
    get_current_level,
    get_log_level_from_string,
    log_dist,
    log_dist_once,
    logger,
    print_dist,
    set_log_level_from_string,
    should_log_le,
    warning_once,
)

__all__ = [
    "LoggerFactory",
    "get_current_level",
    "get_log_level_from_string",
    "log_dist",
    "log_dist_once",
    "logger",
    "print_dist",
    "print_json_dist",
    "set_log_level_from_string",
    "should_log_le",
    "warning_once",
]
