"""Persistent parameters after `empty_partition_cache`, which is asked to leave no gathered weight on the device.

Partitioning them would make a read on one rank an error. So their buckets wait on the host instead, the parameters are
empty like partitioned ones, and the first use brings a bucket back without any other rank.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import compiler_disabled, tree_leaves, without_subclass_dispatch
from dsbackend.zero.attributes import ZeroParamStatus
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.partitioned import parameter_type

_NEED_NO_VALUES = {
    Tensor.numel,
    torch.numel,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad")),
}


class Evicted(Tensor):
    """A parameter's class while its bucket is away."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with without_subclass_dispatch():
                return func(*args)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Evicted):
                bring_back(vars(leaf)["_ds_slot"].bucket)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        bring_back(vars(self)["_ds_slot"].bucket)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        bring_back(vars(self)["_ds_slot"].bucket)
        return self.__reduce_ex__(protocol)


def evict(bucket: Bucket) -> None:
    bucket.offload(pinned=False)
    bucket.weights.wait()
    empty = bucket.memory.on_device(0, bucket.dtype)
    for param in bucket.params:
        param.data = empty
        param.__class__ = _evicted_type(parameter_type(param))
        vars(param)["ds_status"] = ZeroParamStatus.NOT_AVAILABLE


@compiler_disabled
def bring_back(bucket: Bucket) -> None:
    with torch.inference_mode(False):
        bucket.to_unsharded()
        bucket.reload()
    for param in bucket.params:
        vars(param)["ds_status"] = ZeroParamStatus.AVAILABLE


def is_evicted(bucket: Bucket) -> bool:
    return isinstance(bucket.params[0], Evicted)


@cache
def _evicted_type(plain: type) -> type:
    return type(plain.__name__, (Evicted, plain), {"__module__": plain.__module__, "_ds_plain_type": plain})
