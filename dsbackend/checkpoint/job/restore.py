"""What one rank's engine takes from a checkpoint. Everything is checked before anything is changed."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dsbackend.checkpoint.deepspeed_format.hints import Hints
from dsbackend.checkpoint.format import records
from dsbackend.checkpoint.format.contents import GRADIENT, OWN_ROLES, Array, Checkpoint, File, label
from dsbackend.checkpoint.job.capture import layout_of
from dsbackend.checkpoint.job.live import SavedState, TensorInfo, TensorState, View
from dsbackend.checkpoint.job.loading import Loader
from dsbackend.checkpoint.job.matching import Match
from dsbackend.checkpoint.job.schedule import (
    SchedulerWatch,
    follow_schedule,
    scheduled_settings,
    with_empty_groups,
    write_settings,
)
from dsbackend.checkpoint.job.sharded_state import EngineState
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.optim.nested import load_extra_state_dict
from dsbackend.sharding.layout import Box
from dsbackend.version import DEEPSPEED_VERSION
from dsbackend.zero.gathered import GatheredParameters


@dataclass(frozen=True)
class Wanted:
    is_strict: bool
    progress: bool  # The counters and the masters' extra digits.
    optimizer: bool
    scheduler: bool
    custom_load_fn: Callable[..., Any] | None


class Restore:
    """`match`, `check`, then `apply`."""

    client_state: dict[str, Any]
    _checkpoint: Checkpoint
    _match: Match
    _loader: Loader

    def __init__(self, engine: Any, wanted: Wanted) -> None:
        self._engine, self._wanted, self._rank = engine, wanted, engine.mesh.world.rank
        self._state = EngineState(engine.module, engine.runtime, engine.sharded_optimizer)
        self._outline = {state.info.name: state for state in self._state.outline()}
        # torch's own way to say that checkpoints may run code.
        self.trust = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
        self._loads_optimizer = False
        self._own: dict[str, Any] = {}  # This rank's record, if the job that saved had the same ranks.
        self._job: dict[str, Any] = {}
        self._optimizer_record: dict[str, Any] = {}
        self._accumulation: dict[str, Any] | None = None  # The saved accumulation state, if this job can go on from it.
        self._resized: dict[str, torch.Tensor] = {}
        self._saved_states: dict[str, SavedState] = {}
        self._custom_source: dict[str, Any] = {}

    def hints(self) -> Hints:
        ranks, infos = self._engine.mesh["tp"], self._state.infos
        slices = {info.name: info.slice for info in infos if info.slice}
        rank, degree = ranks.rank, ranks.size
        names, tied_layers = frozenset(info.name for info in infos), getattr(self._engine.module, "tied_layer_keys", {})
        return Hints(self._state.group_members() or None, rank, degree, slices, names, tied_layers)

    def match(self, checkpoint: Checkpoint) -> str:
        self._checkpoint, engine, wanted = checkpoint, self._engine, self._wanted
        self._match = Match(checkpoint, self._state.infos, checks_shapes=not wanted.custom_load_fn)
        if wanted.is_strict:
            self._match.check_complete()
        if wanted.optimizer and engine.sharded_optimizer:
            self._match.check_optimizer(type(engine.basic_optimizer).__name__, list(self._outline.values()))
            self._loads_optimizer = bool(checkpoint.groups)
            if not checkpoint.groups:
                self._warn(f"{checkpoint.path} has no optimizer state, so only the weights are loaded.")
            elif window := checkpoint.job.get("accumulation"):
                self._match_window(window)
        return self._match.used()

    def check_all_used(self, used_by_ranks: list[str]) -> list[None]:
        if not self._wanted.custom_load_fn:
            self._match.check_all_used(used_by_ranks, self._wanted.is_strict)
        return [None] * len(used_by_ranks)

    def check(self, cache_bytes: int) -> None:
        checkpoint = self._checkpoint
        self._loader = Loader(checkpoint, self._engine.mesh.data.rank, self._engine.mesh.data.size)
        outline = self._state.outline(gradients=True) if self._accumulation else self._outline.values()
        wanted = [(array, view.box, what) for state in outline for array, view, what in self._sources(state)]
        if self._loads_optimizer:
            wanted += self._state_not_yet_made()
        self._loader.check(wanted, cache_bytes)
        self._read_records()
        if self._loads_optimizer:
            self._read_other_state()
        self._resized = {name: self._read_whole(saved.best, repr(name)) for name, saved in self._match.resized.items()}
        if self._wanted.custom_load_fn:
            for name, tensor in checkpoint.tensors.items():
                values = self._read_whole(tensor.weights_for(tensor.dtype), repr(name), tensor.dtype)
                self._custom_source |= dict.fromkeys([name, *tensor.aliases], values)

    @torch.no_grad()
    def apply(self) -> None:
        if self._engine.sharded_optimizer:
            self._load_hyperparameters()
        self._fill(self._state.to_load(self._saved_state if self._loads_optimizer else None))
        self._load_rest_of_module()
        self._load_progress()
        self._engine._generators.load_state_dict(self._own.get("random") if self._loads_optimizer else None)
        self._loader.close()

    def _match_window(self, window: dict[str, Any]) -> None:
        own, batch_size = self._engine._accumulation, self._engine.train_batch_size()
        if own.position_for(window) is not None and (
            own.steps == window["steps"] or batch_size == window["batch_size"]
        ):
            self._accumulation = window
            return
        self._warn(
            f"{self._checkpoint.path} was saved after {window['num_backwards']} of {window['steps']} micro-batches of "
            f"a batch of {window['batch_size']}. This job, with {own.steps} for {batch_size}, has no such point, so it "
            "leaves those gradients out and starts a new batch. To keep them, set the saved batch size before loading."
        )

    def _load_hyperparameters(self) -> None:
        """The scheduler, the groups' settings and the optimizer's state that belongs to no parameter."""
        engine, wanted = self._engine, self._wanted
        optimizer, scheduler = engine.basic_optimizer, engine.lr_scheduler
        own = scheduled_settings(scheduler, optimizer.param_groups)
        saved = self._match.group_settings(len(own)) if wanted.optimizer or wanted.scheduler else []
        if self._optimizer_record:
            load_extra_state_dict(optimizer, self._optimizer_record["state_dict"])
        if self._loads_optimizer:
            write_settings(optimizer, saved)
            engine.sharded_optimizer.loss_scaler.load_state_dict(self._checkpoint.job.get("loss_scaler", {}))

        engine._scheduler_watch = None
        if scheduler is None:
            return
        if wanted.scheduler and self._job.get("lr_scheduler") is not None:
            state, has_params = self._job["lr_scheduler"], [bool(names) for names in self._state.group_members()]
            scheduler.load_state_dict(with_empty_groups(state, scheduler.state_dict(), has_params))
            if not self._loads_optimizer or not all("lr" in settings for settings in saved):
                follow_schedule(optimizer, scheduler, saved)
            return
        if wanted.scheduler:
            self._warn(f"{self._checkpoint.path} has no scheduler state, so the schedule is where it was.")
        if self._loads_optimizer:
            follow_schedule(optimizer, scheduler, own)
        engine._scheduler_watch = SchedulerWatch(optimizer, scheduler, saved or own)

    def _fill(self, buckets: Iterator[list[TensorState]]) -> None:
        for states in buckets:
            for array, view, what in (source for state in states for source in self._sources(state)):
                self._loader.read_into(view.data, array, view.box, what)

    def _load_progress(self) -> None:
        engine, job, window = self._engine, self._checkpoint.job, self._engine._accumulation
        micro_steps, position = window.micro_steps, window.position
        if self._wanted.progress:
            engine.global_steps, engine.skipped_steps = job.get("global_steps") or 0, job.get("skipped_steps") or 0
            samples = job.get("global_samples")
            engine.global_samples = engine.global_steps * engine.train_batch_size() if samples is None else samples
            for counter in engine._more_counters:
                setattr(engine, counter, job.get(counter, 0))
            micro_steps = job.get("micro_steps", 0)
            position = job.get("window_position", micro_steps % window.steps)
        if self._accumulation is None:
            window.seek(micro_steps - position, position=0)  # The micro-batches without gradients no longer count.
            return
        factor = engine.sharded_optimizer.cur_scale / self._accumulation["loss_scale"]
        self._fill(self._state.gradients_to_load(self._gradient_dtype, factor))
        window.load_state_dict(self._accumulation, micro_steps)

    def _gradient_dtype(self, info: TensorInfo) -> str:
        saved = self._match.saved.get(info.name)
        return saved.arrays[GRADIENT].dtype if saved and GRADIENT in saved.arrays else ""

    def _sources(self, state: TensorState) -> Iterator[tuple[Array, View, str]]:
        # DeepSpeed's stage 3 has only masters, so it restores them even with load_module_only.
        masters = self._wanted.progress or self._engine.zero_optimization_stage() == 3
        return self._match.sources(state, not self._wanted.custom_load_fn, masters, self._loads_optimizer)

    def _state_not_yet_made(self) -> list[tuple[Array, Box, str]]:
        """An optimizer that makes its own state has none before its first step, so the outline lacks it."""
        return [
            (array, box, label(name, role))
            for name, boxes in self._state.state_boxes().items()
            if name in self._match.saved
            for role, array in self._match.state_arrays(name, set()).items()
            for box in boxes
        ]

    def _saved_state(self, info: TensorInfo) -> SavedState:
        return self._saved_states[info.name]

    def _read_other_state(self) -> None:
        infos, saved = [info for info in self._state.infos if info.group is not None], self._match.saved
        steps: dict[int | None, Any] = {}
        for info in infos:
            if tensor := saved.get(info.name):
                # torch's SGD counts no steps. With momentum it has taken one, and a first step would overwrite that.
                step = tensor.scalars.get("step", 1 if tensor.state_roles else 0)
                steps[info.group] = max(steps.get(info.group, 0), step)
        has_state, objects = self._state.state_boxes(), {}
        for info in infos:
            state = SavedState({}, {})
            if tensor := saved.get(info.name):
                roles = self._outline[info.name].arrays.keys() - OWN_ROLES
                arrays = self._match.state_arrays(info.name, roles)
                state = SavedState({role: getattr(torch, a.dtype) for role, a in arrays.items()}, dict(tensor.scalars))
            if tensor and has_state[info.name]:
                for role in tensor.whole:
                    state.other[role] = self._read_whole(tensor.arrays[role], label(info.name, role))
                if tensor.record:
                    if tensor.record not in objects:
                        objects[tensor.record] = self._unpack(tensor.record)
                    state.other.update(objects[tensor.record][self._match.stored_as[info.name]])
            if not self._engine.sharded_optimizer.update.makes_own_state:  # Our kernels count steps per group.
                state.other["step"] = steps.get(info.group, 0)
            self._saved_states[info.name] = state

    def _read_whole(self, array: Array, what: str, dtype: str | None = None) -> torch.Tensor:
        values = torch.empty(array.shape, dtype=getattr(torch, dtype or array.dtype), device="cpu")
        self._loader.read_into(values, array, Box.whole(array.shape), what)
        return values

    def _read_records(self) -> None:
        engine, job = self._engine, self._checkpoint.job
        saved, live = job.get("ranks", {}), layout_of(engine)
        has_same_ranks = all(saved.get(key) == live[key] for key in ("world_size", "tensor", "pipeline"))
        if has_same_ranks:
            self._own = self._unpack(f"rank-{self._rank}")
        ranks = [self._rank, engine.mesh.data.global_ranks[0]] if has_same_ranks else []
        self._job = self._unpack(self._record_of("job", ranks))
        extra_state, buffers = self._job.setdefault("extra_state", {}), self._job.setdefault("buffers", {})
        recorded = self._state.recorded_buffers().keys()
        for name in self._checkpoint.records:  # On another layout, this rank's layers were on other ranks.
            is_missing = self._state.extra_state.keys() - extra_state.keys() or recorded - buffers.keys()
            if name.startswith("job-") and is_missing and not has_same_ranks:
                other = self._unpack(name)
                extra_state.update(other["extra_state"] | extra_state)
                buffers.update(other.get("buffers", {}) | buffers)
        if self._loads_optimizer and self._checkpoint.has_optimizer_record:
            self._read_optimizer_record(ranks)

        # DeepSpeed returns whatever it has not used itself along with the client's state.
        unused = {"global_samples": job.get("global_samples"), "ds_config": job.get("config")}
        unused["ds_version"] = DEEPSPEED_VERSION
        if not self._wanted.scheduler:
            unused["lr_scheduler"] = self._job.get("lr_scheduler")
        if not self._wanted.progress:
            unused |= {key: job.get(key) for key in ("global_steps", "skipped_steps")}
        self.client_state = unused | self._unpack(self._record_of("client", ranks))

    def _read_optimizer_record(self, ranks: list[int]) -> None:
        self._optimizer_record = self._unpack(self._record_of("optimizer", ranks))
        if self._optimizer_record["shard"] not in (None, self._state.state_digest()):
            raise CheckpointError(
                f"The optimizer in {self._checkpoint.path} keeps tensors that belong to no parameter, so its state "
                f"loads only on the layout that saved it, {self._checkpoint.job.get('ranks')}. Use that layout, or "
                "pass load_optimizer_states=False."
            )

    def _record_of(self, kind: str, ranks: list[int]) -> str:
        """This rank's record of a kind if there is one, else the first that is within reach."""
        available = self._checkpoint.records
        for name in (self._own.get(kind), *(f"{kind}-{rank}" for rank in ranks)):
            if name in available:
                return name
        for name in sorted((name for name in available if name.startswith(f"{kind}-")), key=lambda n: (len(n), n)):
            source = available[name].data.pieces[0].source
            if not isinstance(source, File) or source.path.is_file():
                return name
        return f"{kind}-0"

    def _unpack(self, name: str) -> dict[str, Any]:
        return records.unpack(self._checkpoint, name, trust=self.trust)

    def _load_rest_of_module(self) -> None:
        module, load = self._engine.module, self._wanted.custom_load_fn
        saved_extra = self._job["extra_state"]
        if load:
            with GatheredParameters(list(module.parameters()), modifier_rank=0):
                load(src=self._custom_source | saved_extra, dst=module)
        else:
            own = self._own.get("buffers", {})
            known = own.keys() & (self._match.saved.keys() | self._resized.keys())
            self._state.set_buffers(self._job["buffers"] | self._resized | {name: own[name] for name in known})
        extra_state = {name: saved_extra[name] for name in self._state.extra_state if name in saved_extra and not load}
        self._state.finish_load(extra_state)

    def _warn(self, message: str) -> None:
        if self._rank == 0:
            logger.warning(message)
