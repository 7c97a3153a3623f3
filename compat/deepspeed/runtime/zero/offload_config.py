"""`deepspeed.runtime.zero.offload_config`. Each member equals its name, which is what the engine takes."""

from enum import Enum

from dsbackend.config.offload import OffloadOptimizer as DeepSpeedZeroOffloadOptimizerConfig  # noqa: F401
from dsbackend.config.offload import OffloadParam as DeepSpeedZeroOffloadParamConfig  # noqa: F401


class OffloadDeviceEnum(str, Enum):
    """The values of an offload section's `device`."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, Enum):
    """The kinds of state that `engine.offload_states` can move."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"
