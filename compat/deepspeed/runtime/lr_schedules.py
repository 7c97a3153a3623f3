"""`deepspeed.runtime.lr_schedules`."""

from dsbackend.optim.schedule_flags import add_tuning_arguments
from dsbackend.optim.schedulers import (
    VALID_LR_SCHEDULES,
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
)

__all__ = [
    "VALID_LR_SCHEDULES",
    "LRRangeTest",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "add_tuning_arguments",
]

WARMUP_LOG_RATE = "log"
WARMUP_LINEAR_RATE = "linear"
