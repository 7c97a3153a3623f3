"""`deepspeed.runtime.zero.offload_config`. Each member equals its name, which is what the engine takes."""

from enum import Enum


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
