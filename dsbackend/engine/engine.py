"""The engine: the training step, and the methods that hand work to its parts."""

import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import own_children, tree_map_only
from dsbackend.checkpoint.job.context import CheckpointContext
from dsbackend.config import Config
from dsbackend.engine import settings
from dsbackend.engine.build import build_parts
from dsbackend.engine.data import DeepSpeedDataLoader
from dsbackend.engine.dtype_clash import raise_if_dtypes_clash
from dsbackend.engine.generation import gather_around_generate
from dsbackend.engine.offloading import Offloader
from dsbackend.engine.state_methods import StateMethods
from dsbackend.errors import MisuseAssertionError, UsageError
from dsbackend.observe import StepReport
from dsbackend.observe.throughput import ThroughputTimer
from dsbackend.optim.layout_hooks import LateTies
from dsbackend.optim.sharded import DeepSpeedOptimizer, ShardedOptimizer
from dsbackend.zero.zero_grad import ZeroGrad


class DeepSpeedEngine(StateMethods, nn.Module):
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
        self.module = model
        self.settings = config
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.collate_fn = None
        self._was_step_applied = False

        parts = build_parts(model, config, optimizer, model_parameters, lr_scheduler, mpu)
        self.mesh = parts.mesh
        self.mpu = parts.mpu
        self.runtime = parts.runtime
        self.basic_optimizer = parts.basic_optimizer
        self.sharded_optimizer = parts.sharded_optimizer
        self.lr_scheduler = parts.lr_scheduler
        self.optimizer = parts.sharded_optimizer or (
            DeepSpeedOptimizer(model, self.runtime) if parts.policy.stage else None
        )
        if parts.sharded_optimizer or parts.policy.stage == 3:
            self.runtime.average_other_gradients(model, parts.policy.gradient_scale)
        self._policy = parts.policy
        self._micro_batch_size = parts.micro_batch_size
        self._accumulation = parts.accumulation
        self._observer = parts.observer
        self._memory_layouts = parts.memory_layouts
        self._ties = None
        self._memory_advice = parts.memory_advice
        self._auto_offload = parts.auto_offload
        self._offloader = Offloader(model, self.runtime, self.sharded_optimizer)
        self._autocast_dtype = settings.autocast_dtype(config, self.mesh.device)
        self._zero_grad = ZeroGrad(model, self.runtime.zero_grad)
        if self.sharded_optimizer:
            self.sharded_optimizer.skips.limit = config.dsbackend.max_skipped_steps
            vars(model)["zero_grad"] = self._zero_grad
            self._ties = LateTies(model.parameters(), self._memory_layouts, self.sharded_optimizer)
        weakref.finalize(self, self.runtime.memory.trim).atexit = False  # A stage 3 model keeps the runtime alive.
        self._checkpoints = CheckpointContext(self.runtime, self.sharded_optimizer, config.dsbackend.async_checkpoint)
        never_waiting = config.timers.throughput.model_copy(update={"synchronized": False})
        self.tput_timer = ThroughputTimer(never_waiting, self.train_batch_size())
        gather_around_generate(model, config, self.runtime)

    def __getattr__(self, name: str) -> Any:
        module = own_children(self).get("module")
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
        """Call the module, under the config's autocast.

        Args:
            *args: The module's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            What the module returns.
        """
        self.runtime.check_open()
        for layout in () if torch.compiler.is_compiling() else self._memory_layouts:
            layout.restore()  # A save or a load has moved the parameters back into their buckets.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._checkpoints.before_training()
            self.runtime.before_training_forward()
            self._observer.record_inputs(args, kwargs)
            if not self.tput_timer.started:
                self.tput_timer.start()
        if self.settings.fp16.enabled and self.settings.fp16.auto_cast:
            args, kwargs = tree_map_only(Tensor, _to_half, (args, kwargs))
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
        """Add this micro-batch's gradients.

        Args:
            loss: A tensor of one element.
            retain_graph: Whether to keep the graph for another backward.
            scale_wrt_gas: Whether to divide the loss by the gradient accumulation steps.

        Returns:
            The loss, after that division.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"backward needs a loss that is a tensor of one element, and got {got}.")
        if scale_wrt_gas and self._accumulation.steps > 1:
            loss = loss / self._accumulation.steps
        with self._observer.phase("backward"), self._memory_advice:
            self.runtime.run_backward(self._scaled(loss), retain_graph=retain_graph)
        self._observer.record_loss(loss)
        return loss

    def scale(self, loss: Tensor) -> Tensor:
        """Prepare a loss on which user code will call `backward()` itself.

        Args:
            loss: The plain loss.

        Returns:
            The loss times the fp16 loss scale.
        """
        self._accumulation.count_scaled_loss()
        return self._scaled(loss)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Count a micro-batch. At the end of an accumulation window, also update the weights and the learning rate.

        Args:
            lr_kwargs: Arguments for the scheduler's `step`.
        """
        self._require_optimizer()
        accumulation = self._accumulation
        if accumulation.is_coalescing:
            raise MisuseAssertionError(
                "Unlike no_sync(), coalesce_grad_reduction() cannot have a step() inside. Leave the context first."
            )
        updates = accumulation.is_boundary or not accumulation.is_managed
        self._was_step_applied = False
        if updates:
            self._update(accumulation.steps if accumulation.is_managed else accumulation.num_backwards, lr_kwargs)
        else:
            self.runtime.accumulated.hide()
            self.tput_timer.stop()
        accumulation.count_step(updates)
        self._after_step(updates)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients so far, unless `step` has counted them towards an update that is yet to come.

        Args:
            set_to_none: If False they become zeros, with which a step still applies momentum and weight decay.
        """
        self._zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off the reduction of gradients until a later backward, or until `step` updates the weights.

        Stages 2 and 3 still reduce, so that their memory does not grow.
        """
        if self._accumulation.is_coalescing:
            raise MisuseAssertionError("no_sync() cannot be nested in coalesce_grad_reduction(), which includes it.")
        outer, self._accumulation.in_no_sync = self._accumulation.in_no_sync, True
        try:
            yield
        finally:
            self._accumulation.in_no_sync = outer

    @contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Reduce the gradients of all the backwards within it once, on exit. Every rank enters it; `step` follows it.

        Until then each rank holds full gradients, at stages 2 and 3 too.
        """
        accumulation = self._accumulation
        if not accumulation.is_managed:
            raise MisuseAssertionError("coalesce_grad_reduction() needs managed_gradient_accumulation. Use no_sync().")
        if accumulation.in_no_sync:
            raise MisuseAssertionError("coalesce_grad_reduction() cannot be nested in itself or in no_sync().")
        with self.no_sync():
            accumulation.is_coalescing = True
            try:
                yield
            finally:
                accumulation.is_coalescing = False
        self.allreduce_gradients()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Reduce now whatever gradients are not yet reduced. Every rank calls it. `step` does so by itself.

        Args:
            bucket_size: Has nothing to tune, because `reduce_bucket_size` has laid the buckets out.
        """
        self.runtime.show_sum_so_far()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self._accumulation.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Mark the ends of accumulation windows by hand. From here on the count of steps no longer does.

        Args:
            is_boundary: Whether `step` updates the weights, until this is called again.
        """
        if not self._accumulation.is_managed:
            raise UsageError("With managed_gradient_accumulation false, every step() is a boundary.")
        self._accumulation.forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights: it ended a window, and had gradients that were finite."""
        return self._was_step_applied

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move state to the host, to free the device's memory for other work. Every rank calls it, between passes.

        What a forward or an update needs comes back by itself.

        Args:
            include: Some of "optim_states", "hp_params", "lp_params", "lp_grads" and "contiguous_grad_buffer". None
                moves all.
            device: "cpu", or "none" to move nothing.
            pin_memory: Whether to use pinned host memory.
            non_blocking: Whether to return before the copies have ended.
        """
        self._offloader.offload(include, device, pin_memory, non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back what `offload_states` has moved. Gradients come back as they are used.

        Args:
            non_blocking: Whether to return before the copies have ended.
        """
        self._offloader.reload(non_blocking)

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:
        """Run the module through `torch.compile`.

        Args:
            backend: The compiler's backend.
            compile_kwargs: More arguments for `torch.compile`.
        """
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free the engine's memory, hooks, threads and files. The model stays usable with a new engine."""
        try:
            self._checkpoints.close()
        finally:
            self._observer.close()
            self.runtime.close("it has been destroyed")

    def _use_training_data(self, dataset: Any) -> None:
        self.training_dataloader = self._own_loader(dataset)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext()

    def _scaled(self, loss: Tensor) -> Tensor:
        optimizer = self._require_optimizer()
        optimizer.skips.record_loss(loss)
        scaler = optimizer.loss_scaler
        return loss.float() * scaler.cur_scale if scaler.is_enabled else loss

    def _update(self, num_micro_batches: int, lr_kwargs: dict[str, Any] | None) -> None:
        optimizer = self._require_optimizer()
        self._checkpoints.before_training()  # The program may have called the module itself.
        self._follow_ties()
        optimizer.skips.steps_taken = self.global_steps
        with self._observer.phase("step"), self._memory_advice:
            optimizer.step()
        self._checkpoints.after_update()
        if self._auto_offload:
            self._auto_offload.review(optimizer)
        self._was_step_applied = optimizer.has_updated
        if self.lr_scheduler is not None and not optimizer.overflow:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        self.skipped_steps += optimizer.overflow
        self.global_steps += 1
        num_samples = num_micro_batches * self._micro_batch_size * self.mesh["dp"].size
        self.global_samples += num_samples
        self.tput_timer.batch_size = num_samples
        self.tput_timer.stop(global_step=True)
        counters = (self.global_steps, self.global_samples, self.skipped_steps)
        self._observer.end_step(StepReport(*counters, self.get_lr(), optimizer.cur_scale, optimizer.host_grad_norm))

    def _require_optimizer(self) -> ShardedOptimizer:
        self.runtime.check_open()
        if self.sharded_optimizer is None:
            raise UsageError("This engine has no optimizer. Pass one to `initialize`, or name one in the config.")
        return self.sharded_optimizer


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
