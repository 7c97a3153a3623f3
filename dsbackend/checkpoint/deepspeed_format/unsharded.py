"""The optimizer's state at DeepSpeed's stage 0, which is stored by position and without names.

In mixed precision the masters' values tell. In fp32 there are only the shapes to go by; where they leave a doubt, the
caller has to name the parameters.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from dsbackend.checkpoint.deepspeed_format import zero
from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.masters import Master, Matcher, UnnamedStateError
from dsbackend.checkpoint.deepspeed_format.model import Weights
from dsbackend.checkpoint.format.contents import MASTER, TIED, SavedGroup

Names = Sequence[Sequence[str]]


class _Entry(NamedTuple):
    archive: Archive
    state: dict[str, Any]
    master: torch.Tensor | None

    @property
    def vectors(self) -> dict[str, torch.Tensor]:
        assert self.master is not None
        return {MASTER: self.master} | zero.arrays_of(self.state)

    @property
    def shape(self) -> torch.Size | None:
        return next((value.shape for value in zero.arrays_of(self.state).values()), None)

    @property
    def sample(self) -> tuple[float, ...]:
        """Up to 256 values from all over each array, by which to know equal state without comparing all of it."""
        flats = (array.reshape(-1) for array in zero.arrays_of(self.state).values())
        return tuple(value for flat in flats for value in flat[:: len(flat) // 256 + 1].tolist())


def read_optimizer(archives: list[Archive], weights: Weights, known: Names | None) -> list[SavedGroup]:
    """Add the state in `archives`, one per pipeline stage, to the weights."""
    entries: dict[int, list[_Entry]] = defaultdict(list)
    settings: dict[int, dict[str, Any]] = {}
    for archive in archives:
        saved = archive["optimizer"]
        inner = saved.get(zero.STATE, saved)
        for index, group in enumerate(inner["param_groups"]):
            settings.setdefault(index, group)
            masters = [None] * len(group["params"])
            if "fp32_groups" in saved or "fp32_groups_flat" in saved:
                masters = saved["fp32_groups"][index] if "fp32_groups" in saved else [saved["fp32_groups_flat"][index]]
            states = [inner["state"].get(number, {}) for number in group["params"]]
            # FusedAdam counts steps only on the last parameter of a group.
            if "bias_correction" in group and (steps := [int(state["step"]) for state in states if "step" in state]):
                states = [state | {"step": max(steps)} if state else state for state in states]
            entries[index] += [_Entry(archive, *pair) for pair in zip(states, masters, strict=True)]

    if known is not None and len(known) != len(entries):
        raise UnnamedStateError(f"it has {len(entries)} parameter groups, but {len(known)} were named")
    first = archives[0]["optimizer"]
    if "fp32_groups_flat" in first or "fp32_groups" in first:
        names = _add_masters(list(entries.values()), weights, "fp32_groups_flat" in first, known)
    else:
        parameters = weights.parameters()
        num_tied = sum(name.startswith(TIED) for name in parameters)
        if num_tied and len(archives) > 1:
            _merge_tied_entries(entries, num_tied)
        holds_experts = [bool(group.get("moe")) for group in settings.values()]
        names = _name_by_shape(list(entries.values()), holds_experts, parameters, known)
        has_state = any(entry.state for group in entries.values() for entry in group)
        for group, group_names in zip(entries.values(), names, strict=True):
            for entry, name in zip(group, group_names, strict=True):
                if name and (entry.state or not has_state):
                    _add_state(entry, name, weights)
    return [zero.group_of(index, settings[index], [name for name in names[index] if name]) for index in entries]


def _merge_tied_entries(entries: dict[int, list[_Entry]], num_tied: int) -> None:
    """The stages of a tied weight have equal state for it. Keep one entry for each, and put those first."""
    for index, group in entries.items():
        copies: dict[Hashable, list[_Entry]] = defaultdict(list)
        # Within a stage equal state is no tie: two biases that are added together have it too.
        seen_in_stage: Counter[Hashable] = Counter()
        for position, entry in enumerate(group):
            fingerprint = (entry.shape, entry.sample) if any(entry.sample) else position
            seen_in_stage[entry.archive, fingerprint] += 1
            copies[fingerprint, seen_in_stage[entry.archive, fingerprint]].append(entry)
        entries[index] = [same[0] for same in sorted(copies.values(), key=lambda same: len(same) == 1)]
        num_tied -= sum(len(same) > 1 for same in copies.values())
    if num_tied:
        raise UnnamedStateError("a tied layer has parameters that no two stages share")


def _add_state(entry: _Entry, name: str, weights: Weights) -> None:
    tensor = weights.tensors[name]
    arrays = {role: entry.archive.find(value).array() for role, value in zero.arrays_of(entry.state).items()}
    tensor.unsharded = {role for role, array in arrays.items() if array.shape != tensor.shape}
    zero.add_trained(tensor, arrays, zero.scalars_of(entry.state))


def _add_masters(groups: list[list[_Entry]], weights: Weights, is_flat: bool, known: Names | None) -> list[list[str]]:
    matcher = Matcher(weights.parameters())
    masters = [_masters_of(group, matcher, is_flat) for group in groups]
    matcher.name(masters, known)
    for group, group_masters in zip(groups, masters, strict=True):
        for master in group_masters:
            entry = group[master.vector]
            tensor = weights.tensors[master.name]
            arrays = {
                role: zero.JoinedVector([entry.archive.find(vector)]).array(master.start, tensor.shape)
                for role, vector in entry.vectors.items()
            }
            zero.add_trained(tensor, arrays, zero.scalars_of(entry.state))
    return [[master.name for master in group] for group in masters]


def _masters_of(group: list[_Entry], matcher: Matcher, is_flat: bool) -> list[Master]:
    """With one of the copies that the stages of a pipeline have of a tied weight."""
    masters: list[Master] = []
    first_stages: dict[bytes, Archive] = {}
    for number, entry in enumerate(group):
        if len({vector.numel() for vector in entry.vectors.values()}) > 1:
            raise UnnamedStateError("its state in mixed precision is not elementwise")
        for master in matcher.cut(number, entry.vectors[MASTER], is_flat):
            is_tied = master.candidates[0].startswith(TIED)
            if not is_tied or first_stages.setdefault(master.values, entry.archive) is entry.archive:
                masters.append(master)
    return masters


def _name_by_shape(
    groups: list[list[_Entry]], holds_experts: list[bool], parameters: dict[str, torch.Tensor], known: Names | None
) -> list[list[str]]:
    """A name for each entry, or "" for one that has no state and cannot be told."""
    if known is None and len(groups) == 1 and len(groups[0]) == len(parameters):
        known = [list(parameters)]
    if known is not None:
        return [_check_names(group, list(names), parameters) for group, names in zip(groups, known, strict=True)]

    if any(entry.state and entry.shape is None for group in groups for entry in group):
        raise UnnamedStateError("some of its state has no shape to go by")
    candidates = defaultdict(list)
    for name, parameter in parameters.items():
        candidates[any(holds_experts) and ".deepspeed_experts." in name, parameter.shape].append(name)
    names = []
    for group, is_expert in zip(groups, holds_experts, strict=True):
        for shape, count in Counter(entry.shape for entry in group if entry.shape is not None).items():
            if count != len(candidates[is_expert, shape]):
                raise UnnamedStateError(f"several parameters have the shape {list(shape)}, not all in one group")
        names.append([candidates[is_expert, e.shape].pop(0) if e.shape is not None else "" for e in group])
    return names


def _check_names(group: list[_Entry], names: list[str], parameters: dict[str, torch.Tensor]) -> list[str]:
    if len(names) != len(group):
        # Frozen parameters take a position if they were passed to the optimizer, and they have no state.
        if len(names) != sum(bool(entry.state) for entry in group):
            raise UnnamedStateError(f"a group has {len(group)} parameters, but {len(names)} were named")
        remaining = iter(names)
        names = [next(remaining) if entry.state else "" for entry in group]
    for entry, name in zip(group, names, strict=True):
        moment = next((entry.state[key] for key in ("exp_avg", "momentum_buffer", "sum") if key in entry.state), None)
        if entry.state and name not in parameters:
            raise UnnamedStateError(f"the model has no parameter {name!r}")
        if moment is not None and moment.shape != parameters[name].shape:
            raise UnnamedStateError(f"the state at the position of {name!r} has the shape {list(moment.shape)}")
    return [name if name in parameters else "" for name in names]
