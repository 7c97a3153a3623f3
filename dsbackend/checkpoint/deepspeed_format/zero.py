"""The masters and optimizer state in DeepSpeed's ZeRO shards, stages 1 to 3."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import accumulate
from math import prod
from typing import Any

import torch

from dsbackend.checkpoint.deepspeed_format.archive import Archive, Run, Stored, array_of_runs
from dsbackend.checkpoint.deepspeed_format.model import Weights
from dsbackend.checkpoint.format import values
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    FROZEN,
    MASTER,
    TORCH_SCALARS,
    TRAINED,
    WEIGHT,
    Array,
    SavedGroup,
    SavedTensor,
)
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Shape

STATE = "optimizer_state_dict"
Shapes = dict[str, Shape]


class JoinedVector:
    """Each rank's slice of one flat vector, end to end."""

    def __init__(self, slices: list[Stored]) -> None:
        self._slices = slices
        self._starts = list(accumulate((part.tensor.numel() for part in slices), initial=0))
        self.numel = self._starts[-1]

    def array(self, start: int, shape: Shape) -> Array:
        return array_of_runs(shape, self._runs(start, start + prod(shape)), self._slices[0].dtype)

    def _runs(self, start: int, stop: int) -> Iterator[Run]:
        position = start
        while position < stop:
            rank = bisect_right(self._starts, position) - 1
            end = min(stop, self._starts[rank + 1])
            yield Run(position - start, end - start, self._slices[rank], position - self._starts[rank])
            position = end


def group_of(index: int, saved_group: dict[str, Any], names: list[str]) -> SavedGroup:
    settings = {key: value for key, value in saved_group.items() if key not in ("params", "param_names", "step")}
    return SavedGroup(index, values.plain(settings), names)


def arrays_of(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The state that is not scalar. For a 0-dimensional parameter only the names tell."""
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    shaped = {key: value for key, value in tensors.items() if value.dim()}
    return shaped or {key: value for key, value in tensors.items() if key not in TORCH_SCALARS}


def scalars_of(state: dict[str, Any]) -> dict[str, Any]:
    arrays = arrays_of(state)
    return values.plain({key: value for key, value in state.items() if key not in arrays})


def add_trained(tensor: SavedTensor, arrays: dict[str, Array], scalars: dict[str, Any]) -> None:
    tensor.kind, tensor.scalars = TRAINED, dict(scalars)
    if MASTER in arrays and arrays[MASTER].dtype == tensor.dtype:  # Then the two are the same numbers.
        arrays[WEIGHT] = arrays.pop(MASTER)
    tensor.arrays |= arrays


def read_flat_group(
    index: int, shapes: Shapes, shards: list[Archive], tensors: Mapping[str, SavedTensor]
) -> SavedGroup:
    """Stages 1 and 2: a group's parameters lie end to end in one vector, which is cut into a slice per rank."""
    first = shards[0][STATE]
    vectors = {MASTER: [shard.find(shard[STATE]["single_partition_of_fp32_groups"][index]) for shard in shards]}
    states = [_flat_group_state(shard[STATE], index) for shard in shards]
    vectors |= _state_vectors(shards, states)
    joined = {role: JoinedVector(slices) for role, slices in vectors.items()}

    gaps = first["param_alignment_paddings"][index] if first.get("param_alignment_paddings") else [0] * len(shapes)
    starts = list(accumulate((prod(s) + gap for s, gap in zip(shapes.values(), gaps, strict=True)), initial=0))
    for role, vector in joined.items():
        _check_length(shards, role, vector.numel, starts[-1] - (gaps[-1] if gaps else 0), slack=2 * len(shards) + 16)
    for (name, shape), start in zip(shapes.items(), starts, strict=False):
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{name!r} has the shape {list(tensors[name].shape)} among the weights in {shards[0].path.parent}, but "
                f"{list(shape)} among the masters. One of them is damaged or from another save."
            )
        arrays = {role: vector.array(start, shape) for role, vector in joined.items()}
        add_trained(tensors[name], arrays, scalars_of(states[0]))

    base = first["base_optimizer_state"]
    names = _in_optimizer_order(list(shapes), shards)
    return group_of(index, base["param_groups"][index] if isinstance(base, dict) else {}, names)


def _in_optimizer_order(names: list[str], shards: list[Archive]) -> list[str]:
    """Undo round_robin_gradients, which deals a group's parameters out to the ranks in turn."""
    config = shards[0].get("ds_config")
    section = config.get("zero_optimization") if isinstance(config, dict) else None
    is_dealt = isinstance(section, dict) and section.get("round_robin_gradients")
    if not is_dealt or "zero_stage" not in shards[0][STATE]:  # The bf16 optimizer ignores the setting.
        return names
    positions = sorted(range(len(names)), key=lambda position: position % len(shards))
    return [name for _, name in sorted(zip(positions, names, strict=True))]


def read_stage3(shapes: list[Shapes], shards: list[Archive], tensors: dict[str, SavedTensor]) -> list[SavedGroup]:
    """Stage 3: every parameter is cut into a slice per rank, and a rank's slices lie end to end in sub-groups."""
    saved_groups = shards[0][STATE][STATE]["param_groups"]
    owners = {number: index for index, group in enumerate(saved_groups) for number in group["params"]}
    groups = [group_of(index, group, []) for index, group in enumerate(saved_groups)]
    parameters = deque(item for group in shapes for item in group.items())

    for number in range(len(shards[0][STATE]["fp32_flat_groups"])):
        vectors = {MASTER: [shard.find(shard[STATE]["fp32_flat_groups"][number]) for shard in shards]}
        states = [shard[STATE][STATE]["state"].get(number, {}) for shard in shards]
        vectors |= _state_vectors(shards, states)
        held = []
        at = 0
        length = vectors[MASTER][0].tensor.numel()
        while parameters and (at < length or not prod(parameters[0][1])):
            name, shape = parameters.popleft()
            held.append((name, shape, at))
            at += -(-prod(shape) // len(shards))
        for role, slices in vectors.items():
            for shard, part in zip(shards, slices, strict=True):
                _check_length([shard], role, part.tensor.numel(), at, slack=0)
        for name, shape, start in held:
            arrays = {role: _join_slices(shape, slices, start) for role, slices in vectors.items()}
            add_trained(tensors[name], arrays, scalars_of(states[0]))
            groups[owners[number]].params.append(name)
    if parameters:
        raise CheckpointError(f"{shards[0].path} has no values for {parameters[0][0]!r}: it is from another save.")
    return groups


def parameter_shapes(model: Archive, weights: Weights) -> list[Shapes]:
    """Each group's parameters, or at stage 3 each sub-group's, under their keys in the state dict."""
    saved = model.get("param_shapes") or []
    groups = [saved] if isinstance(saved, dict) else saved
    keys = weights.keys_of(name for group in groups for name in group)
    return [{keys[name]: tuple(shape) for name, shape in group.items()} for group in groups]


def add_ties(model: Archive, weights: Weights) -> None:
    shared = model.get("shared_params") or {}
    keys = weights.keys_of([*shared, *shared.values()])
    weights.tie({keys[alias]: keys[name] for alias, name in shared.items()})


def add_unlisted(shapes: list[Shapes], weights: Weights) -> None:
    """Add the parameters that a model's own `state_dict` leaves out or renames. Only their masters are saved."""
    dtype = next((tensor.dtype for tensor in weights.tensors.values() if tensor.kind != BUFFER), "float32")
    for name, shape in (item for group in shapes for item in group.items()):
        weights.tensors.setdefault(name, SavedTensor(shape, dtype, FROZEN))


def stage3_tensors(models: list[Archive], weights: Weights) -> None:
    """At stage 3 the state dict's parameters are empty. Give them their shapes, ties and frozen values."""
    saved = models[0].get("frozen_param_shapes") or {}
    keys = weights.keys_of(saved)
    tensors = weights.tensors
    shapes = [*parameter_shapes(models[0], weights), {keys[name]: tuple(shape) for name, shape in saved.items()}]
    add_unlisted(shapes, weights)
    add_ties(models[0], weights)
    known = {name: shape for group in shapes for name, shape in group.items()}
    for name, tensor in list(tensors.items()):
        if name in known:
            tensor.shape, tensor.arrays = known[name], {}
        elif tensor.kind != BUFFER and not prod(tensor.shape):
            del tensors[name]  # A placeholder whose values were not saved, such as an alias of an excluded weight.
    for name, key in keys.items():
        if key in tensors:
            tensor = tensors[key]
            fragments = [model.find(model["frozen_param_fragments"][name]) for model in models]
            for model, fragment in zip(models, fragments, strict=True):
                _check_length([model], name, fragment.tensor.numel(), -(-prod(tensor.shape) // len(models)), slack=0)
            tensor.kind, tensor.arrays = FROZEN, {WEIGHT: _join_slices(tensor.shape, fragments, 0)}


def _join_slices(shape: Shape, slices: list[Stored], at: int) -> Array:
    numel = prod(shape)
    size = -(-numel // len(slices))
    runs = (Run(rank * size, min((rank + 1) * size, numel), part, at) for rank, part in enumerate(slices))
    return array_of_runs(shape, runs, slices[0].dtype)


def _flat_group_state(saved: dict[str, Any], index: int) -> dict[str, Any]:
    base = saved["base_optimizer_state"]
    if isinstance(base, dict):
        return base["state"].get(base["param_groups"][index]["params"][0], {})
    step = saved.get("base_optimizer_state_step")  # An elastic checkpoint.
    return {"step": step, **base[index]} if step is not None else base[index]


def _state_vectors(shards: list[Archive], states: list[dict[str, Any]]) -> dict[str, list[Stored]]:
    for shard, state in zip(shards, states, strict=True):
        if state.keys() != states[0].keys() or scalars_of(state).get("step") != scalars_of(states[0]).get("step"):
            raise CheckpointError(
                f"{shard.path} and {shards[0].path} are at different steps, so one of them belongs to another save."
            )
    roles = list(arrays_of(states[0]))
    return {role: [shard.find(state[role]) for shard, state in zip(shards, states, strict=True)] for role in roles}


def _check_length(shards: list[Archive], what: str, found: int, needed: int, slack: int) -> None:
    if not needed <= found <= needed + slack:
        where = shards[0].path if len(shards) == 1 else f"{shards[0].path} and the shards beside it"
        raise CheckpointError(
            f"Found {found:,} elements of {what} in {where}, but the model file describes {needed:,}. The files come "
            "from different saves, or the state is not elementwise."
        )
