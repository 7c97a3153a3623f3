"""What one rank takes from a checkpoint. Everything is checked before anything is changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dsbackend.checkpoint.format.contents import GRADIENT, MASTER, OWN_ROLES, WEIGHT, Array, Checkpoint, label
from dsbackend.checkpoint.job import schedule
from dsbackend.checkpoint.job.live import SavedState, TensorInfo, TensorState, View
from dsbackend.checkpoint.job.matching import Match
from dsbackend.checkpoint.job.saved_records import SavedRecords
from dsbackend.checkpoint.job.sharded_state import ShardedStateDict
from dsbackend.checkpoint.job.staging import TensorReader
from dsbackend.checkpoint.job.state import TrainState
from dsbackend.errors import CheckpointError
from dsbackend.optim.nested import load_extra_state_dict
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.sharding.layout import Box
from dsbackend.version import DEEPSPEED_VERSION
from dsbackend.zero.gathered import GatheredParameters


@dataclass(frozen=True)
class LoadOptions:
    """Which parts of a checkpoint are loaded besides the model's state dict."""

    strict: bool
    counters: bool
    masters: bool  # If not, the masters are made from the weights.
    optimizer: bool
    scheduler: bool
    custom_load_fn: Callable[..., Any] | None  # It loads the model's state dict in our place.


class Restore:
    """Making one matches the checkpoint to the job. Then call `read`, and if that works on all ranks, `apply`."""

    def __init__(
        self, state: TrainState, tensors: ShardedStateDict, checkpoint: Checkpoint, options: LoadOptions, trust: bool
    ) -> None:
        self._state = state
        self._tensors = tensors
        self._checkpoint = checkpoint
        self._options = options
        self._metadata = {tensor.info.name: tensor for tensor in tensors.metadata()}
        self._reader = TensorReader(checkpoint, state.mesh.data.rank, state.mesh.data.size)

        self.match = Match(checkpoint, tensors.infos, checks_shapes=not options.custom_load_fn)
        self.match.match_recorded(tensors.recorded_buffers())
        if options.strict:
            self.match.check_complete()
        self._loads_optimizer = self._match_optimizer()
        self._accumulation = self._match_accumulation() if self._loads_optimizer else None
        self._records = SavedRecords(checkpoint, state, trust)

        # `read` fills these.
        self.client_state: dict[str, Any] = {}
        self._job_record: dict[str, Any] = {}
        self._optimizer_record: dict[str, Any] = {}
        self._optimizer_states: dict[str, SavedState] = {}
        self._resized_buffers: dict[str, torch.Tensor] = {}
        self._custom_source: dict[str, Any] = {}

    def read(self, cache_bytes: int) -> None:
        """Verify all that `apply` will read, and read the small parts. Up to `cache_bytes` stay in host memory."""
        metadata = self._tensors.metadata(gradients=True) if self._accumulation else self._metadata.values()
        boxes = [(array, view.box, what) for tensor in metadata for array, view, what in self._sources(tensor)]
        if self._loads_optimizer:
            boxes += self._state_not_yet_made()
        self._reader.check(boxes, cache_bytes)

        self._job_record = self._records.job(self._tensors.extra_state.keys(), self._tensors.recorded_buffers().keys())
        self.client_state = self._read_client_state()
        if self._loads_optimizer:
            self._optimizer_record = self._read_optimizer_record()
            self._optimizer_states = self._read_optimizer_states()
        for name, tensor in self.match.resized.items():
            self._resized_buffers[name] = self._reader.read(tensor.best, repr(name))
        if self._options.custom_load_fn:
            for name, tensor in self._checkpoint.tensors.items():
                values = self._reader.read(tensor.weights_for(tensor.dtype), repr(name), tensor.dtype)
                self._custom_source |= dict.fromkeys([name, *tensor.aliases], values)

    @torch.no_grad()
    def apply(self) -> None:
        self._state.context.deferred.clear()
        if self._state.optimizer:
            self._load_hyperparameters(self._state.optimizer)
        self._fill(self._tensors.to_load(self._optimizer_states if self._loads_optimizer else None))
        self._load_rest_of_module()
        if self._options.counters:
            self._load_counters()
        self._load_accumulation()
        self._state.context.rng.load_state_dict(self._records.own.get("random") if self._loads_optimizer else None)
        self._reader.close()

    # Matching

    def _match_optimizer(self) -> bool:
        """Whether the optimizer's state will be loaded."""
        if not (self._options.optimizer and self._state.optimizer):
            return False
        self.match.check_optimizer(type(self._state.user_optimizer).__name__, list(self._metadata.values()))
        if not self._checkpoint.groups:
            self._state.warn(f"{self._checkpoint.path} has no optimizer state, so only the weights are loaded.")
        return bool(self._checkpoint.groups)

    def _match_accumulation(self) -> dict[str, Any] | None:
        """The saved state of an unfinished gradient accumulation, if this job can go on from it."""
        if not (saved := self._checkpoint.job.get("accumulation")):
            return None
        own = self._state.accumulation
        batch_size = self._state.train_batch_size
        if own.position_for(saved) is not None and (own.steps == saved["steps"] or batch_size == saved["batch_size"]):
            return saved
        self._state.warn(
            f"{self._checkpoint.path} was saved after {saved['num_backwards']} of {saved['steps']} micro-batches of "
            f"a batch of {saved['batch_size']}. This job, with {own.steps} for {batch_size}, has no such point, so it "
            "leaves those gradients out and starts a new batch. To keep them, set the saved batch size before loading."
        )
        return None

    def _sources(self, tensor: TensorState) -> Iterator[tuple[Array, View, str]]:
        weights = not self._options.custom_load_fn
        return self.match.sources(tensor, weights, self._options.masters, self._loads_optimizer)

    # Reading

    def _state_not_yet_made(self) -> list[tuple[Array, Box, str]]:
        """An optimizer that makes its own state has none before its first step, so the metadata lacks it."""
        return [
            (array, box, label(name, role))
            for name, boxes in self._tensors.state_boxes().items()
            if name in self.match.saved
            for role, array in self.match.state_arrays(name, set()).items()
            for box in boxes
        ]

    def _read_client_state(self) -> dict[str, Any]:
        """DeepSpeed returns whatever it has not used itself along with the client's state."""
        job = self._checkpoint.job
        unused = {
            "global_samples": job.get("global_samples"),
            "ds_config": job.get("config"),
            "ds_version": DEEPSPEED_VERSION,
        }
        if not self._options.scheduler:
            unused["lr_scheduler"] = self._job_record.get("lr_scheduler")
        if not self._options.counters:
            unused |= {key: job.get(key) for key in ("global_steps", "skipped_steps")}
        return unused | self._records.of_kind("client")

    def _read_optimizer_record(self) -> dict[str, Any]:
        record = self._records.of_kind("optimizer")
        if record and record["shard"] not in (None, self._tensors.state_digest()):
            raise CheckpointError(
                f"The optimizer in {self._checkpoint.path} keeps tensors that belong to no parameter, so its state "
                f"loads only on the layout that saved it, {self._checkpoint.job.get('ranks')}. Use that layout, or "
                "pass load_optimizer_states=False."
            )
        return record

    def _read_optimizer_states(self) -> dict[str, SavedState]:
        """For each trained tensor, the dtypes of its elementwise state and the values of the rest."""
        assert self._state.optimizer is not None
        infos = [info for info in self._tensors.infos if info.group is not None]
        saved = self.match.saved
        has_state = self._tensors.state_boxes()
        objects = {}
        states = {}
        for info in infos:
            state = SavedState({}, {})
            if tensor := saved.get(info.name):
                roles = self._metadata[info.name].arrays.keys() - OWN_ROLES
                arrays = self.match.state_arrays(info.name, roles)
                state = SavedState({role: getattr(torch, a.dtype) for role, a in arrays.items()}, dict(tensor.scalars))
            if tensor and has_state[info.name]:
                for role in tensor.unsharded:
                    state.other[role] = self._reader.read(tensor.arrays[role], label(info.name, role))
                if tensor.record:
                    if tensor.record not in objects:
                        objects[tensor.record] = self._records.named(tensor.record)
                    state.other.update(objects[tensor.record][self.match.stored_as[info.name]])
            if tensor and not self._state.optimizer.update.makes_own_state:
                # torch's SGD counts no steps. With momentum it has taken one, and a first step would overwrite that.
                state.other["step"] = tensor.scalars.get("step", 1 if tensor.state_roles else 0)
            states[info.name] = state
        return states

    # Applying

    def _load_hyperparameters(self, sharded_optimizer: ShardedOptimizer) -> None:
        """The scheduler, the groups' settings and the optimizer's state that belongs to no parameter."""
        optimizer = self._state.user_optimizer
        scheduler = self._state.scheduler
        own = schedule.scheduled_settings(scheduler, optimizer.param_groups)
        saved = self.match.group_settings(len(own)) if self._options.optimizer or self._options.scheduler else []
        if self._optimizer_record:
            load_extra_state_dict(optimizer, self._optimizer_record["state_dict"])
        if self._loads_optimizer:
            schedule.write_settings(optimizer, saved)
            sharded_optimizer.loss_scaler.load_state_dict(self._checkpoint.job.get("loss_scaler", {}))

        has_params = [bool(names) for names in self._tensors.group_members()]
        if not all(has_params):
            self._state.context.deferred.append(partial(schedule.add_empty_groups, optimizer, has_params))
        if scheduler is None:
            return
        if self._options.scheduler and (position := self._job_record.get("lr_scheduler")) is not None:
            scheduler.load_state_dict(schedule.with_empty_groups(position, scheduler.state_dict(), has_params))
            if not self._loads_optimizer or not all("lr" in settings for settings in saved):
                schedule.follow_schedule(optimizer, scheduler, saved)
            return
        if self._options.scheduler:
            self._state.warn(f"{self._checkpoint.path} has no scheduler state, so the schedule is where it was.")
        if self._loads_optimizer:
            schedule.follow_schedule(optimizer, scheduler, own)
        self._state.context.deferred.append(schedule.follow_later_load(optimizer, scheduler, saved or own))

    def _fill(self, buckets: Iterator[list[TensorState]]) -> None:
        for tensors in buckets:
            for tensor in tensors:
                for array, view, what in self._sources(tensor):
                    self._reader.read_into(view.data, array, view.box, what)
                if not self._options.masters:
                    self._round_masters(tensor)

    def _round_masters(self, tensor: TensorState) -> None:
        """A master that is to start from the saved weights has too many digits if only masters were stored."""
        saved = self.match.saved.get(tensor.info.name)
        if saved and WEIGHT not in saved.arrays and getattr(torch, saved.dtype) == tensor.info.dtype:
            for view in tensor.arrays.get(MASTER, ()):
                view.data.copy_(view.data.to(tensor.info.dtype))

    def _load_rest_of_module(self) -> None:
        """The buffers that were not filled in place, and the modules' extra state."""
        module = self._state.module
        extra_state = self._job_record["extra_state"]
        if load := self._options.custom_load_fn:
            with GatheredParameters(list(module.parameters()), modifier_rank=0):
                load(src=self._custom_source | extra_state, dst=module)
            self._tensors.finish_load({})
            return
        matched = self.match.saved.keys() | self.match.resized.keys()
        own = {name: values for name, values in self._records.own.get("buffers", {}).items() if name in matched}
        self._tensors.set_buffers(self._job_record["buffers"] | self._resized_buffers | own)
        self._tensors.finish_load({key: extra_state[key] for key in self._tensors.extra_state if key in extra_state})

    def _load_counters(self) -> None:
        job = self._checkpoint.job
        counters = self._state.counters
        counters.update({name: job.get(name) or 0 for name in counters})
        if job.get("global_samples") is None:
            counters["global_samples"] = counters["global_steps"] * self._state.train_batch_size

    def _load_accumulation(self) -> None:
        job = self._checkpoint.job
        accumulation = self._state.accumulation
        micro_steps, position = accumulation.micro_steps, accumulation.position
        if self._options.counters:
            micro_steps = job.get("micro_steps", 0)
            position = job.get("window_position", micro_steps % accumulation.steps)
        if self._accumulation is None:
            accumulation.seek(micro_steps - position, position=0)  # Micro-batches without gradients no longer count.
            return
        assert self._state.optimizer is not None
        factor = self._state.optimizer.cur_scale / self._accumulation["loss_scale"]
        self._fill(self._tensors.gradients_to_load(self._gradient_dtype, factor))
        accumulation.load_state_dict(self._accumulation, micro_steps)

    def _gradient_dtype(self, info: TensorInfo) -> str:
        saved = self.match.saved.get(info.name)
        return saved.arrays[GRADIENT].dtype if saved and GRADIENT in saved.arrays else ""
