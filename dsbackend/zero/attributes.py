"""The `ds_*` attributes by which other libraries know a sharded parameter. They are views for clients, not state."""

import copy
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dsbackend.layout import Shape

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
    "partition_numel",
    "__deepcopy__",
)


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def full_shape(param: Tensor) -> Shape:
    """The shape that a parameter has when it is gathered."""
    return tuple(getattr(param, "ds_shape", param.shape))


def mark_sharded(param: Any, shape: Shape, bucket: Any) -> None:
    if not hasattr(param, "ds_id"):
        param.ds_id = next(_ids)
    param.ds_shape = torch.Size(shape)
    param.ds_numel = param.ds_shape.numel()
    param.ds_persist = False
    param.ds_process_group = bucket.sharding.weights.process_group
    param.ds_active_sub_modules = set()
    param.partition_numel = partial(int, -(-param.ds_numel // bucket.sharding.weights.size))
    # Parameter's own method would copy the empty tensor and drop the shard.
    param.__deepcopy__ = partial(_copy_sharded, param)


def mark_whole(param: Tensor) -> None:
    for name in _ATTRIBUTES:
        vars(param).pop(name, None)


def _copy_sharded(param: Any, memo: dict[int, Any]) -> Tensor:
    bucket, position = param._ds_slot
    if position in bucket.pins:
        return type(param).__deepcopy__(param, memo)
    return copy.deepcopy(bucket, memo).params[position]
