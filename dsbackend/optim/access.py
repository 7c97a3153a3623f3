"""`safe_get_*` and `safe_set_*`: a parameter's master, gradient and optimizer state, however they are sharded.

Every rank calls the `full` functions. The `local` ones need no other rank, and act on this rank's flat range of the
parameter, which may be empty. Gradients are there between `backward` and `step`, and carry the fp16 loss scale.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend.distributed import control
from dsbackend.errors import UsageError
from dsbackend.optim.shard import OptimizerShard
from dsbackend.optim.sharded import ShardedOptimizer, trainer_of
from dsbackend.sharding.layout import Span
from dsbackend.zero.bucket import sharded_slot_of, slot_of
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.param_grads import ParamGrads
from dsbackend_kernels.operators import widened


class _Trained(NamedTuple):
    optimizer: ShardedOptimizer
    shard: OptimizerShard
    position: int

    @property
    def span(self) -> Span:
        return self.shard.span(self.position)

    @property
    def state_span(self) -> Span:
        return self.optimizer.update.span(self.shard, self.position)

    @property
    def gradient_is_local(self) -> bool:
        return self.optimizer.runtime.accumulated.has_unreduced or self.shard.gradient.is_exposed_as_grad

    @property
    def grads(self) -> ParamGrads:
        return self.optimizer.runtime.grads

    @property
    def index_in_grads(self) -> int:
        return self.grads.index_of(self.shard.gradient, self.position)

    def assemble(self, local: Tensor, span: Span, is_replicated: bool = False) -> Tensor:
        bucket = self.shard.bucket
        dtype = torch.promote_types(bucket.dtype, torch.float32)
        full = torch.zeros(bucket.layout.shapes[self.position], dtype=dtype, device=bucket.memory.device)
        full.view(-1)[span.start : span.stop] = local
        if bucket.sharding.splits_state and not is_replicated:
            for group in filter(None, (bucket.sharding.weights, bucket.sharding.replicas)):
                control.checked_barrier(
                    group, call := self.optimizer.runtime.qualified(f"a safe_get_full call on {bucket.label}")
                )
                group.all_reduce(full, call).wait()
        return full

    def cut(self, full: Tensor, span: Span) -> Tensor:
        if full.shape != (shape := self.shard.bucket.layout.shapes[self.position]):
            raise UsageError(f"The value has shape {list(full.shape)}, but the parameter has {list(shape)}.")
        return full.detach().reshape(-1)[span.start : span.stop]


def _find(param: Tensor) -> _Trained | None:
    slot = slot_of(param)
    optimizer = trainer_of(slot.bucket) if slot else None
    shard = optimizer.shard_of(slot.bucket) if slot and optimizer else None
    return _Trained(optimizer, shard, slot.position) if slot and optimizer and shard else None


def _require(param: Tensor) -> _Trained:
    if trained := _find(param):
        return trained
    raise UsageError("No live engine trains this parameter, so it has no master, gradient or optimizer state.")


@torch.no_grad()
def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    """Read this rank's range of the master weights.

    Args:
        param: A parameter that an engine trains.

    Returns:
        A flat copy, in fp32 or wider.
    """
    trained = _require(param)
    trained.shard.take_in_edits(trained.span.in_shard)
    with trained.shard.opened_master() as master:
        return master[trained.span.in_shard].to(
            param.device, torch.promote_types(master.dtype, torch.float32), copy=True
        )


@torch.no_grad()
def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    """Gather the master weights.

    Args:
        param: Any parameter. One that is not trained has no master, and gives its own values.

    Returns:
        A copy in the parameter's full shape, in fp32 or wider.
    """
    if trained := _find(param):
        return trained.assemble(safe_get_local_fp32_param(param), trained.span)
    with GatheredParameters(param):
        return param.to(torch.promote_types(param.dtype, torch.float32), copy=True)


@torch.no_grad()
def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set this rank's range of the master and the weights. Only at stage 3, where no other rank has a copy of it.

    Args:
        param: A parameter that an engine trains.
        value: The new values of that range.
    """
    trained = _require(param)
    if not sharded_slot_of(param) or len(trained.shard.bucket.sharding.groups) > 1:
        raise UsageError("Other ranks hold copies of these weights. Use safe_set_full_fp32_param.")
    trained.optimizer.runtime.weights_will_change()
    trained.shard.take_in_edits()
    with trained.shard.opened_master(write=True) as master:
        master[trained.span.in_shard] = value.reshape(-1)
    trained.shard.copy_master_to_weights()


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master, and the model's weights with it.

    Args:
        param: Any parameter.
        value: A tensor of the parameter's full shape, the same on every rank.
    """
    if trained := _find(param):
        trained.shard.bucket.notice_edits()
        with trained.shard.opened_master(write=True) as master:
            master[trained.span.in_shard] = trained.cut(value, trained.span)
        trained.shard.bucket.write(trained.position, value)
        return
    with GatheredParameters(param, modifier_rank=0):
        param.copy_(value)


@torch.no_grad()
def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    """Read this rank's range of an elementwise optimizer state.

    Args:
        param: A parameter that an engine trains.
        optim_state_key: The name of the state, such as "exp_avg".

    Returns:
        A flat copy.
    """
    trained = _require(param)
    with trained.optimizer.update.opened_state(trained.shard) as states:
        return _elementwise(trained, states, optim_state_key).flatten().to(param.device, copy=True)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Gather an elementwise optimizer state.

    Args:
        param: A parameter that an engine trains.
        optim_state_key: The name of the state, such as "exp_avg".

    Returns:
        A copy in the parameter's full shape, or None if no engine trains the parameter.
    """
    trained = _find(param)
    if trained is None:
        return None
    local = _checked_on_all(trained, param, optim_state_key)
    return trained.assemble(local, trained.state_span, trained.optimizer.update.is_state_replicated)


@torch.no_grad()
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Set this rank's range of an elementwise optimizer state.

    Args:
        param: A parameter that an engine trains.
        value: The new values of that range.
        optim_state_key: The name of the state, such as "exp_avg".
    """
    trained = _require(param)
    with trained.optimizer.update.opened_state(trained.shard, write=True) as states:
        own = _elementwise(trained, states, optim_state_key)
        own.copy_(value.reshape(own.shape))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Set an elementwise optimizer state.

    Args:
        param: A parameter that an engine trains.
        value: A tensor of the parameter's full shape, the same on every rank.
        optim_state_key: The name of the state, such as "exp_avg".
    """
    trained = _require(param)
    _checked_on_all(trained, param, optim_state_key)
    safe_set_local_optimizer_state(param, trained.cut(value, trained.state_span), optim_state_key)


@torch.no_grad()
def safe_get_local_grad(param: Tensor) -> Tensor:
    """Read this rank's range of the reduced gradient.

    Args:
        param: A parameter that an engine trains.

    Returns:
        A flat copy, in fp32 or wider.
    """
    trained = _require(param)
    return trained.grads.read_current(trained.index_in_grads) * trained.optimizer.cur_scale


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Gather the gradient.

    Args:
        param: A parameter that an engine trains.

    Returns:
        The mean over the ranks. At stages 0 and 1 it is this rank's own until the last micro-batch.
    """
    trained = _find(param)
    if trained is None or trained.gradient_is_local:
        return param.grad
    return trained.assemble(safe_get_local_grad(param), trained.span)


@torch.no_grad()
def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Set this rank's range of the reduced gradient.

    Args:
        param: A parameter that an engine trains.
        value: The new values of that range.
    """
    trained = _require(param)
    trained.grads.replace(trained.index_in_grads, widened(value.reshape(-1)) / trained.optimizer.cur_scale)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Set the gradient.

    Args:
        param: A parameter that an engine trains.
        value: A tensor of the parameter's full shape, the same on every rank.
    """
    trained = _require(param)
    if trained.gradient_is_local:
        param.grad = value.detach().to(param, copy=True)
    else:
        safe_set_local_grad(param, trained.cut(value, trained.span))
        trained.grads.measure([trained.index_in_grads])


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Change the gradients of several parameters.

    Args:
        param_list: The parameters.
        update_func: Takes a full gradient and its parameter, and returns the new gradient.
    """
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


def _elementwise(trained: _Trained, states: list[dict[str, Tensor]], key: str) -> Tensor:
    state = states[trained.position]
    shape = trained.optimizer.update.state_shape(trained.shard, trained.position)
    keys = [name for name, value in state.items() if name != "step" and getattr(value, "shape", None) == shape]
    if key in keys:
        return state[key]
    if not trained.state_span.numel:
        return torch.empty(0)
    raise UsageError(f"The optimizer has no elementwise state {key!r} for this parameter. It has {keys}.")


def _checked_on_all(trained: _Trained, param: Tensor, key: str) -> Tensor:
    """The local state. Only the ranks that hold some can tell that the key is wrong, so they tell the others."""
    with control.fail_together(trained.optimizer.runtime.mesh.data, f"read the optimizer state {key!r}", UsageError):
        return safe_get_local_optimizer_state(param, key)
