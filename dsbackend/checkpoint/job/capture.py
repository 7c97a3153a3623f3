"""What one rank puts into a checkpoint: a description of its tensors, their values, and its records."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from dsbackend.checkpoint.format import dtypes, manifest, pickles, records, values
from dsbackend.checkpoint.format.contents import WEIGHT, Array, Checkpoint, SavedGroup, SavedTensor, some
from dsbackend.checkpoint.format.records import Packed
from dsbackend.checkpoint.format.tensors import as_numpy
from dsbackend.checkpoint.job.live import TensorState
from dsbackend.checkpoint.job.matching import BUILD_OPTIONS
from dsbackend.checkpoint.job.save_plan import Replicas
from dsbackend.checkpoint.job.state import TrainState
from dsbackend.errors import CheckpointError
from dsbackend.optim.nested import extra_state_dict, has_arrays
from dsbackend.optim.update import is_step

# A rank keeps its own buffers if their values differ from those of its pipeline stage's first rank.
_BUFFER_VALUES, _STAGE = "buffer values", "pipeline stage"
_CREDENTIAL = re.compile(r"api_?key|access_key|password|secret|(^|(auth|access|session|hf|hub)_)token$", re.IGNORECASE)


class Capture:
    """Making one needs no other rank, and reads nothing that is offloaded to disk."""

    def __init__(
        self,
        state: TrainState,
        accumulation: dict[str, Any] | None,
        exclude_frozen: bool,
        client_state: Mapping[str, Any] | None,
    ) -> None:
        """`accumulation` is the state of an unfinished gradient accumulation, whose gradients are then saved too."""
        if not isinstance(client_state, Mapping | None):
            raise CheckpointError(f"client_state must be a dict, but it is a {type(client_state).__name__}.")
        self._state = state
        self._rank = state.mesh.world.rank
        self._accumulation = accumulation
        self._tensors = state.sharded_state_dict()
        self._excluded = self._tensors.frozen_names() if exclude_frozen else set()
        self._objects: dict[str, dict[str, Any]] = {}  # The optimizer's state that is neither tensor nor number.

        metadata = self._tensors.metadata(gradients=bool(accumulation))
        self.metadata = [tensor for tensor in metadata if tensor.info.name not in self._excluded]
        implied = self._tensors.implied_by_masters()
        for tensor in (tensor for tensor in self.metadata if tensor.info.name in implied):
            del tensor.arrays[WEIGHT]
        self.description = self._describe()  # Its arrays have no pieces yet.
        self._shared_records = self._pack_shared_records(client_state or {})
        self._buffer_values = _fingerprint(self._tensors.buffers())

    def buckets(self) -> Iterator[list[TensorState]]:
        return self._tensors.to_save(gradients=bool(self._accumulation))

    def fingerprints(self, client_state_per_rank: bool) -> dict[str, bytes]:
        """Ranks with the same bytes under a key need only one copy of that record."""
        found = {kind: data + (pickled or b"") for kind, (data, pickled) in self._shared_records.items()}
        if not client_state_per_rank:
            found["client"] = repr(self._state.mesh.data.global_ranks[0]).encode()
        return found | {_BUFFER_VALUES: self._buffer_values, _STAGE: repr(self._state.mesh["pp"].rank).encode()}

    def records(self, replicas: dict[str, Replicas]) -> dict[str, Packed]:
        """Those that this rank writes, by name."""
        shared = self._shared_records
        written = {f"{kind}-{self._rank}": packed for kind, packed in shared.items() if not replicas[kind].position}
        own: dict[str, Any] = {kind: f"{kind}-{replicas[kind].first_rank}" for kind in shared}
        own["random"] = self._state.context.rng.state_dict(self._state.num_micro_batches)
        if replicas[_BUFFER_VALUES].first_rank != replicas[_STAGE].first_rank:
            own["buffers"] = self._tensors.buffers()  # Such as BatchNorm's statistics, which each rank keeps apart.
        written[f"rank-{self._rank}"] = records.pack(own, "this rank's state")
        if self._objects:
            written[f"state-{self._rank}"] = records.pack(self._objects, "the optimizer's state")
        for _, pickled in written.values():
            if pickled and (unknown := pickles.unknown_classes(io.BytesIO(pickled))):
                self._state.warn(f"This checkpoint holds pickled objects of {some(unknown)}. {pickles.HOW_TO_LOAD}")
        return written

    def _pack_shared_records(self, client_state: Mapping[str, Any]) -> dict[str, Packed]:
        scheduler = self._state.scheduler
        job = {
            "lr_scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
            "extra_state": self._tensors.extra_state,
        }
        if buffers := self._tensors.recorded_buffers():
            job["buffers"] = buffers
        packed = {
            "job": records.pack(job, "the scheduler's state and the modules' extra state"),
            "client": records.pack(dict(client_state), "client_state"),
        }
        if self._state.optimizer and (extra := extra_state_dict(self._state.user_optimizer, BUILD_OPTIONS)) is not None:
            # Arrays may run parallel to this rank's parameters, and then fit no other rank's.
            record = {"state_dict": extra, "shard": self._tensors.state_digest() if has_arrays(extra) else None}
            packed["optimizer"] = records.pack(record, "the optimizer's state_dict()")
        return packed

    def _describe(self) -> Checkpoint:
        description = Checkpoint(Path(), manifest.FORMAT, layout=self._state.layout, job=self._describe_job())
        tensors = {tensor.info.name: self._describe_tensor(tensor) for tensor in self.metadata}
        description.tensors = {info.name: tensors[info.name] for info in self._tensors.infos if info.name in tensors}
        for index, names in enumerate(self._tensors.group_members()):
            group = self._state.user_optimizer.param_groups[index]
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            description.groups.append(SavedGroup(index, values.plain(settings), names))
        return description

    def _describe_tensor(self, state: TensorState) -> SavedTensor:
        info = state.info
        tensor = SavedTensor(info.shape, dtypes.dtype_name(info.dtype, info.name), info.kind, list(info.aliases))
        if WEIGHT in state.arrays:
            tensor.arrays[WEIGHT] = Array(tensor.dtype, info.shape)
        for role, views in state.arrays.items():
            if views:
                tensor.arrays[role] = Array(dtypes.dtype_name(views[0].data.dtype, info.name), info.shape)
        for role, value in state.unsharded.items():
            tensor.arrays[role] = Array(dtypes.dtype_name(value.dtype, info.name), tuple(value.shape))
        tensor.unsharded = set(state.unsharded)
        for key, value in state.other.items():
            is_plain = type(value) in (bool, int, float, str, type(None))
            if is_plain or is_step(key):
                tensor.scalars |= values.plain({key: value})
            # A count is restored as torch's optimizers keep it, in fp32, unless the record has it.
            if not is_plain and not (is_step(key) and getattr(value, "dtype", None) == torch.float32):
                self._objects.setdefault(info.name, {})[key] = value
                tensor.record = f"state-{self._rank}"
        return tensor

    def _describe_job(self) -> dict[str, Any]:
        state = self._state
        job = state.counters | {
            "micro_steps": state.accumulation.micro_steps,
            "ranks": state.layout,
            "config": _without_credentials(state.config.raw),
            "window_position": state.accumulation.position if self._accumulation else 0,
        }
        if self._accumulation:
            job["accumulation"] = self._accumulation | {"batch_size": state.train_batch_size}
        if self._excluded:
            job["frozen_excluded"] = True
        if state.optimizer:
            job["optimizer"] = type(state.user_optimizer).__name__
        if state.optimizer and state.optimizer.loss_scaler.dynamic:
            fp16 = state.config.fp16
            job["loss_scaler"] = state.optimizer.loss_scaler.state_dict() | {
                "scale_window": fp16.loss_scale_window,
                "min_scale": fp16.min_loss_scale,
                "delayed_shift": fp16.hysteresis,
                "consecutive_hysteresis": fp16.consecutive_hysteresis,
            }
        # A transformers model's config fits the saved weights, unless PEFT has renamed them.
        model_config: Any = getattr(state.module, "config", None)
        if hasattr(model_config, "to_json_string") and not hasattr(state.module, "peft_config"):
            architectures = {"architectures": [type(state.module).__name__]}
            job["model_config"] = architectures | json.loads(model_config.to_json_string())
        if isinstance(adapters := getattr(state.module, "peft_config", None), dict):
            job["adapter_configs"] = {name: _adapter_config(config) for name, config in adapters.items()}
        if buffers := self._tensors.recorded_buffers():
            job["recorded_buffers"] = list(buffers)
        return values.plain(job)


def _without_credentials(config: Any) -> Any:
    """Checkpoints get published, and a config may hold the key of a monitor."""
    if not isinstance(config, Mapping):
        return config
    return {key: _without_credentials(value) for key, value in config.items() if not _CREDENTIAL.search(str(key))}


def _adapter_config(config: Any) -> dict[str, Any]:
    """A PEFT config as adapter_config.json has it."""
    text = json.dumps(config.to_dict(), default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return json.loads(text) | {"inference_mode": True}


def _fingerprint(buffers: dict[str, torch.Tensor]) -> bytes:
    digest = xxh3_128()
    for name, buffer in buffers.items():
        digest.update(f"{name}{buffer.shape}".encode())
        digest.update(dtypes.bytes_of(as_numpy(buffer.cpu())))
    return digest.digest()
