"""The `ds_*` attributes by which other libraries know a stage 3 parameter. dsbackend keeps no state in them."""

from enum import Enum
from functools import partial
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor

from dsbackend.distributed.group import Group
from dsbackend.sharding.layout import Shape
from dsbackend.zero.partitioned import parameter_type

_ids = count()
_ATTRIBUTES = (
    "ds_id",
    "ds_shape",
    "ds_numel",
    "ds_tensor",
    "ds_status",
    "ds_persist",
    "ds_process_group",
    "ds_active_sub_modules",
    "ds_summary",
    "partition_numel",
    "all_gather",
    "partition",
    "__deepcopy__",
)


class ZeroParamStatus(Enum):
    """The values of `param.ds_status`. A partitioned parameter is NOT_AVAILABLE, and a gathered one AVAILABLE."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def full_shape(param: Tensor) -> Shape:
    """The shape that a parameter has when it is gathered."""
    shape = vars(param).get("ds_shape")
    return tuple(param.shape if shape is None else shape)


def full_numel(param: Tensor) -> int:
    return prod(full_shape(param))


def mark_stage3(param: Any, shape: Shape, group: Group, is_persistent: bool) -> None:
    if not hasattr(param, "ds_id"):
        param.ds_id = next(_ids)
    param.ds_shape = torch.Size(shape)
    param.ds_numel = param.ds_shape.numel()
    param.ds_status = ZeroParamStatus.AVAILABLE
    param.ds_persist = is_persistent
    param.ds_process_group = group.process_group
    param.ds_active_sub_modules = set()
    param.partition_numel = partial(int, -(-param.ds_numel // group.size))
    param.ds_summary = partial(_summary, param)


def unmark(param: Tensor) -> None:
    """Make it an ordinary parameter, which belongs to no bucket."""
    param.__class__ = parameter_type(param)
    for name in (*_ATTRIBUTES, "_ds_slot"):
        vars(param).pop(name, None)


def own_attributes(param: Tensor) -> dict[str, Any]:
    """Those that ZeRO has not added."""
    return {name: value for name, value in vars(param).items() if name not in _ATTRIBUTES and name[:4] != "_ds_"}


def _summary(param: Any, use_debug_name: bool = False) -> dict[str, Any]:
    return {
        "id": param.ds_id,
        "status": param.ds_status.name,
        "numel": param.numel(),
        "ds_numel": param.ds_numel,
        "shape": tuple(param.shape),
        "ds_shape": tuple(param.ds_shape),
        "requires_grad": param.requires_grad,
        "grad_shape": None if param.grad is None else tuple(param.grad.shape),
        "persist": param.ds_persist,
        "active_sub_modules": param.ds_active_sub_modules,
        "ds_tensor.shape": param.ds_tensor.shape,
    }
