"""The optimizer that `initialize` returns: the program's own, applied to this rank's shards."""

import copy
import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.optim import LBFGS, Optimizer, SparseAdam

from dsbackend._torch_private import mark_as_stepped
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.log import logger
from dsbackend.optim.client_update import FullTensorUpdate, SliceUpdate
from dsbackend.optim.clipping import gradient_factor
from dsbackend.optim.nested import extra_state_dict, load_extra_state_dict
from dsbackend.optim.rules import is_elementwise, rule_for
from dsbackend.optim.shard import Shard, take_in_edits
from dsbackend.optim.update import KernelUpdate, Update
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.loss_scale import LossScaler
from dsbackend.zero.policy import OptimizerDtypes
from dsbackend.zero.runtime import Runtime

_MAX_GATHERS_IN_FLIGHT = 2


class DeepSpeedOptimizer:
    """What clients expect of `engine.optimizer`, even when there is nothing to train.

    TRL removes the hooks that it finds here while it generates. Ours stand aside by themselves then, so it finds none.
    """

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self.module, self.runtime = module, runtime
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        self.engine_reference: Callable[[], Any] = lambda: None  # A weak one, which `initialize` sets.

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """The engine's method. OpenRLHF calls it here."""
        self._engine().offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._engine().reload_states(non_blocking)

    def _engine(self) -> Any:
        if (engine := self.engine_reference()) is None:
            raise UsageError("This optimizer's engine is gone. Keep a reference to it while the optimizer is in use.")
        return engine

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        self.runtime.reinstall_hooks()


def group_of_each_parameter(optimizer: Optimizer) -> dict[Parameter, int]:
    """The parameters to train. What is frozen now stays frozen."""
    if isinstance(optimizer, LBFGS | SparseAdam):
        raise UnsupportedError(f"{type(optimizer).__name__} cannot step shards of dense, averaged gradients.")
    groups = enumerate(optimizer.param_groups)
    return {param: index for index, group in groups for param in group["params"] if param.requires_grad}


class ShardedOptimizer(DeepSpeedOptimizer, Optimizer):
    """`optimizer` is the one within. Their groups are the same dicts, so a scheduler may be bound to either."""

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        runtime: Runtime,
        loss_scaler: LossScaler,
        clip_grad: float,
        dtypes: OptimizerDtypes,
    ) -> None:
        super().__init__(module, runtime)
        # Lightning's wrappers inherit our properties and have an `optimizer` of their own, so those use `_inner`.
        self.optimizer = self._inner = optimizer
        self.loss_scaler, self.clip_grad = loss_scaler, clip_grad
        self.overflow = False
        self.has_updated = False  # Whether the last step had gradients, and they were finite.
        self.global_grad_norm: Tensor | None = None  # Of the last step, before clipping; on the device.
        self.host_grad_norm: Tensor | None = None  # The same, for logs, which must not wait for the device.
        Optimizer.__setstate__(self, {})  # torch's step hooks, without new groups.

        groups = group_of_each_parameter(optimizer)
        self._params = [list(group["params"]) for group in optimizer.param_groups]
        self._frozen = [param for params in self._params for param in params if param not in groups]
        self.shards = [
            Shard(gradient, [groups[param] for param in gradient.bucket.params], _master_dtype(gradient.bucket, dtypes))
            for gradient in runtime.gradients
            if gradient.bucket.params[0] in groups
        ]
        self.update = _choose_update(optimizer, self.shards, dtypes)
        for shard in self.shards:
            _trainers[shard.bucket] = weakref.ref(self)
        self._shard_of = {shard.bucket: shard for shard in self.shards}
        self._loading = None
        if not self.update.makes_own_state:
            self._loading = optimizer.register_load_state_dict_post_hook(_weakly(self._after_inner_load))
        runtime.call_on_close(self._close)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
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
    def cur_scale(self) -> float:
        return self.loss_scaler.cur_scale

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_inner" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients so far and clear them. A gradient that is not finite skips the update, on every rank."""
        with torch.enable_grad():
            loss = closure() if closure else None
        runtime = self.runtime
        has_gradients = runtime.prepare_step()
        self._check_unchanged()
        unscale = 1 / (self.loss_scaler.cur_scale * runtime.accumulation.pending_divisor())
        runtime.weights_will_change()
        norm = runtime.gradient_norm().mul_(unscale)
        factor = gradient_factor(norm, unscale, self.clip_grad)

        # The step's one wait for the device: for this copy, after the update has been queued behind it.
        host_norm = runtime.memory.on_host(1, norm.dtype, pinned=True).view(())
        arrival = runtime.memory.copy(host_norm, norm)
        is_queued = has_gradients and self.update.can_cancel_on_device
        if is_queued:
            self._apply(factor)
        arrival.wait_on_host()
        self.overflow = not math.isfinite(host_norm)
        self.has_updated = has_gradients and not self.overflow
        if self.has_updated:
            if not is_queued:
                self._apply(factor)
            self.update.count_step()

        self.global_grad_norm = norm.new_full((), math.inf) if self.overflow else norm
        self.host_grad_norm = host_norm.new_full((), math.inf) if self.overflow else host_norm.clone()
        mark_as_stepped(self._inner)
        torch.clear_autocast_cache()  # An autocast around the training loop would go on using the old weights.
        runtime.discard_gradients()
        if has_gradients:
            self._adjust_loss_scale()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients so far, unless the engine's `step` has counted them towards a coming update."""
        self.runtime.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError(_FIXED.format("Parameter groups cannot be added"))

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state, in torch's form. `save_checkpoint` writes a form that loads on any layout."""
        numbers = {param: number for number, param in enumerate(p for params in self._params for p in params)}
        state: dict[int, Any] = {}
        masters = []
        take_in_edits(self.shards)
        for shard in self.shards:
            with self.update.opened_state(shard) as states, shard.opened_master() as master:
                state |= {numbers[param]: dict(own) for param, own in zip(shard.bucket.params, states, strict=True)}
                masters.append(master if shard.has_master else None)
        groups = zip(self.param_groups, self._params, strict=True)
        return {
            "state": state,
            "param_groups": [{**group, "params": [numbers[param] for param in params]} for group, params in groups],
            "extra": extra_state_dict(self._inner, left_out=()),
            "masters": masters,
            "shard": self._shard_ranges(),
            "loss_scaler": self.loss_scaler.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave on this rank, or the whole state of a plain torch optimizer."""
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != list(map(len, self._params)) or state_dict.get("shard") not in (None, self._shard_ranges()):
            raise UsageError(
                "This optimizer state was saved for other parameter groups, or by another rank or layout. Use "
                "save_checkpoint and load_checkpoint to move between layouts."
            )
        if state_dict.get("extra") is not None:
            load_extra_state_dict(self._inner, copy.deepcopy(state_dict["extra"]))
        by_param: dict[Tensor, Any] = {}
        for group, saved, params in zip(self.param_groups, state_dict["param_groups"], self._params, strict=True):
            group.update(copy.deepcopy({key: value for key, value in saved.items() if key != "params"}))
            by_param |= {
                p: state_dict["state"].get(number, {}) for p, number in zip(params, saved["params"], strict=True)
            }
        self.update.load(by_param)
        for shard, saved in zip(self.shards, state_dict.get("masters", ()), strict=False):
            if saved is not None:
                with shard.opened_master(write=True) as master:
                    master.copy_(saved)
                shard.bucket.was_edited = True  # Where the model's weights are not these rounded, they win.
        self.loss_scaler.load_state_dict(state_dict.get("loss_scaler", {}))

    def shard_of(self, bucket: Bucket) -> Shard | None:
        return self._shard_of.get(bucket)

    def _shard_ranges(self) -> list[list[int]]:
        return [[shard.bucket.state_range.start, shard.bucket.state_range.stop] for shard in self.shards]

    def _apply(self, factor: Tensor) -> None:
        # Each bucket's new weights travel while the next is updated.
        waits: deque[Callable[[], None]] = deque()
        for shard in self.update.apply(factor):
            waits.append(shard.bucket.share_update())
            if len(waits) > _MAX_GATHERS_IN_FLIGHT:
                waits.popleft()()
        for wait in waits:
            wait()

    def _check_unchanged(self) -> None:
        if len(self.param_groups) != len(self._params):
            raise UsageError(_FIXED.format("A parameter group has been added or removed"))
        for param in self._frozen:
            if param.grad is not None:
                name = next((name for name, other in self.module.named_parameters() if other is param), "a parameter")
                raise UsageError(_FIXED.format(f"{name} has been unfrozen"))

    def _adjust_loss_scale(self) -> None:
        scaler, tried = self.loss_scaler, self.loss_scaler.cur_scale
        scaler.update_scale(self.overflow)
        if self.overflow and self.runtime.mesh.world.rank == 0:
            scales = f" The loss scale was {tried:g}, and is now {scaler.cur_scale:g}." if scaler.dynamic else ""
            logger.warning(f"The gradients are not finite (overflow), so this step is skipped.{scales}")

    def _after_inner_load(self) -> None:
        """`load_state_dict` on the optimizer within replaces the state that we show there."""
        self.update.load(dict(self._inner.state))
        self.update.after_move()

    def _close(self) -> None:
        if self._loading:
            self._loading.remove()
        self.update.close()
        self.shards.clear()
        self._shard_of.clear()


_trainers: weakref.WeakKeyDictionary[Bucket, weakref.ref[ShardedOptimizer]] = weakref.WeakKeyDictionary()


def trainer_of(bucket: Bucket) -> ShardedOptimizer | None:
    return _trainers[bucket]() if bucket in _trainers else None


_FIXED = "{} after `initialize`, which fixes what is trained. Call `initialize` again with a new optimizer."


def _weakly(method: Callable[[], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)

    def hook(_optimizer: Optimizer) -> None:
        if alive := reference():
            alive()

    return hook


def _master_dtype(bucket: Bucket, dtypes: OptimizerDtypes) -> torch.dtype:
    return bucket.dtype if bucket.dtype == dtypes.master else torch.promote_types(bucket.dtype, torch.float32)


def _choose_update(optimizer: Optimizer, shards: list[Shard], dtypes: OptimizerDtypes) -> Update:
    name = type(optimizer).__name__
    if rule := rule_for(optimizer):
        return KernelUpdate(optimizer, shards, rule, dtypes.state)
    if dtypes.master:
        raise UnsupportedError(f"16-bit master weights need Adam, AdamW, Lion, Adagrad or SGD, and not {name}.")
    if is_elementwise(optimizer):
        return SliceUpdate(optimizer, shards)
    if any(shard.gradient.spec.shards for shard in shards):
        raise UnsupportedError(f"{name} may need whole tensors, which tensor parallelism cuts. Use Adam, for example.")
    if all(shard.bucket.sharding.num_shards == 1 for shard in shards):
        return SliceUpdate(optimizer, shards)
    is_known = type(optimizer).__module__.startswith(("torch.", "dsbackend."))
    if not is_known and not shards[0].bucket.sharding.shard_index:
        logger.warning(
            f"{name} gets whole tensors, but each rank only some of them. An optimizer that keeps statistics over all "
            "parameters together needs ZeRO stage 0."
        )
    return FullTensorUpdate(optimizer, shards)
