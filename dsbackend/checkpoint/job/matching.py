"""Matching a checkpoint to a running job: which saved array fills which live one, and what does not fit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import (
    FROZEN,
    GRADIENT,
    MASTER,
    OWN_ROLES,
    WEIGHT,
    Array,
    Checkpoint,
    SavedTensor,
    label,
    original_name,
    some,
)
from dsbackend.checkpoint.job.live import TensorInfo, TensorState, View
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

_NOT_STRICT = "If that is intended, pass load_module_strict=False."
_WITHOUT_OPTIMIZER = "Use the same optimizer, or pass load_optimizer_states=False."
# torch's Adagrad and DeepSpeed's name their one array differently, and offloading swaps the two classes.
_ADAGRAD_NAMES = {"sum": "exp_avg_sq", "exp_avg_sq": "sum"}
# These say how this job's optimizer is built, not what the saved one had learned.
BUILD_OPTIONS = {"fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay", "name", "moe"}


class Match:
    def __init__(self, checkpoint: Checkpoint, infos: list[TensorInfo], checks_shapes: bool = True) -> None:
        """Without `checks_shapes`, a tensor of another shape counts as absent."""
        self._checkpoint = checkpoint
        self._infos = infos
        self._names = checkpoint.names()
        self.saved: dict[str, SavedTensor] = {}  # By the job's name.
        self.stored_as: dict[str, str] = {}
        self.resized: dict[
            str, SavedTensor
        ] = {}  # Buffers that cannot be filled in place, as their shape or layout differs.
        for info in infos:
            # A stage whose copy of a tied layer was not saved starts from the first stage's.
            known = (info.name, *info.aliases, original_name(info.name))
            stored = next((self._names[name] for name in known if name in self._names), None)
            if stored is None:
                continue
            tensor = checkpoint.tensors[stored]
            if tensor.shape == info.shape:
                self.saved[info.name], self.stored_as[info.name] = tensor, stored
            elif info.is_resizable or stored in checkpoint.job.get("uneven_buffers", ()):
                self.resized[info.name] = tensor
            elif checks_shapes:
                raise CheckpointError(
                    f"{info.name!r} has the shape {list(tensor.shape)} in {checkpoint.path}, but {list(info.shape)} in "
                    "this model. Build the model as it was when it was saved."
                )

    def check_complete(self) -> None:
        for info in self._infos:
            stored = {self._names[name] for name in (info.name, *info.aliases) if name in self._names}
            trained = sorted(repr(name) for name in stored if self._checkpoint.tensors[name].state_roles)
            if len(trained) > 1:
                raise CheckpointError(
                    f"{some(trained)} were trained apart in {self._checkpoint.path}, but this model ties them, so only "
                    f"{self.stored_as[info.name]!r} would be loaded. {_NOT_STRICT}"
                )
        if missing := [info for info in self._infos if info.name not in self.saved and info.name not in self.resized]:
            is_excluded = self._checkpoint.job.get("frozen_excluded") and all(info.kind == FROZEN for info in missing)
            cause = "It was saved with exclude_frozen_parameters" if is_excluded else "It is from another model"
            names = some([repr(info.name) for info in missing])
            raise CheckpointError(f"{self._checkpoint.path} has no {names}. {cause}. {_NOT_STRICT}")

    def match_recorded(self, names: Iterable[str]) -> None:
        """Buffers that a save keeps in a record are ordinary tensors in merged weights and in DeepSpeed's files."""
        self.resized |= {name: self._checkpoint.tensors[self._names[name]] for name in names if name in self._names}

    def used(self) -> str:
        """One bit for each of the checkpoint's tensors, in hexadecimal."""
        used = {self._names.get(name) for info in self._infos for name in (info.name, *info.aliases)}
        used |= {self._names.get(name) for name in self.resized}
        return f"{sum(1 << bit for bit, name in enumerate(sorted(self._checkpoint.tensors)) if name in used):x}"

    def check_all_used(self, used_by_ranks: list[str], is_strict: bool) -> list[None]:
        """It decides a step of a `CollectiveCall`, and has nothing to reply."""
        bits = 0
        for used in used_by_ranks:
            bits |= int(used, 16)
        names = sorted(self._checkpoint.tensors)
        unused = [repr(name) for bit, name in enumerate(names) if not bits >> bit & 1]
        if unused and is_strict:
            raise CheckpointError(f"{self._checkpoint.path} has {some(unused)}, but this model does not. {_NOT_STRICT}")
        if unused and not bits:
            raise CheckpointError(f"This model has none of the tensors in {self._checkpoint.path}: {some(unused)}.")
        return [None] * len(used_by_ranks)

    def check_optimizer(self, name: str, metadata: list[TensorState]) -> None:
        self._checkpoint.require_optimizer()
        saved_name = self._checkpoint.job.get("optimizer")
        ours, theirs = _family(name), _family(saved_name or name)
        if ours not in theirs and theirs not in ours:
            raise CheckpointError(
                f"{self._checkpoint.path} has the state of {saved_name}, but this job uses {name}. {_WITHOUT_OPTIMIZER}"
            )
        for state in metadata:
            live = _state_roles(state)
            saved = set(self.state_arrays(state.info.name, live)) if state.info.name in self.saved else set()
            if live and saved and live != saved:
                raise CheckpointError(
                    f"{self._checkpoint.path} has {', '.join(sorted(saved))} for {state.info.name!r}, but {name} keeps "
                    f"{', '.join(sorted(live))}. {_WITHOUT_OPTIMIZER}"
                )

    def state_arrays(self, name: str, live_roles: set[str]) -> dict[str, Array]:
        """The saved elementwise state of one tensor, under the names that this job's optimizer uses."""
        tensor = self.saved[name]
        arrays = {role: tensor.arrays[role] for role in tensor.state_roles if role not in tensor.unsharded}
        if len(arrays) == 1 and {_ADAGRAD_NAMES.get(role) for role in arrays} == live_roles:
            return {_ADAGRAD_NAMES[role]: array for role, array in arrays.items()}
        return arrays

    def sources(
        self, state: TensorState, weights: bool, masters: bool, optimizer: bool
    ) -> Iterator[tuple[Array, View, str]]:
        """The saved array for each of a tensor's views. Without `masters`, a master is filled from the weights."""
        name = state.info.name
        if name not in self.saved:
            return
        tensor = self.saved[name]
        arrays = self.state_arrays(name, _state_roles(state)) if optimizer else {}
        weight = tensor.weights_for(dtypes.name_of(state.info.dtype))
        if GRADIENT in tensor.arrays:
            arrays[GRADIENT] = tensor.arrays[GRADIENT]
        arrays[MASTER] = tensor.best if masters else weight
        if weights:
            arrays[WEIGHT] = weight
        for role, views in state.arrays.items():
            yield from ((arrays[role], view, label(name, role)) for view in views if role in arrays)

    def group_settings(self, num_groups: int) -> list[dict[str, Any]]:
        """For each of this job's groups, the settings of the saved groups that hold its tensors."""
        groups = self._checkpoint.groups
        holders_of = defaultdict(set)
        by_index = defaultdict(list)
        members = defaultdict(list)
        for number, group in enumerate(groups):
            by_index[group.index].append(group)
            for name in group.params:
                holders_of[name].add(number)
        for info in self._infos:
            members[info.group].append(self.stored_as.get(info.name, ""))

        settings = []
        for index in range(num_groups):
            saved = [groups[number] for number in set().union(*(holders_of[name] for name in members[index]))]
            # Where either side has no names to go by, the index decides.
            saved = saved or [group for group in by_index[index] if not (members[index] and group.params)][:1]
            options = [{k: v for k, v in group.settings.items() if k not in BUILD_OPTIONS} for group in saved]
            if any(other != options[0] for other in options):
                logger.warning(f"Parameter group {index} was several groups when saved, so it keeps its own settings.")
                options = []
            settings.append(options[0] if options else {})
        return settings


def _state_roles(state: TensorState) -> set[str]:
    return state.arrays.keys() - OWN_ROLES


def _family(optimizer_name: str) -> str:
    """FusedAdam, DeepSpeedCPUAdam and AdamW all give "adam": they keep the same state."""
    return re.sub(r"^(fused|deepspeedcpu)|(?<=adam)w", "", optimizer_name.lower())
