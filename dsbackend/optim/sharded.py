"""The optimizer that `initialize` returns: the user's own, applied to this rank's shards."""

import copy
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend._torch_private import mark_as_stepped, runs_own_step_hooks
from dsbackend.distributed import control
from dsbackend.errors import UsageError
from dsbackend.optim.choice import check_full_tensors, check_overlap, check_without_kernel, choose_update
from dsbackend.optim.client_update import SliceUpdate
from dsbackend.optim.clipping import gradient_factor
from dsbackend.optim.given import GivenOptimizer
from dsbackend.optim.kernel_rules import ParamGroup
from dsbackend.optim.members import Members
from dsbackend.optim.nested import extra_state_dict, load_extra_state_dict
from dsbackend.optim.rules import has_options_without_kernel, is_elementwise
from dsbackend.optim.shard import OptimizerShard, take_in_edits
from dsbackend.optim.skips import Skips
from dsbackend.optim.step_hooks import Closure, run_post_hooks, run_pre_hooks
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.build import RuntimeBuilder
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.loss_scale import LossScaler
from dsbackend.zero.policy import OptimizerDtypes
from dsbackend.zero.quantized_frozen import quantize_frozen
from dsbackend.zero.runtime import Runtime


class _Engine(Protocol):
    def offload_states(self, *args: Any, **kwargs: Any) -> None: ...

    def reload_states(self, non_blocking: bool = False) -> None: ...


class DeepSpeedOptimizer:
    """What integrations expect of `engine.optimizer`, even when there is nothing to train.

    TRL removes the hooks that it finds here while it generates. Ours stand aside by themselves then, so it finds none.
    """

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self.module = module
        self.runtime = runtime
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        self.engine_reference: Callable[[], _Engine | None] = lambda: None  # A weak one, which `initialize` sets.

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Call the engine's method, as OpenRLHF does.

        Args:
            *args: The arguments of `engine.offload_states`.
            **kwargs: Its keyword arguments.
        """
        self._engine().offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Call the engine's method.

        Args:
            non_blocking: Whether to return before the copies have ended.
        """
        self._engine().reload_states(non_blocking)

    def quantize_nontrainable_params(self) -> None:
        """With `zero_quantized_nontrainable_weights`, quantize what was frozen after `initialize`, on every rank."""
        quantize_frozen(self.runtime)

    def _engine(self) -> _Engine:
        if (engine := self.engine_reference()) is None:
            raise UsageError("This optimizer's engine is gone. Keep a reference to it while the optimizer is in use.")
        return engine

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        self.runtime.reinstall_hooks()

    _register_hooks_recursively = _register_deepspeed_module  # Older releases of TRL call it by this name.


class ShardedOptimizer(DeepSpeedOptimizer, Optimizer):
    """`optimizer` is the given one. The two share their groups and state, so user code may work with either."""

    def __init__(
        self,
        optimizer: Optimizer,
        builder: RuntimeBuilder,
        runtime: Runtime,
        loss_scaler: LossScaler,
        clip_grad: float,
        dtypes: OptimizerDtypes,
    ) -> None:
        super().__init__(builder.model, runtime)
        # Lightning's wrappers inherit our properties and have an `optimizer` of their own, so those use `_inner`.
        self.optimizer = self._inner = optimizer
        self.loss_scaler = loss_scaler
        self.skips = Skips(builder.model, runtime.mesh, loss_scaler)
        self.clip_grad = clip_grad
        self.overflow = False
        self.skip_step = False  # Set it on every rank, and the next step is skipped as after an overflow.
        self.has_updated = False  # Whether the last step had gradients, and they were finite.
        self.global_grad_norm: Tensor | None = None  # Of the last step, before clipping; on the device.
        self.host_grad_norm: Tensor | None = None  # The same, for logs, which must not wait for the device.
        Optimizer.__setstate__(self, {})  # This makes torch's hook tables, without new groups.

        self._builder = builder
        self._dtypes = dtypes
        self._shard_of: dict[Bucket, OptimizerShard] = {}
        check_overlap(builder.model, builder.policy, runtime.mesh)
        self.update = choose_update(optimizer, builder.policy, dtypes, runtime.mesh)
        self._has_own_step = not is_elementwise(optimizer)
        self._add_shards([gradient for gradient in runtime.gradients if gradient.is_trained])
        self._given = GivenOptimizer(optimizer, self, self._has_own_step)
        runtime.call_before_forward(self.follow_groups)
        runtime.call_on_close(self._close)

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        self._inner.param_groups = groups

    @property
    def state(self) -> Any:
        return self._inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self._inner.state = state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._inner.defaults

    @property
    def shards(self) -> list[OptimizerShard]:
        return self.update.shards

    @property
    def zero_stage(self) -> int:
        return self._builder.policy.stage

    @property
    def cur_scale(self) -> float:
        return self.loss_scaler.cur_scale

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def averaged_gradients(self) -> Mapping[int, tuple[Tensor, ...]]:
        """By parameter group, a copy of this rank's range of each reduced gradient. It cannot be changed in place."""
        grads = self.runtime.grads
        index_of = {
            param: grads.index_of(shard.gradient, position)
            for shard in self.shards
            for position, param in enumerate(shard.bucket.params)
        }
        groups = [[index_of[param] for param in group["params"] if param in index_of] for group in self.param_groups]
        reduced = [[grads.read_current(index) for index in group] for group in groups]
        with torch.inference_mode():  # torch refuses writes to such tensors, which would not reach the step.
            copies = [tuple(grad * self.cur_scale for grad in group) for group in reduced]
        return MappingProxyType(dict(enumerate(copies)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_inner" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    @runs_own_step_hooks
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Apply the gradients so far and clear them. A gradient that is not finite skips the update, on every rank.

        Args:
            closure: Runs a forward and a backward, and returns the loss.

        Returns:
            The closure's loss, or None.
        """
        self.runtime.check_open()
        if not self._given.begin_step() and closure is None:
            return None
        closure = run_pre_hooks(self, self._inner, self.runtime, closure)
        if closure and self._given.wants_closure():
            loss = self._given.step_with_closure(closure)
            self.has_updated = True
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._update_weights()
        self.skips.end_step(self.has_updated)
        mark_as_stepped(self._inner)
        self.runtime.accumulated.discard()
        run_post_hooks(self, self._inner, self.runtime, has_stepped=not self.overflow)
        torch.clear_autocast_cache()  # An autocast around the training loop would go on using the old weights.
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients so far, unless the engine's `step` has counted them towards a coming update.

        Args:
            set_to_none: If False they become zeros, with which a step still applies momentum and weight decay.
        """
        self.runtime.zero_grad(set_to_none)

    def needs_scaler(self) -> bool:
        """Return whether a loss must go through `engine.scale` before user code calls `backward()` on it."""
        return self.loss_scaler.is_enabled

    @torch.no_grad()
    def check_overflow(self, partition_gradients: bool = True, external: bool = False) -> bool:
        """Find out before the step whether the gradients so far are finite, and set `overflow`. Every rank calls it.

        Args:
            partition_gradients: Not needed, because the gradients are checked wherever they are.
            external: Not needed, because the result is always returned.

        Returns:
            Whether any rank has a gradient that is not finite.
        """
        self.runtime.wait_for_reductions()
        is_finite = math.isfinite(sum(shard.gradient.norms()[:, 0].sum() for shard in self.shards))
        if self.runtime.grads.has_gradients:
            self.runtime.grads.expose()  # At stage 0 the wait has emptied `param.grad`.
        call = self.runtime.qualified("check_overflow")
        self.overflow = bool(control.checked_all_reduce_flags(self.runtime.mesh.world, call, not is_finite, 1))
        return self.overflow

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Train more parameters from here on. Every rank calls it.

        Args:
            param_group: The parameters under "params", and the settings that differ from the defaults.
        """
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Read this rank's part of the state. `save_checkpoint` writes a form that loads on any layout.

        Returns:
            torch's "state" and "param_groups", with the masters and the loss scaler.
        """
        members = (param for group in self.param_groups for param in group["params"])
        numbers = {param: number for number, param in enumerate(members)}
        state: dict[int, Any] = {}
        masters = []
        take_in_edits(self.shards)
        for shard in self.shards:
            with self.update.opened_state(shard) as states, shard.opened_master() as master:
                own_states = zip(shard.bucket.params, states, strict=True)
                state |= {numbers[param]: dict(own) for param, own in own_states if param in numbers}
                masters.append(master.detach() if shard.has_master else None)  # A view, which an update can notice.
        return {
            "state": state,
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
            "extra": extra_state_dict(self._inner, left_out=()),
            "masters": masters,
            "shard": self._shard_ranges(),
            "loss_scaler": self.loss_scaler.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state. Every rank calls it.

        Args:
            state_dict: What `state_dict` gave on this rank, or the full state of a plain torch optimizer.
        """
        self.follow_groups()
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        has_same_groups = sizes == [len(group["params"]) for group in self.param_groups]
        if not has_same_groups or state_dict.get("shard") not in (None, self._shard_ranges()):
            raise UsageError(
                "This optimizer state was saved for other parameter groups, or by another rank or layout. Use "
                "save_checkpoint and load_checkpoint to move between layouts."
            )
        if state_dict.get("extra") is not None:
            load_extra_state_dict(self._inner, copy.deepcopy(state_dict["extra"]))
        by_param: dict[Tensor, Any] = {}
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(copy.deepcopy({key: value for key, value in saved.items() if key != "params"}))
            numbered = zip(group["params"], saved["params"], strict=True)
            by_param |= {param: state_dict["state"].get(number, {}) for param, number in numbered}
        for param in self._members.untrained:
            if by_param[param]:
                self.state[param] = copy.deepcopy(by_param[param])  # It is taken in if the parameter is unfrozen.
        self.update.load(by_param)
        for shard, saved in zip(self.shards, state_dict.get("masters", ()), strict=False):
            if saved is not None:
                with shard.opened_master(write=True) as master:
                    master.copy_(saved)
                shard.bucket.was_edited = True  # Where the model's weights are not these rounded, they win.
        self.loss_scaler.load_state_dict(state_dict.get("loss_scaler", {}))

    def shard_of(self, bucket: Bucket) -> OptimizerShard | None:
        return self._shard_of.get(bucket)

    def follow_groups(self, also: Collection[Tensor] = ()) -> None:
        """Catch up with parameters that user code has unfrozen, added, moved or removed. Every rank calls it.

        Frozen parameters in `also` get their shards too, so that a checkpoint's state can be loaded into them.
        """
        if self.runtime.in_pass or (not also and self._members.are_current(self.param_groups)):
            return
        members = Members(self.param_groups, self._trained())
        wanted = set(also)
        joining = {
            param: members.group_of[param] for param in members.untrained if param.requires_grad or param in wanted
        }
        if self._has_own_step:
            check_full_tensors(self._inner, joining)
        loses_kernel = not self.update.makes_own_state and has_options_without_kernel(self._inner)
        if loses_kernel:
            check_without_kernel(self._inner, self._builder.policy, self._dtypes)
        with torch.inference_mode(False):
            gradients = self._builder.start_training(self.runtime, joining) if joining else []
            if loses_kernel:
                self._use_own_step()
            self._add_shards(gradients)

    @contextmanager
    def masters_as_parameters(self, call: str, with_gradients: bool) -> Iterator[None]:
        """Let the optimizer's own code work on the masters, outside the update. See Note [Masters as parameters]."""
        runtime = self.runtime
        update = self.update
        assert isinstance(update, SliceUpdate)
        if self._builder.policy.stage:
            advice = "It changes the weights or the optimizer's state, so every rank must call it."
            control.checked_barrier(runtime.mesh.data, runtime.qualified(call), advice)
        factor = self._factor_for_own_method() if with_gradients and runtime.prepare_step() else None
        runtime.weights_will_change()
        if update.is_offloaded:
            update.reload()
        with update.masters_as_parameters(factor, keeps_gradients=factor is not None) as masters:
            yield
            are_kept = factor is not None and update.has_any_grad()
        with torch.no_grad():
            self._share(update.store(masters))
        torch.clear_autocast_cache()
        if factor is not None:
            runtime.grads.table.forget()
            if not control.all_reduce_flags(runtime.mesh.data, are_kept, 1, call):
                runtime.accumulated.discard()

    def _update_weights(self) -> None:
        runtime = self.runtime
        self.follow_groups()
        has_gradients = runtime.prepare_step()
        may_update = has_gradients and not self.skip_step
        norm, factor = self._norm_and_factor()

        # The step's one wait for the device: for this copy, after the update has been queued behind it.
        host_norm = runtime.memory.on_host(1, norm.dtype, pinned=True).view(())
        arrival = runtime.memory.copy(host_norm, norm)
        is_queued = may_update and self.update.can_cancel_on_device
        if is_queued:
            self._share(self.update.apply(factor))
        arrival.wait_on_host()
        self.overflow = not math.isfinite(host_norm)
        self.has_updated = may_update and not self.overflow
        if self.has_updated:
            if not is_queued:
                with self._given.running():
                    self._share(self.update.apply(factor))
            self.update.count_step()

        self.global_grad_norm = norm.new_full((), math.inf) if self.overflow else norm
        self.host_grad_norm = host_norm.new_full((), math.inf) if self.overflow else host_norm.clone()
        if may_update or self.overflow:
            self._adjust_loss_scale()
        self.overflow |= bool(self.skip_step)
        self.skip_step = False

    def _norm_and_factor(self) -> tuple[Tensor, Tensor]:
        """The gradients' unscaled norm, and the factor that unscales and clips them."""
        unscale = 1 / (self.loss_scaler.cur_scale * self.runtime.accumulation.pending_divisor())
        self.runtime.weights_will_change()
        norm = self.runtime.accumulated.norm().mul_(unscale)
        return norm, gradient_factor(norm, unscale, self.clip_grad)

    @torch.no_grad()
    def _factor_for_own_method(self) -> Tensor:
        """A method cannot be skipped like a step, as the next may undo its work. After an overflow it gets zeros."""
        norm, factor = self._norm_and_factor()
        self.global_grad_norm = norm
        self.overflow = not math.isfinite(norm)
        if not self.overflow:
            return factor
        for shard in self.shards:
            shard.gradient.write(shard.gradient.read().zero_())
        self._adjust_loss_scale()
        return torch.ones_like(factor)

    def _share(self, updated: Iterable[OptimizerShard]) -> None:
        self.runtime.share_updates(shard.bucket for shard in updated)

    def _adjust_loss_scale(self) -> None:
        if self.overflow:
            self.skips.on_overflow(self.runtime.grads.table.not_finite())
        else:
            self.loss_scaler.update_scale(False)

    def _trained(self) -> set[Parameter]:
        return {param for bucket in self._shard_of for param in bucket.params}

    def _add_shards(self, gradients: Sequence[Gradient]) -> None:
        for gradient in gradients:
            self._shard_of[gradient.bucket] = OptimizerShard(gradient, _master_dtype(gradient.bucket, self._dtypes))
            _trainers[gradient.bucket] = weakref.ref(self)
        self._members = Members(self.param_groups, self._trained())
        shards = list(self._shard_of.values())
        for shard in shards:
            shard.set_groups(self._members.group_of)
        self.update.add_shards(shards[len(self.shards) :])

    def _use_own_step(self) -> None:
        """A new group has an option that no kernel has. The optimizer goes on from the state that it shows."""
        self.update.after_move()
        for shard in self.shards:
            shard.state.clear()
        self.update = SliceUpdate(self._inner)

    def _shard_ranges(self) -> list[list[int]]:
        return [[shard.bucket.state_range.start, shard.bucket.state_range.stop] for shard in self.shards]

    def _close(self) -> None:
        self.skips.stop_tracing()
        self._given.close()
        self.update.close()
        self.shards.clear()
        self._shard_of.clear()


_trainers: weakref.WeakKeyDictionary[Bucket, weakref.ref[ShardedOptimizer]] = weakref.WeakKeyDictionary()


def trainer_of(bucket: Bucket) -> ShardedOptimizer | None:
    return _trainers[bucket]() if bucket in _trainers else None


def _master_dtype(bucket: Bucket, dtypes: OptimizerDtypes) -> torch.dtype:
    return bucket.dtype if bucket.dtype == dtypes.master else torch.promote_types(bucket.dtype, torch.float32)
