"""Full copies of partitioned parameters, for `GatheredParameters` and the methods that stage 3 gives a parameter.

A copy is never a view of the bucket's buffer, because user code may keep it after that buffer has been freed.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend.distributed import control
from dsbackend.zero.attributes import own_attributes
from dsbackend.zero.bucket import Bucket, sharded_slot_of, stage3_slot_of
from dsbackend.zero.packed import is_nf4, is_params4bit, parts_of, with_parts
from dsbackend.zero.partitioned import parameter_type

# From this share of a bucket on, one all-gather of all of it wastes little, and is quicker than one for each parameter.
_MOST_OF_A_BUCKET = 0.9


@torch.inference_mode(False)
@torch.no_grad()
def gather_own_copies(bucket: Bucket, positions: Sequence[int]) -> None:
    """Make these parameters ordinary, full tensors until as many calls of `drop_own_copies` have come."""
    if not bucket.is_sharded:
        return
    if fresh := [position for position in positions if position not in bucket.gather_counts]:
        for position, values in zip(fresh, _gather(bucket, fresh), strict=True):
            bucket.give_values(position, values)
    bucket.gather_counts.update(positions)


def drop_own_copies(bucket: Bucket, positions: Sequence[int]) -> None:
    if not bucket.is_sharded:
        return
    bucket.gather_counts -= Counter(positions)
    if bucket.is_unsharded:
        bucket.to_unsharded()
    else:
        bucket.to_sharded(positions)


def start_copy(tensor: Tensor) -> Callable[[], Tensor]:
    """Start making an unsharded copy of any tensor, and leave the tensor as it is. Returns the wait for the copy."""
    if is_nf4(tensor):
        waits = [start_copy(part) for part in parts_of(tensor)]
        return lambda: with_parts(tensor, [wait() for wait in waits])
    slot = sharded_slot_of(tensor)
    if slot is None or slot.position in slot.bucket.gather_counts or slot.bucket.hold_in_pass():
        return tensor.detach().clone
    return slot.bucket.start_gather_of(slot.position)


@torch.no_grad()
def broadcast_edit(bucket: Bucket, position: int, modifier_rank: int) -> None:
    """Give every rank the values that `modifier_rank` has in its own copy of a parameter."""
    param = bucket.params[position]
    bucket.check_shape(position)
    values = param.data = param.data.to(bucket.memory.device, bucket.dtype).contiguous()
    source = modifier_rank
    for group in bucket.sharding.groups:
        group.broadcast(values, f"the edited weights of {bucket.label}", source % group.size).wait()
        source //= group.size
    bucket.write(position, values)


def _gather(bucket: Bucket, positions: list[int]) -> list[Tensor]:
    if bucket.hold_in_pass():
        return [bucket.views[position].clone() for position in positions]
    layout = bucket.layout
    is_all = len(positions) == len(bucket.params)
    call = f"GatheredParameters for {bucket.label}" + ("" if is_all else f", parameters {positions}")
    runtime = bucket.runtime()
    control.checked_barrier(bucket.weight_group, runtime.qualified(call) if runtime and not runtime.is_closed else call)
    numel = sum(layout.numels[position] for position in positions)
    if len(positions) == 1 and numel == layout.numel:
        return [bucket.gather_copy().view(layout.shapes[positions[0]])]
    if len(positions) > 1 and numel >= _MOST_OF_A_BUCKET * layout.numel:
        views = bucket.views_of(bucket.gather_copy())
        return [views[position].clone() for position in positions]
    waits = [bucket.start_gather_of(position) for position in positions]
    return [wait() for wait in waits]


def attach_methods(bucket: Bucket) -> None:
    """Give the parameters of a stage 3 bucket DeepSpeed's `all_gather` and `partition`, and a deep copy that works."""
    for param in filter(stage3_slot_of, bucket.params):
        _attach_methods(param, _copy_parameter)


def attach_wrapper(wrapper: Tensor) -> None:
    """Make an `NF4Tensor` whose parts are sharded a stage 3 parameter. See Note [Parts of a 4-bit weight]."""
    slot = sharded_slot_of(parts_of(wrapper)[0])
    assert slot is not None
    slot.bucket.add_wrapper(slot.position, wrapper)
    _attach_methods(wrapper, _copy_wrapper)


def _attach_methods(param: Tensor, deep_copy: Callable[[Any, dict[int, Any]], Tensor]) -> None:
    vars(param).update(
        all_gather=partial(_all_gather, param),
        partition=partial(_partition, param),
        __deepcopy__=partial(deep_copy, param),
    )


def _all_gather(param: Tensor, param_list: Iterable[Tensor] | None = None) -> None:
    """These calls do not nest: one `partition` undoes any number of them."""
    for one in (part for given in param_list or [param] for part in parts_of(given)):
        if (slot := stage3_slot_of(one)) and not vars(one).get("_ds_awaits_partition"):
            gather_own_copies(slot.bucket, [slot.position])
            vars(one)["_ds_awaits_partition"] = True


def _partition(param: Tensor, param_list: Iterable[Tensor] | None = None, has_been_updated: bool = False) -> None:
    for one in (part for given in param_list or [param] for part in parts_of(given)):
        if (slot := stage3_slot_of(one)) and vars(one).pop("_ds_awaits_partition", False):
            if has_been_updated:
                broadcast_edit(slot.bucket, slot.position, modifier_rank=0)
            drop_own_copies(slot.bucket, [slot.position])


def _copy_parameter(param: Any, memo: dict[int, Any]) -> Tensor:
    """Parameter's own `__deepcopy__` would copy the empty tensor and lose the shard."""
    bucket, position = param._ds_slot
    if not bucket.is_sharded or position in bucket.gather_counts:
        return type(param).__deepcopy__(param, memo)
    if id(bucket) not in memo:
        memo[id(bucket)] = _copy_bucket(bucket)
    twin = memo[id(param)] = memo[id(bucket)].params[position]
    if is_params4bit(param):
        vars(twin).update(copy.deepcopy(own_attributes(param), memo))
    return twin


def _copy_wrapper(wrapper: Tensor, memo: dict[int, Any]) -> Tensor:
    twin = with_parts(wrapper, copy.deepcopy(parts_of(wrapper), memo))
    vars(twin).update(own_attributes(wrapper) | vars(twin))
    if sharded_slot_of(parts_of(twin)[0]):
        attach_wrapper(twin)
    return twin


def _copy_bucket(bucket: Bucket) -> Bucket:
    """A sharded copy with new parameters. It needs no other rank, so neither does `copy.deepcopy` of a module."""
    twins = [Parameter(bucket.flat.new_empty(0), param.requires_grad) for param in bucket.params]
    for twin, param, shape in zip(twins, bucket.params, bucket.layout.shapes, strict=True):
        if is_params4bit(param):
            twin.__class__ = parameter_type(param)
        twin.ds_shape = torch.Size(shape)  # type: ignore[attr-defined]
    copied = Bucket(
        twins, bucket.dtype, bucket.sharding, bucket.memory, bucket.label, bucket.tag, bucket.format, bucket.alignment
    )
    bucket.notice_edits()
    copied.weights = bucket.weights
    copied.adopt(bucket.weights.target)
    attach_methods(copied)
    return copied
