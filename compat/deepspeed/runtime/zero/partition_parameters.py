"""`deepspeed.runtime.zero.partition_parameters`."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from dsbackend.accelerator import get_accelerator  # noqa: F401
from dsbackend.errors import UnsupportedError
from dsbackend.zero import *  # noqa: F403

_orig_torch_arange = torch.arange


class PartitionedParamStatus(Enum):
    """OpenRLHF writes these to `ds_tensor.status` to mend DeepSpeed's record of offloaded shards. Ours needs none."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def is_zero_param(parameter: Any) -> bool:
    """Tell whether ZeRO stage 3 manages a parameter.

    Args:
        parameter: Any object.

    Returns:
        Whether it has the `ds_*` attributes.
    """
    return hasattr(parameter, "ds_id")


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers replaces this so that `arange` keeps its dtype under `zero.Init`, which ours does by itself."""
    raise UnsupportedError("dsbackend's zero.Init does not wrap torch's tensor constructors.")
