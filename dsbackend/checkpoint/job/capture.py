"""What one rank's engine puts into a checkpoint."""

import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from dsbackend.checkpoint.format import dtypes, manifest, pickles, records, values
from dsbackend.checkpoint.format.contents import BUFFER, COUNTERS, WEIGHT, Array, Checkpoint, Group, Tensor, some
from dsbackend.checkpoint.format.records import Packed
from dsbackend.checkpoint.format.tensors import as_numpy
from dsbackend.checkpoint.job.live import TensorState
from dsbackend.checkpoint.job.matching import BUILD_OPTIONS
from dsbackend.checkpoint.job.saving import Share
from dsbackend.checkpoint.job.sharded_state import EngineState, reduce_gradients
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.optim.nested import extra_state_dict, has_arrays
from dsbackend.optim.update import is_step


def layout_of(engine: Any) -> dict[str, int]:
    mesh = engine.mesh
    return {
        "world_size": mesh.world.size,
        "zero_stage": engine.zero_optimization_stage(),
        "tensor": mesh["tp"].size,
        "pipeline": mesh["pp"].size,
    }


class Capture:
    """`describe` sets the attributes."""

    state: EngineState
    outline: list[TensorState]
    part: Checkpoint
    shareable: dict[str, bytes]  # Ranks with the same bytes under a key need only one copy of that record.

    def __init__(self, engine: Any, exclude_frozen: bool) -> None:
        self._engine, self._exclude_frozen = engine, exclude_frozen
        self._rank = engine.mesh.world.rank
        self._accumulation = engine._accumulation.state_dict() if engine.sharded_optimizer else None
        self._packed: dict[str, Packed] = {}
        self._objects: dict[str, dict[str, Any]] = {}  # The optimizer's state that is neither tensor nor number.

    def reduce_gradients(self) -> None:
        """All ranks call it together, before `describe`."""
        if self._accumulation:
            reduce_gradients(self._engine.runtime)

    def buckets(self) -> Iterator[list[TensorState]]:
        return self.state.to_save(gradients=bool(self._accumulation))

    def describe(self, client_state: Mapping[str, Any] | None, directory: Path) -> None:
        engine = self._engine
        if not isinstance(client_state, Mapping | None):
            raise CheckpointError(f"client_state must be a dict, but it is a {type(client_state).__name__}.")
        self.state = EngineState(engine.module, engine.runtime, engine.sharded_optimizer)
        excluded = self.state.frozen_names() if self._exclude_frozen else set()
        outline = self.state.outline(gradients=bool(self._accumulation))
        self.outline = [state for state in outline if state.info.name not in excluded]
        tensors = {state.info.name: self._describe_tensor(state) for state in self.outline}
        self.part = Checkpoint(directory, manifest.FORMAT, layout=layout_of(engine), job=self._describe_job())
        self.part.tensors = {info.name: tensors[info.name] for info in self.state.infos if info.name in tensors}
        for index, names in enumerate(self.state.group_members()):
            group = engine.sharded_optimizer.param_groups[index]
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            self.part.groups.append(Group(index, values.plain(settings), names))

        scheduler = engine.lr_scheduler.state_dict() if hasattr(engine.lr_scheduler, "state_dict") else None
        job = {"lr_scheduler": scheduler, "extra_state": self.state.extra_state}
        if buffers := self.state.recorded_buffers():
            job["buffers"], self.part.job["recorded_buffers"] = buffers, list(buffers)
        self._packed["job"] = records.pack(job, "the scheduler's state and the modules' extra state")
        self._packed["client"] = records.pack(dict(client_state or {}), "client_state")
        if engine.sharded_optimizer and (extra := extra_state_dict(engine.basic_optimizer, BUILD_OPTIONS)) is not None:
            # Arrays may run parallel to this rank's parameters, and then fit no other share of them.
            record = {"state_dict": extra, "shard": self.state.state_digest() if has_arrays(extra) else None}
            self._packed["optimizer"] = records.pack(record, "the optimizer's state_dict()")
        self.shareable = {name: data + (pickled or b"") for name, (data, pickled) in self._packed.items()}
        if engine.zero_optimization_stage() < 3:  # As in DeepSpeed, the first replica's client state counts for all.
            self.shareable["client"] = repr(engine.mesh.data.global_ranks[0]).encode()
        self.shareable["buffer values"] = _fingerprint(self.state.buffers())

    def records(self, shares: dict[str, Share]) -> dict[str, Packed]:
        written = {f"{name}-{self._rank}": packed for name, packed in self._packed.items() if not shares[name].position}
        own: dict[str, Any] = {name: f"{name}-{shares[name].first_rank}" for name in self._packed}
        own["random"] = self._engine._generators.state_dict()
        if shares["buffer values"].first_rank != shares[BUFFER].first_rank:
            own["buffers"] = self.state.buffers()  # Such as BatchNorm's statistics, which each rank keeps for itself.
        written[f"rank-{self._rank}"] = records.pack(own, "this rank's state")
        if self._objects:
            written[f"state-{self._rank}"] = records.pack(self._objects, "the optimizer's state")
        for _, pickled in written.values():
            if pickled and (unknown := pickles.unknown_classes(io.BytesIO(pickled))):
                self.warn(f"This checkpoint holds pickled objects of {some(unknown)}. {pickles.HOW_TO_LOAD}")
        return written

    def _describe_tensor(self, state: TensorState) -> Tensor:
        info = state.info
        tensor = Tensor(info.shape, dtypes.dtype_name(info.dtype, info.name), info.kind, list(info.aliases))
        tensor.arrays[WEIGHT] = Array(tensor.dtype, info.shape)
        for role, views in state.arrays.items():
            if views:
                tensor.arrays[role] = Array(dtypes.dtype_name(views[0].data.dtype, info.name), info.shape)
        for role, value in state.whole.items():
            tensor.arrays[role] = Array(dtypes.dtype_name(value.dtype, info.name), tuple(value.shape))
        tensor.whole = set(state.whole)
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
        engine = self._engine
        counters = (*COUNTERS, "micro_steps", *engine._more_counters)
        job = {key: getattr(engine, key) for key in counters}
        job |= {"ranks": layout_of(engine), "config": engine.config}
        job["window_position"] = engine._accumulation.position if self._accumulation else 0
        if self._accumulation:
            job["accumulation"] = self._accumulation | {"batch_size": engine.train_batch_size()}
        if self._exclude_frozen and self.state.frozen_names():
            job["frozen_excluded"] = True
        if optimizer := engine.sharded_optimizer:
            job["optimizer"] = type(engine.basic_optimizer).__name__
            if optimizer.loss_scaler.dynamic:
                fp16 = engine.settings.fp16
                job["loss_scaler"] = optimizer.loss_scaler.state_dict() | {
                    "scale_window": fp16.loss_scale_window,
                    "min_scale": fp16.min_loss_scale,
                    "delayed_shift": fp16.hysteresis,
                    "consecutive_hysteresis": fp16.consecutive_hysteresis,
                }
        module = engine.module
        # A transformers model, unless PEFT has renamed its weights.
        if hasattr(getattr(module, "config", None), "to_json_string") and not hasattr(module, "peft_config"):
            model_config = json.loads(module.config.to_json_string())
            job["model_config"] = {"architectures": [type(module).__name__]} | model_config
        return values.plain(job)

    def warn(self, message: str) -> None:
        if self._rank == 0:
            logger.warning(message)


def _fingerprint(buffers: dict[str, torch.Tensor]) -> bytes:
    digest = xxh3_128()
    for name, buffer in buffers.items():
        digest.update(name.encode())
        digest.update(dtypes.bytes_of(as_numpy(buffer.cpu())))
    return digest.digest()
