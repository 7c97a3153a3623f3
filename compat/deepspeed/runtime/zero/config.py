"""`deepspeed.runtime.zero.config`."""

from enum import IntEnum


class ZeroStageEnum(IntEnum):
    """The ZeRO stages, each named after the last thing that it shards."""

    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = 3
