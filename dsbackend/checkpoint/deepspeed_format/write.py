"""The files of a data-parallel DeepSpeed checkpoint, laid out with placeholders where the tensors will go."""

from collections import OrderedDict, defaultdict
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dsbackend.checkpoint.deepspeed_format import schedulers
from dsbackend.checkpoint.deepspeed_format.archive import ArchiveWriter
from dsbackend.checkpoint.deepspeed_format.hints import ParameterGroups
from dsbackend.checkpoint.deepspeed_format.tag_folder import model_name, shard_name
from dsbackend.checkpoint.format import pickles, records
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    COUNTERS,
    FROZEN,
    LOSS_SCALER_DEFAULTS,
    MASTER,
    TRAINED,
    Array,
    Checkpoint,
    SavedGroup,
)
from dsbackend.errors import CheckpointError
from dsbackend.version import DEEPSPEED_VERSION

_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
_SCALER_DEFAULTS = LOSS_SCALER_DEFAULTS | {"scale_factor": 2.0}


class Target(NamedTuple):
    """Elements `start` to `stop` of a flattened array go into `placeholder`, from element `at` on."""

    start: int
    stop: int
    file: ArchiveWriter
    placeholder: torch.Tensor
    at: int


class Part(NamedTuple):
    name: str
    start: int
    stop: int
    at: int


class DeepSpeedFiles:
    def __init__(
        self,
        checkpoint: Checkpoint,
        names: ParameterGroups,
        path: Path,
        world_size: int,
        stage: int,
        sub_group_size: int | None,
        trust: bool,
    ) -> None:
        """`names` are the job's groups if the checkpoint has none."""
        self.targets: dict[int, list[Target]] = defaultdict(list)  # By the id of the array.
        self._checkpoint = checkpoint
        self._tensors = checkpoint.tensors
        self._trust = trust
        self._world_size = world_size
        self._stage = stage
        self._config = checkpoint.job.get("config") or {}
        if isinstance(section := self._config.get("zero_optimization"), dict) and section.get("round_robin_gradients"):
            # A reader goes by this setting, and these files are in the optimizer's order.
            self._config = self._config | {"zero_optimization": section | {"round_robin_gradients": False}}
        self._files: list[ArchiveWriter] = []
        all_trained = [name for name, tensor in self._tensors.items() if tensor.kind == TRAINED]
        groups = checkpoint.groups or [SavedGroup(index, {}, list(group)) for index, group in enumerate(names)]
        self._groups = [group for group in groups if self._trained(group)]
        dtypes = {self._tensors[name].dtype for name in all_trained}
        self._precision = next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), "float32")
        self._flats = (
            self._sub_groups(sub_group_size) if stage == 3 else list(enumerate(map(self._trained, self._groups)))
        )

        for rank in range(world_size if stage == 3 else 1):
            file = self._new_file(path / model_name(0, rank if stage == 3 else None))
            file.save(self._model(file, rank))
        for rank in range(world_size if stage else 0):
            file = self._new_file(path / shard_name(0, rank, self._precision == "bfloat16"))
            state = self._stage3_shard(file, rank) if stage == 3 else self._flat_shard(file, rank)
            common = {"zero_stage": stage, "overflow": False, "ds_version": DEEPSPEED_VERSION, **self._scaler()}
            file.save(
                {"optimizer_state_dict": state | common, "ds_config": self._config, "ds_version": DEEPSPEED_VERSION}
            )

    def finish(self) -> None:
        for file in self._files:
            file.finish()

    def _new_file(self, path: Path) -> ArchiveWriter:
        self._files.append(ArchiveWriter(path))
        return self._files[-1]

    def _trained(self, group: SavedGroup) -> list[str]:
        return [name for name in group.params if name in self._tensors and self._tensors[name].kind == TRAINED]

    def _numel(self, name: str) -> int:
        return prod(self._tensors[name].shape)

    def _slice_size(self, name: str) -> int:
        return -(-self._numel(name) // self._world_size)

    def _sub_groups(self, size: int | None) -> list[tuple[int, list[str]]]:
        """Stage 3 closes a sub-group once a rank's part of it has `sub_group_size` elements."""
        if size is None:
            section = self._config.get("zero_optimization")
            saved = section.get("sub_group_size", "auto") if isinstance(section, dict) else "auto"
            size = 10**9 if saved in ("auto", None) else int(float(saved))
        if size < 1:
            raise CheckpointError(f"sub_group_size is {size}, but it must be positive.")
        sub_groups: list[tuple[int, list[str]]] = []
        for index, group in enumerate(self._groups):
            by_dtype = defaultdict(list)
            for name in self._trained(group):
                # The dtypes of plain weights say nothing about the job's.
                by_dtype[self._tensors[name].dtype if self._checkpoint.groups else None].append(name)
            for names in by_dtype.values():
                used = size
                for name in names:
                    if used >= size:
                        sub_groups.append((index, []))
                        used = 0
                    sub_groups[-1][1].append(name)
                    used += self._slice_size(name)
        return sub_groups

    def _unsharded(self, file: ArchiveWriter, array: Array, dtype: str) -> torch.Tensor:
        placeholder = file.tensor(array.shape, dtype)
        self.targets[id(array)].append(Target(0, placeholder.numel(), file, placeholder, 0))
        return placeholder

    def _vector(self, file: ArchiveWriter, role: str, parts: list[Part], length: int) -> torch.Tensor:
        placeholder = file.tensor((length,), "float32")
        for name, start, stop, at in parts:
            tensor = self._tensors[name]
            if array := tensor.best if role == MASTER else tensor.arrays.get(role):
                self.targets[id(array)].append(Target(start, stop, file, placeholder, at))
        return placeholder

    def _flat_state(self, file: ArchiveWriter, names: list[str], parts: list[Part], length: int) -> dict[str, Any]:
        roles = dict.fromkeys(role for name in names for role in self._tensors[name].state_roles)
        scalars = max((self._tensors[name].scalars for name in names), key=lambda state: state.get("step", -1))
        state = _scalars(scalars)
        for role in roles:
            holder = next(self._tensors[name] for name in names if role in self._tensors[name].arrays)
            if role in holder.unsharded:  # It has no dimensions, like NAdam's mu_product.
                state[role] = self._unsharded(file, holder.arrays[role], holder.arrays[role].dtype)
            else:
                state[role] = self._vector(file, role, parts, length)
        return state

    def _parts_of_range(self, names: list[str], start: int, stop: int) -> list[Part]:
        """What a range of the group's flat vector holds."""
        parts, offset = [], 0
        for name in names:
            low, high = max(start, offset), min(stop, offset + self._numel(name))
            if low < high:
                parts.append(Part(name, low - offset, high - offset, low - start))
            offset += self._numel(name)
        return parts

    def _optimizer(self, states: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
        """A torch optimizer's state dict, from each of its parameters' group and state."""
        groups = []
        members = defaultdict(list)
        for number, (index, _) in enumerate(states):
            members[index].append(number)
        for index, group in enumerate(self._groups):
            # DeepSpeed's Adam needs this key, and torch's ignores it.
            settings = {"bias_correction": True, **group.settings} if "betas" in group.settings else group.settings
            groups.append(settings | {"params": members[index]})
        return {"state": {number: state for number, (_, state) in enumerate(states) if state}, "param_groups": groups}

    def _flat_shard(self, file: ArchiveWriter, rank: int) -> dict[str, Any]:
        masters, states, paddings, mappings = [], [], [], []
        for index, names in self._flats:
            total = sum(map(self._numel, names))
            length = 2 * -(-total // (2 * self._world_size))  # DeepSpeed pads each rank's slice to an even length.
            parts = self._parts_of_range(names, rank * length, (rank + 1) * length)
            used = sum(part.stop - part.start for part in parts)
            masters.append(self._vector(file, MASTER, parts, used))
            states.append((index, self._flat_state(file, names, parts, length)))
            paddings.append(length - used)
            mappings.append(OrderedDict((part.name, _fragment(part)) for part in parts))
        return {
            "single_partition_of_fp32_groups": masters,
            "base_optimizer_state": self._optimizer(states),
            "group_paddings": paddings,
            "param_slice_mappings": mappings,
            "partition_count": [self._world_size] * len(masters),
        }

    def _stage3_shard(self, file: ArchiveWriter, rank: int) -> dict[str, Any]:
        masters, states = [], []
        for index, names in self._flats:
            parts, length = [], 0
            for name in names:
                size = self._slice_size(name)
                parts.append(Part(name, rank * size, (rank + 1) * size, length))
                length += size
            masters.append(self._vector(file, MASTER, parts, length))
            states.append((index, self._flat_state(file, names, parts, length)))
        optimizer = self._optimizer(states)
        return {"fp32_flat_groups": masters, "optimizer_state_dict": optimizer, "partition_count": self._world_size}

    def _unsharded_optimizer(self, file: ArchiveWriter) -> dict[str, Any] | None:
        if not self._checkpoint.groups:
            return None
        if self._precision == "float32":
            # Frozen parameters that the job passes to its optimizer take a position too.
            return self._optimizer([(i, self._state(file, n)) for i, g in enumerate(self._groups) for n in g.params])
        scaler = _SCALER_DEFAULTS | self._checkpoint.job.get("loss_scaler", {"cur_scale": self._static_scale()})
        saved = scaler | {"dynamic_loss_scale": "loss_scaler" in self._checkpoint.job}
        saved["clip_grad"] = self._config.get("gradient_clipping", 1.0)
        states, masters = [], []
        if self._is_fused_adam():
            for index, names in self._flats:
                total = sum(map(self._numel, names))
                parts = self._parts_of_range(names, 0, total)
                masters.append(self._vector(file, MASTER, parts, total))
                states.append((index, self._flat_state(file, names, parts, total)))
            return saved | {"fp32_groups_flat": masters, "optimizer_state_dict": self._optimizer(states)}
        states = [(index, self._state(file, name)) for index, names in self._flats for name in names]
        groups = [
            [self._unsharded(file, self._tensors[name].best, "float32") for name in names] for _, names in self._flats
        ]
        return saved | {"fp32_groups": groups, "optimizer_state_dict": self._optimizer(states)}

    def _is_fused_adam(self) -> bool:
        settings = self._groups[0].settings
        looks_like_it = "bias_correction" in settings and "max_coeff" not in settings and "foreach" not in settings
        return self._checkpoint.job.get("optimizer", "FusedAdam" if looks_like_it else "") == "FusedAdam"

    def _state(self, file: ArchiveWriter, name: str) -> dict[str, Any]:
        if (tensor := self._tensors.get(name)) is None:
            return {}
        arrays = {role: tensor.arrays[role] for role in tensor.state_roles}
        return _scalars(tensor.scalars) | {
            role: self._unsharded(file, array, array.dtype) for role, array in arrays.items()
        }

    def _static_scale(self) -> float:
        return float(self._config.get("fp16", {}).get("loss_scale") or 1) if self._precision == "float16" else 1.0

    def _scaler(self) -> dict[str, Any]:
        if saved := self._checkpoint.job.get("loss_scaler"):
            fixed = {"dynamic": True, "dtype": torch.float16, "raise_error_at_min_scale": True}
            scaler = pickles.make(f"{_SCALERS}.DynamicLossScaler", **_SCALER_DEFAULTS | saved | fixed)
        else:
            scaler = pickles.make(f"{_SCALERS}.LossScaler", cur_scale=self._static_scale(), dynamic=False)
        return {"loss_scaler": scaler, "dynamic_loss_scale": bool(saved)}

    def _model(self, file: ArchiveWriter, rank: int) -> dict[str, Any]:
        checkpoint = self._checkpoint
        tensors = self._tensors
        module, fragments = OrderedDict(), OrderedDict()
        for name, tensor in tensors.items():
            array = tensor.weights_for(tensor.dtype)
            if self._stage < 3 or tensor.kind == BUFFER:
                module[name] = fragments[name] = self._unsharded(file, array, tensor.dtype)
            else:
                module[name] = torch.empty(0, dtype=getattr(torch, tensor.dtype))
                if tensor.kind == FROZEN:
                    size = self._slice_size(name)
                    fragments[name] = file.tensor((size,), tensor.dtype)
                    self.targets[id(array)].append(Target(rank * size, (rank + 1) * size, file, fragments[name], 0))
            module.update(dict.fromkeys(tensor.aliases, module[name]))
        frozen = [name for name, tensor in tensors.items() if tensor.kind == FROZEN]
        # If the entries are there, DeepSpeed looks each of the job's frozen parameters up in them.
        has_frozen = self._stage > 1 and not checkpoint.job.get("frozen_excluded") and (frozen or self._stage == 3)

        def shapes(names: list[str]) -> OrderedDict[str, torch.Size]:
            return OrderedDict((name, torch.Size(tensors[name].shape)) for name in names)

        is_same_job = checkpoint.job.get("ranks", {}).get("world_size") == self._world_size
        client = f"client-{rank}" if is_same_job and f"client-{rank}" in checkpoint.records else "client-0"
        job = records.unpack(checkpoint, "job-0", trust=self._trust, inert=True)
        recorded_buffers = job.get("buffers", {})
        module.update((job.get("extra_state") or {}) | recorded_buffers)
        return {
            "module": module,
            "buffer_names": [alias for alias, name in checkpoint.names().items() if tensors[name].kind == BUFFER]
            + list(recorded_buffers),
            "optimizer": None if self._stage else self._unsharded_optimizer(file),
            "param_shapes": [shapes(names) for _, names in self._flats] if self._stage else None,
            "frozen_param_shapes": shapes(frozen) if has_frozen else None,
            "frozen_param_fragments": OrderedDict((name, fragments[name]) for name in frozen) if has_frozen else None,
            "shared_params": {alias: name for name, tensor in tensors.items() for alias in tensor.aliases},
            "lr_scheduler": schedulers.for_deepspeed(job.get("lr_scheduler"), checkpoint),
            **{key: checkpoint.job.get(key) or 0 for key in COUNTERS},
            "dp_world_size": self._world_size,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
            "universal_checkpoint_info": {"universal_checkpoint_version": 0.4},
            "ds_config": self._config,
            "ds_version": DEEPSPEED_VERSION,
        } | records.unpack(checkpoint, client, trust=self._trust, inert=True)


def _scalars(scalars: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's optimizers need an integer step, and torch's turn one into a tensor."""
    return {key: int(value) if key == "step" else value for key, value in scalars.items()}


def _fragment(part: Part) -> pickles.Stub:
    return pickles.make("deepspeed.utils.tensor_fragment.fragment_address", numel=part.stop - part.start, start=part.at)
