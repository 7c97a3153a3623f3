"""Moving built layers between stages, for a config that asks for the interleaved schedule.

User code builds its module, and perhaps its optimizer, before the config is read. So the layers take their values along
to their new stage, and the optimizer's groups follow them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.pipeline.packing import TensorSpec, pack, packed_size, unpack
from dsbackend.parallel.pipeline.ties import named_tensors
from dsbackend.zero.bucket import slot_of

_LABEL = "the cutting of the model for the interleaved schedule"
_ADVICE = "Pass chunks_per_stage=2 to PipelineModule, which then cuts the model that way from the start."


_Layers = dict[int, dict[str, Tensor]]  # A stage's tensors, by the index of their layer and their name in it.


class _MovedTensor(NamedTuple):
    """What a tensor's next stage must know of it."""

    shape: list[int]
    dtype: str
    requires_grad: bool
    group: int | None  # The number of its parameter group.
    is_meta: bool


class _LayerOrigin(NamedTuple):
    """Where a layer was, and its tensors there by name."""

    stage: int
    tensors: dict[str, _MovedTensor]


def as_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Parameters or group dicts, as an optimizer takes them, in one form."""
    items = list(parameters)
    if not items or not isinstance(items[0], dict):
        return [{"params": items}]
    return [{**group, "params": [p] if isinstance(p := group["params"], Tensor) else list(p)} for group in items]


@torch.no_grad()
def repartition(module: PipelineModule, owners: tuple[int, ...], groups: list[dict[str, Any]], has_state: bool) -> None:
    """Give the module's chunks to `owners`, and put this stage's new parameters into `groups`. Every rank calls it."""
    module.check_chunk_count(len(owners))
    pipeline = module.mpu().pipeline
    before = _own_tensors(module)
    is_used = has_state or any(slot_of(param) for param in module.parameters())
    _refuse_if_any(module, "the model or its optimizer has been used before" if is_used else None)
    options = [
        repr({key: value for key, value in group.items() if key not in ("params", "param_names")}) for group in groups
    ]
    are_alike = all(theirs == options for theirs in control.all_gather_json(pipeline, options, _LABEL))
    _refuse_if_any(module, None if are_alike else "the stages have different parameter groups")

    origins = _gather_origins(before, groups, pipeline)
    module.assign_chunks(owners)
    after = _own_tensors(module)
    changed = [index for index, tensors in after.items() if _shapes(tensors) != _shapes(origins[index].tensors)]
    _refuse_if_any(module, f"layer {changed[0]} has been changed since it was built" if changed else None)

    _move_values(module, before, after, origins)
    _regroup(groups, before, after, origins)
    for tensor in _all_of(before) - _all_of(after):
        if not tensor.is_meta:
            tensor.data = tensor.data.cpu()  # The list of layers may keep them alive.
    module.ties.synchronize()


def _own_tensors(module: PipelineModule) -> _Layers:
    return {i: dict(named_tensors(module.module_at(i))) for chunk in module.chunks.values() for i in chunk.indices}


def _all_of(layers: _Layers) -> set[Tensor]:
    return {tensor for tensors in layers.values() for tensor in tensors.values()}


def _shapes(tensors: dict[str, Tensor] | dict[str, _MovedTensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _gather_origins(own: _Layers, groups: list[dict[str, Any]], pipeline: Group) -> dict[int, _LayerOrigin]:
    """Gather the origin of every layer of the model, by the layer's index."""
    number_of = {param: number for number, group in enumerate(groups) for param in group["params"]}

    def describe(tensor: Tensor) -> _MovedTensor:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return _MovedTensor(list(tensor.shape), dtype, tensor.requires_grad, number_of.get(tensor), tensor.is_meta)

    ours = {index: {name: describe(tensor) for name, tensor in tensors.items()} for index, tensors in own.items()}
    return {
        int(index): _LayerOrigin(stage, {name: _MovedTensor(*info) for name, info in tensors.items()})
        for stage, layers in enumerate(control.all_gather_json(pipeline, ours, _LABEL))
        for index, tensors in layers.items()
    }


def _move_values(module: PipelineModule, before: _Layers, after: _Layers, origins: dict[int, _LayerOrigin]) -> None:
    """Send one layer at a time, in the same order on all stages, so that the sends cannot deadlock."""
    pipeline = module.mpu().pipeline
    for index, (source, layer) in sorted(origins.items()):
        target = module.stage_owner(index)
        moved = {name: info for name, info in layer.items() if not info.is_meta}
        specs = [TensorSpec(getattr(torch, info.dtype), info.shape, requires_grad=False) for info in moved.values()]
        if source == target or not packed_size(specs):
            continue
        if pipeline.rank == source:
            buffer = pack([before[index][name] for name in moved], specs, pipeline.device)
            pipeline.send_and_receive([(buffer, target)], [], f"layer {index}").wait()
        elif pipeline.rank == target:
            buffer = torch.empty(packed_size(specs), dtype=torch.uint8, device=pipeline.device)
            pipeline.send_and_receive([], [(buffer, source)], f"layer {index}").wait()
            for name, values in zip(moved, unpack(buffer, specs), strict=True):
                after[index][name].data = values.clone()


def _regroup(groups: list[dict[str, Any]], before: _Layers, after: _Layers, origins: dict[int, _LayerOrigin]) -> None:
    """Each parameter is trained, or frozen, as on its last stage. One that belongs to no layer stays in its group."""
    earlier = _all_of(before)
    members = [[param for param in group["params"] if param not in earlier] for group in groups]
    for index, tensors in after.items():
        for name, tensor in tensors.items():
            info = origins[index].tensors[name]
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(info.requires_grad)
            if info.group is not None:
                members[info.group].append(tensor)
    for group, params in zip(groups, members, strict=True):
        group["params"] = list(dict.fromkeys(params))  # Layers may share a parameter.
        group.pop("param_names", None)


def _refuse_if_any(module: PipelineModule, obstacle: str | None) -> None:
    """Raise on all ranks if any has an obstacle."""
    with control.fail_together(module._world, "move its layers", ConfigError):
        if obstacle:
            raise ConfigError(f'The "interleaved" schedule must move layers between stages, but {obstacle}. {_ADVICE}')
