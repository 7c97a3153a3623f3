"""The engine: how its parts are put together, and the training step."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend.comm.device import select_device
from dsbackend.comm.transport import Group
from dsbackend.config import Config
from dsbackend.engine import settings
from dsbackend.engine.accessors import Accessors
from dsbackend.engine.accumulation import Accumulation
from dsbackend.engine.agreement import check_same_config, check_same_model
from dsbackend.engine.checkpoint_random import Generators
from dsbackend.engine.dtype_clash import raise_if_dtypes_clash
from dsbackend.engine.offloading import Offloading
from dsbackend.engine.out_of_memory import MemoryAdvice
from dsbackend.engine.saving import Saving
from dsbackend.engine.summary import log_config_warnings, log_summary
from dsbackend.errors import ConfigError, UsageError
from dsbackend.observe import Observer, StepReport
from dsbackend.offload.memory import memory_for
from dsbackend.optim.factory import build_optimizer, build_scheduler
from dsbackend.optim.sharded import DeepSpeedOptimizer, ShardedOptimizer, group_of_each_parameter
from dsbackend.parallel.preparation import Parallelism
from dsbackend.zero.build import build_runtime, check_parameters, retire_earlier_engines


class DeepSpeedEngine(Accessors, Offloading, Saving, nn.Module):
    """Made by `initialize`. Attributes that it lacks are looked up on `module`."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        optimizer: Any = None,
        model_parameters: Iterable[Any] | None = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
    ) -> None:
        super().__init__()
        self.module, self.settings = model, config
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader = self.collate_fn = None
        self._was_step_applied = False

        # All that can be refused comes before the model is changed.
        settings.apply_process_settings(config)
        world = Group.world(select_device())
        if world.rank == 0:
            log_config_warnings(config)
        check_same_config(config, world)
        parallelism = Parallelism(model, config, mpu, world.device)
        self.mesh = mesh = parallelism.mesh
        self.mpu = parallelism.mpu
        _, self._micro_batch_size, accumulation_steps = config.batch_sizes(parallelism.batch_ranks)
        policy = settings.zero_policy(config, mesh.data.size, parallelism.gradient_divisor)
        loss_scaler = settings.loss_scaler(config, mesh)
        retire_earlier_engines(model, only_if_sharded=optimizer is None and not config.optimizer and policy.stage < 3)
        self.basic_optimizer = _choose_optimizer(model, config, optimizer, model_parameters)
        self.lr_scheduler = _choose_scheduler(config, lr_scheduler, self.basic_optimizer)
        groups = group_of_each_parameter(self.basic_optimizer) if self.basic_optimizer else {}
        check_same_model(model, groups, mesh)
        check_parameters(model, groups)
        self._observer = Observer(config, model, mesh.device, mesh.world.rank)

        mesh.connect()
        parallelism.apply(self.basic_optimizer)
        fused = _fuse(model, config)
        dtype_of = settings.prepare_model(model, config, mesh.device)
        self._autocast_dtype = settings.autocast_dtype(config, mesh.device)
        self._window = Accumulation(accumulation_steps, config.managed_gradient_accumulation, loss_scaler)
        self._policy = policy = self._first_placement(policy, groups)
        self._memory_advice = MemoryAdvice(model, groups, self._training(policy), mesh.device)
        with self._memory_advice:
            self.runtime = build_runtime(model, groups, dtype_of, policy, mesh, memory_for(mesh.device), self._window)
            self.sharded_optimizer = None
            if self.basic_optimizer:
                options = (loss_scaler, config.gradient_clipping, settings.optimizer_dtypes(config))
                self.sharded_optimizer = ShardedOptimizer(self.basic_optimizer, model, self.runtime, *options)
        self.optimizer = self.sharded_optimizer or (DeepSpeedOptimizer(model, self.runtime) if policy.stage else None)
        weakref.finalize(self, self.runtime.memory.trim).atexit = False  # A stage 3 model keeps the runtime alive.
        if config.dsbackend.async_checkpoint:
            self._checkpointer()  # It reserves the snapshot's memory, which would otherwise stall the first save.
        if mesh.world.rank == 0:
            log_summary(config, model, self.runtime, self.sharded_optimizer, fused)
        self._generators = Generators(mesh.device)

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if module is None or name.startswith("__") or hasattr(type(self), name):
            return super().__getattr__(name)
        try:
            return module if name == "module" else getattr(module, name)
        except AttributeError as error:
            raise AttributeError(
                f"Neither dsbackend's engine nor its {type(module).__name__} has {name!r}. If DeepSpeed's engine has, "
                "it is a part that dsbackend lacks."
            ) from error

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.check_open()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._before_training()
        if self.settings.fp16.enabled and self.settings.fp16.auto_cast:
            args, kwargs = torch.utils._pytree.tree_map_only(Tensor, _to_half, (args, kwargs))
        with self._observer.phase("forward"), self._memory_advice, self._autocast():
            try:
                outputs = self.module(*args, **kwargs)
            except KeyboardInterrupt:
                self.runtime.unwind_forward()
                raise
            except RuntimeError as error:
                raise_if_dtypes_clash(error, self.module, (args, kwargs))
                raise
        self.runtime.watch_outputs(outputs)
        return outputs

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add this micro-batch's gradients. Returns the loss, divided by the accumulation steps if `scale_wrt_gas`."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"backward needs a loss that is a tensor of one element, and got {got}.")
        if scale_wrt_gas and self._window.steps > 1:
            loss = loss / self._window.steps
        with self._observer.phase("backward"), self._memory_advice:
            self.runtime.run_backward(self._scaled(loss), retain_graph=retain_graph)
        self._observer.record_loss(loss)
        return loss

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the fp16 loss scale, for a program that calls `backward()` on it by itself."""
        self._window.count_scaled_loss()
        return self._scaled(loss)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Count a micro-batch. At the end of an accumulation window, also update the weights and the learning rate."""
        self._require_optimizer()
        window = self._window
        if window.in_no_sync:
            raise UsageError("step() cannot be called inside no_sync(). Leave the context before the last backward.")
        updates = window.is_boundary or not window.is_managed
        self._was_step_applied = False
        if updates:
            self._update(window.steps if window.is_managed else window.num_backwards, lr_kwargs)
        window.count_step(updates)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients so far, except in the middle of gradient accumulation."""
        if not self._window.is_open:
            self.runtime.discard_gradients()
            self.module.zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off the reduction of gradients. Stages 2 and 3 still reduce, so that their memory does not grow."""
        outer, self._window.in_no_sync = self._window.in_no_sync, True
        try:
            yield
        finally:
            self._window.in_no_sync = outer

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self._window.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that in place of the count of steps, until this is called again."""
        if not self._window.is_managed:
            raise UsageError("With managed_gradient_accumulation false, every step() is a boundary.")
        self._window.forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:
        """Run the module through `torch.compile`."""
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free the engine's memory, hooks, threads and files. The model stays usable with a new engine."""
        try:
            self._close_checkpointer()
        finally:
            self._observer.close()
            self.runtime.close("it has been destroyed")

    def _use_training_data(self, dataset: Any) -> None:
        self.training_dataloader = self.deepspeed_io(dataset)

    def _autocast(self) -> Any:
        return torch.autocast(self.device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext()

    def _scaled(self, loss: Tensor) -> Tensor:
        scaler = self._require_optimizer().loss_scaler
        return loss.float() * scaler.cur_scale if scaler.is_enabled else loss

    def _update(self, num_micro_batches: int, lr_kwargs: dict[str, Any] | None) -> None:
        optimizer = self._require_optimizer()
        self._before_training()  # The program may have called the module itself.
        with self._observer.phase("step"), self._memory_advice:
            optimizer.step()
        self._generators.after_update()
        self._review_placement()
        self._was_step_applied = not optimizer.overflow
        if self.lr_scheduler is not None and not optimizer.overflow:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        self.skipped_steps += optimizer.overflow
        self.global_steps += 1
        self.global_samples += num_micro_batches * self._micro_batch_size * self.mesh.num_replicas
        counters = (self.global_steps, self.global_samples, self.skipped_steps)
        self._observer.end_step(StepReport(*counters, self.get_lr(), optimizer.cur_scale, optimizer.host_grad_norm))

    def _require_optimizer(self) -> ShardedOptimizer:
        self.runtime.check_open()
        if self.sharded_optimizer is None:
            raise UsageError("This engine has no optimizer. Pass one to `initialize`, or name one in the config.")
        return self.sharded_optimizer


def _choose_optimizer(model: nn.Module, config: Config, given: Any, parameters: Iterable[Any] | None) -> Any:
    if isinstance(given, ShardedOptimizer):
        given = given.optimizer  # From an earlier engine.
    if given is None and config.optimizer is None:
        return None
    if not hasattr(given, "param_groups"):
        parameters = list(model.parameters() if parameters is None else parameters)
        if given is None and config.optimizer:
            names = {param: name for name, param in model.named_parameters()}
            given = build_optimizer(config.optimizer.type, config.optimizer.params, parameters, names)
        elif callable(given):
            given = given(parameters)
    if not isinstance(given, Optimizer):
        raise ConfigError(
            f"The optimizer must be a torch.optim.Optimizer, or make one. It is a {type(given).__name__}."
        )
    return given


def _choose_scheduler(config: Config, given: Any, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        return None
    if given is not None:
        return given(optimizer) if isinstance(given, type) or not hasattr(given, "step") else given
    return build_scheduler(config.scheduler.type, config.scheduler.params, optimizer) if config.scheduler else None


def _fuse(model: nn.Module, config: Config) -> dict[str, int]:
    if not config.dsbackend.fused_kernels:
        return {}
    from dsbackend.fused import apply_fused_kernels

    return apply_fused_kernels(model, config.dsbackend.fused_kernels)


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
