"""Moving parameters into a new bucket from wherever they are: unsharded, or sharded by `Init` or another engine."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend.device.memory import Memory
from dsbackend.device.pages import release_free_heap
from dsbackend.device.targets import OffloadTarget
from dsbackend.distributed.group import Group
from dsbackend.zero.attributes import unmark
from dsbackend.zero.bucket import Bucket, sharded_slot_of
from dsbackend.zero.own_copies import attach_methods, attach_wrapper
from dsbackend.zero.packed import is_nf4, parts_of, tables_of
from dsbackend.zero.policy import Sharding
from dsbackend.zero.stored_weights import is_stored, take_stored
from dsbackend.zero.weight_formats import PLAIN, WeightFormat, is_wrapper_subclass


@torch.inference_mode(False)
@torch.no_grad()
def regroup(
    params: Sequence[Parameter],
    dtype: torch.dtype,
    sharding: Sharding,
    memory: Memory,
    target: OffloadTarget,
    label: str,
    tag: int = 0,
    weight_format: WeightFormat = PLAIN,
    alignment: int = 1,
) -> Bucket:
    """Make a bucket with the first rank's values. Every rank of the sharding's groups calls it."""
    bucket = Bucket(params, dtype, sharding, memory, label, tag, weight_format, alignment)
    for view, values in zip(bucket.views, _full_values(params), strict=True):
        if not values.is_meta:
            view.copy_(values)
    if not all(sharded_slot_of(param) or is_stored(param) for param in params):
        for group in sharding.groups:
            group.broadcast(bucket.flat, f"the first weights of {label}").wait()
    stored = {position: take_stored(param, memory.device) for position, param in enumerate(params) if is_stored(param)}
    bucket.adopt(target)
    if stored:  # They go straight into this rank's range, so the full buffer's pages are never touched.
        release_free_heap()
        with bucket.weights.opened(write=True) as own:
            for position, each in stored.items():
                span = bucket.layout.overlap(position, bucket.weight_range)
                each.read_into(own[span.in_shard], span.start)
    attach_methods(bucket)
    return bucket


@torch.inference_mode(False)
@torch.no_grad()
def replicate(param: Parameter, dtype: torch.dtype, replicas: Group, label: str) -> None:
    """Put a parameter that is in no bucket on the device, with the first rank's values."""
    if is_stored(param):
        values = torch.empty_like(param, dtype=dtype, device=replicas.device)
        take_stored(param, replicas.device).read_into(values.view(-1))
        param.data = values
        return
    was_sharded = sharded_slot_of(param) is not None
    values = next(_full_values([param]))
    if "ds_id" in vars(param):
        unmark(param)
    if was_sharded:
        param.data = values.to(dtype, copy=True)
        return
    moved = param.to(replicas.device)  # The parameter's own method: quantized ones have more to move.
    if is_wrapper_subclass(param):
        if param.device != replicas.device:
            torch.utils.swap_tensors(param, Parameter(moved, param.requires_grad))
        return
    param.data = moved if dtype == param.dtype else moved.to(dtype)
    if type(param.data) is Tensor and param.numel():
        values = param.data.contiguous()
        replicas.broadcast(values, f"the first values of {label}").wait()
        if not param.is_contiguous():
            param.data.copy_(values)


@torch.inference_mode(False)
@torch.no_grad()
def adopt_packed(param: Parameter, is_sharded: bool, replicas: Group, label: str) -> None:
    """Finish a 4-bit weight: whatever of it is in no bucket gets the first rank's values on the device."""
    if is_nf4(param):
        unmark(param)
    for part in () if is_sharded else reversed(parts_of(param)):  # Moving a `Params4bit` would replace its scales.
        replicate(part, part.dtype, replicas, label)  # type: ignore[arg-type]
    for table in tables_of(param):
        replicas.broadcast(table, f"the first values of {label}").wait()
    if is_sharded and is_nf4(param):
        attach_wrapper(param)


@torch.no_grad()
def replace_values(param: Parameter, change: Callable[[Tensor], Tensor], holders: Group) -> None:
    """Give a parameter values of another shape, made from its full ones. A sharded one stays so, over `holders`."""
    slot = sharded_slot_of(param)
    values = change(next(_full_values([param])))
    unmark(param)
    param.data = values
    param.grad = None
    if slot:
        old = slot.bucket
        regroup([param], old.dtype, Sharding(weights=holders), old.memory, old.weights.target, old.label, 0, old.format)


def _full_values(params: Sequence[Parameter]) -> Iterator[Tensor]:
    gathered: Bucket | None = None
    views: list[Tensor] = []
    for param in params:
        slot = sharded_slot_of(param)
        if slot is None:
            yield param.detach()
            continue
        if slot.bucket is not gathered:
            gathered = slot.bucket
            views = gathered.views_of(gathered.gather_copy())
        yield views[slot.position]


def cast_sharded(param: Parameter, dtype: torch.dtype) -> None:
    """Change the dtype of a parameter that `Init` has sharded."""
    slot = sharded_slot_of(param)
    assert slot is not None
    old = slot.bucket
    regroup([param], dtype, old.sharding, old.memory, old.weights.target, old.label, 0, old.format)
