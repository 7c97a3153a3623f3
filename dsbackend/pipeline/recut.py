"""Moving built layers between stages, for a config that asks for the interleaved schedule.

The program has built its module, and perhaps its optimizer, before the config is read. So the layers take their values
along to their new stage, and the optimizer's groups follow them.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dsbackend.errors import ConfigError
from dsbackend.pipeline.packing import Spec, pack, packed_size, unpack
from dsbackend.pipeline.ties import named_tensors
from dsbackend.zero.bucket import slot_of

if TYPE_CHECKING:
    from dsbackend.pipeline.module import PipelineModule

_LABEL = "the cutting of the model for the interleaved schedule"
_ADVICE = "Pass chunks_per_stage=2 to PipelineModule, which then cuts the model that way from the start."


def as_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Parameters or group dicts, as an optimizer takes them, in one form."""
    items = list(parameters)
    if not items or not isinstance(items[0], dict):
        return [{"params": items}]
    return [{**group, "params": [p] if isinstance(p := group["params"], Tensor) else list(p)} for group in items]


@torch.no_grad()
def recut(module: "PipelineModule", owners: tuple[int, ...], groups: list[dict[str, Any]], has_state: bool) -> None:
    """Give the module's chunks to `owners`, and put this stage's new parameters into `groups`. Every rank calls it."""
    module.check_chunk_count(len(owners))
    pipeline, before = module.mpu().pipeline, _own_tensors(module)
    is_used = has_state or any(slot_of(param) for param in module.parameters())
    _agree(module, "the model or its optimizer has been used before" if is_used else None)
    options = [
        repr({key: value for key, value in group.items() if key not in ("params", "param_names")}) for group in groups
    ]
    are_alike = all(theirs == options for theirs in pipeline.share(options, _LABEL))
    _agree(module, None if are_alike else "the stages have different parameter groups")

    number_of = {param: number for number, group in enumerate(groups) for param in group["params"]}
    own_facts = {
        index: {name: [list(t.shape), str(t.dtype), t.requires_grad, number_of.get(t)] for name, t in tensors.items()}
        for index, tensors in before.items()
    }
    shared = pipeline.share(own_facts, _LABEL)
    facts = {int(index): (stage, layer) for stage, layers in enumerate(shared) for index, layer in layers.items()}
    module.place(owners)
    after = _own_tensors(module)
    changed = [
        index
        for index, tensors in after.items()
        if {name: list(t.shape) for name, t in tensors.items()} != {name: f[0] for name, f in facts[index][1].items()}
    ]
    _agree(module, f"layer {changed[0]} has been changed since it was built" if changed else None)

    _move_values(module, before, after, facts)
    leaving = {tensor for tensors in before.values() for tensor in tensors.values()}
    members: list[dict[Tensor, None]] = [
        dict.fromkeys(p for p in group["params"] if p not in leaving) for group in groups
    ]
    for index, tensors in after.items():
        for name, tensor in tensors.items():
            *_, requires_grad, number = facts[index][1][name]
            leaving.discard(tensor)
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(requires_grad)
            if number is not None:
                members[number][tensor] = None
    for group, params in zip(groups, members, strict=True):
        group["params"] = list(params)
        group.pop("param_names", None)
    for tensor in leaving:
        tensor.data = tensor.data.cpu()  # The list of layers may keep them alive.
    module.ties.synchronize()


def _own_tensors(module: "PipelineModule") -> dict[int, dict[str, Tensor]]:
    return {i: dict(named_tensors(module.module_at(i))) for chunk in module.chunks.values() for i in chunk.indices}


def _move_values(
    module: "PipelineModule",
    before: dict[int, dict[str, Tensor]],
    after: dict[int, dict[str, Tensor]],
    facts: dict[int, tuple[int, dict[str, Any]]],
) -> None:
    """One layer at a time, in one order on all stages."""
    pipeline = module.mpu().pipeline
    for index, (source, layer) in sorted(facts.items()):
        target = module.stage_owner(index)
        specs = [
            Spec(getattr(torch, dtype.removeprefix("torch.")), shape, False) for shape, dtype, *_ in layer.values()
        ]
        if source == target or not packed_size(specs):
            continue
        if pipeline.rank == source:
            buffer = pack(list(before[index].values()), specs, pipeline.device)
            pipeline.send_and_receive([(buffer, target)], [], f"layer {index}").wait()
        elif pipeline.rank == target:
            buffer = torch.empty(packed_size(specs), dtype=torch.uint8, device=pipeline.device)
            pipeline.send_and_receive([], [(buffer, source)], f"layer {index}").wait()
            for name, values in zip(layer, unpack(buffer, specs), strict=True):
                after[index][name].data = values.clone()


def _agree(module: "PipelineModule", obstacle: str | None) -> None:
    if found := next(filter(None, module._world.share(obstacle, _LABEL)), None):
        raise ConfigError(f'The "interleaved" schedule must move layers between stages, but {found}. {_ADVICE}')
