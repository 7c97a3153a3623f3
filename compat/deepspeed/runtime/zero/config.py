"""`deepspeed.runtime.zero.config`."""

from enum import IntEnum

from deepspeed.runtime.zero.offload_config import (  # noqa: F401
    DeepSpeedZeroOffloadOptimizerConfig,
    DeepSpeedZeroOffloadParamConfig,
    OffloadDeviceEnum,
)
from dsbackend.engine.config_view import DeepSpeedZeroConfig  # noqa: F401

ZERO_OPTIMIZATION = "zero_optimization"


class ZeroStageEnum(IntEnum):
    """The ZeRO stages, each named after the last thing that it shards."""

    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = 3
