"""The `ds_*` attributes by which other libraries know a sharded parameter. They are views for clients, not state."""

import copy
from collections.abc import Iterable
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dsbackend.sharding.layout import Shape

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
    param.ds_summary = partial(_summary, param)
    param.all_gather, param.partition = partial(_all_gather, param), partial(_partition, param)
    # Parameter's own method would copy the empty tensor and drop the shard.
    param.__deepcopy__ = partial(_copy_sharded, param)


def unmark_sharded(param: Tensor) -> None:
    for name in _ATTRIBUTES:
        vars(param).pop(name, None)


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


def _all_gather(param: Tensor, param_list: Iterable[Tensor] | None = None) -> None:
    """The first half of `GatheredParameters`. These calls do not nest: one `partition` undoes any number."""
    from dsbackend.zero.gathered import GatheredParameters  # It is built on this module.

    fresh = [one for one in param_list or [param] if not vars(one).get("_ds_awaits_partition")]
    GatheredParameters(fresh).__enter__()
    for one in fresh:
        vars(one)["_ds_awaits_partition"] = True


def _partition(param: Tensor, param_list: Iterable[Tensor] | None = None, has_been_updated: bool = False) -> None:
    from dsbackend.zero.gathered import GatheredParameters

    gathered = [one for one in param_list or [param] if vars(one).pop("_ds_awaits_partition", False)]
    GatheredParameters(gathered, modifier_rank=0 if has_been_updated else None).__exit__(None)


def _copy_sharded(param: Any, memo: dict[int, Any]) -> Tensor:
    bucket, position = param._ds_slot
    if position in bucket.gather_counts:
        return type(param).__deepcopy__(param, memo)
    return copy.deepcopy(bucket, memo).params[position]
