"""Logits that are computed only if user code reads them.

A training step with the fused loss needs no logits, but user code may still use `output.logits` for a metric or a
second loss. It gets a tensor that behaves like the real one, gradients included, and takes no memory until then.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend._torch_private import disabled_torch_function, make_wrapper_subclass, tree_map_only, version_of
from dsbackend.errors import UsageError
from dsbackend_kernels.operators import autocast_dtype, first_order

_SAMPLE_NUMEL = 2**18


def deferred_logits(
    hidden: Tensor, head: nn.Linear, softcap: float | None, loss: Tensor, loss_of: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The logits, and `loss` tied to them in the graph. `loss_of` gives that same loss from real logits."""
    weight, bias = head.weight, head.bias
    lazy = _LazyLinear(hidden.detach(), weight, bias, softcap, autocast_dtype(hidden) or hidden.dtype)
    logits = _Linear.apply(hidden, weight, bias, lazy)
    return logits, _Loss.apply(loss, logits, lazy, loss_of)


class _Snapshot:
    """Tells whether a tensor has changed, without a copy or a pass over all of it.

    torch's version counter misses what is written through `.data` or a flat buffer, as an optimizer's update is. Some
    columns of the values show that.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._version = version_of(tensor)
        self._shape = tensor.shape
        self._sample = self._columns().clone()

    def is_current(self) -> bool:
        if (version_of(self._tensor), self._tensor.shape) != (self._version, self._shape):
            return False
        columns = self._columns()
        return columns.dtype == self._sample.dtype and torch.allclose(columns, self._sample, 0, 0, equal_nan=True)

    def _columns(self) -> Tensor:
        return self._tensor.detach()[..., :: max(self._tensor.numel() // _SAMPLE_NUMEL, 1)]


class _LazyLinear:
    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, dtype: torch.dtype
    ) -> None:
        self.shape = (*hidden.shape[:-1], len(weight))
        self.dtype = dtype
        self.device = hidden.device
        self.softcap = softcap
        self.watched: Tensor | None = None  # The values, if user code wants to see the loss's gradient by them.
        self._inputs: tuple[Tensor, Tensor, Tensor | None] | None = (hidden, weight, bias)
        self._snapshots = [_Snapshot(tensor) for tensor in self._inputs if tensor is not None]
        self._values: Tensor | None = None

    def expire(self) -> None:
        self._inputs = None
        self._snapshots = []

    def values(self) -> Tensor:
        if self._values is None:
            self._values = self._compute()
        return self._values

    def watch(self) -> None:
        if self.watched is None:
            self.watched = self._compute()  # User code may change `values` in place.

    def _compute(self) -> Tensor:
        if self._inputs is None or not all(snapshot.is_current() for snapshot in self._snapshots):
            raise UsageError(
                "These logits were not kept: the fused linear_cross_entropy computes them only if they are read before "
                "backward, and before the output layer changes. Read them earlier, or set dsbackend.fused_kernels to a "
                "list without linear_cross_entropy."
            )
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = F.linear(*tree_map_only(Tensor, lambda tensor: tensor.to(self.dtype), self._inputs))
            return values if self.softcap is None else values.div_(self.softcap).tanh_().mul_(self.softcap)


class DeferredLogits(Tensor):
    """A placeholder that autograd sees as the logits. The first operation on it computes the values."""

    _lazy: _LazyLinear
    __torch_function__ = disabled_torch_function

    @staticmethod
    def __new__(cls, lazy: _LazyLinear) -> "DeferredLogits":
        tensor = make_wrapper_subclass(cls, lazy.shape, lazy.dtype, lazy.device)
        tensor._lazy = lazy
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.detach.default:  # The engine marks a model's outputs with it.
            return DeferredLogits(args[0]._lazy)
        args, kwargs = tree_map_only(cls, lambda logits: logits._lazy.values(), (args, kwargs or {}))
        return operation(*args, **kwargs)

    def detach(self) -> Tensor:
        """User code detaches logits to keep them. The engine does it too, but only within an autograd function."""
        if torch.is_grad_enabled():
            with suppress(UsageError):  # If it is too late, only a read is an error.
                return self._lazy.values().detach()
        return super().detach()

    # These want the loss's gradient, which otherwise bypasses the logits.

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        self._lazy.watch()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._lazy.watch()
        super().retain_grad()

    # These read memory without going through an operation.

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def tolist(self) -> Any:
        return self._lazy.values().tolist()

    def data_ptr(self) -> int:
        return self._lazy.values().data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.view_as(self).__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._lazy.values().__reduce_ex__(protocol)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, lazy: _LazyLinear) -> Tensor:
        logits = DeferredLogits(lazy)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, None if lazy.softcap is None else logits)
        ctx.softcap = lazy.softcap
        return logits

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        hidden, weight, logits = ctx.saved_tensors
        if logits is not None:
            grad = grad * (1 - (logits / ctx.softcap).square())
        rows = grad.reshape(-1, len(weight))
        needed = ctx.needs_input_grad
        grad_hidden = grad @ weight.to(grad.dtype) if needed[0] else None
        grad_weight = rows.T @ hidden.reshape(len(rows), -1).to(grad.dtype) if needed[1] else None
        return grad_hidden, grad_weight, rows.sum(0) if needed[2] else None, None


class _Loss(torch.autograd.Function):
    """The identity on the fused loss. Its gradient goes to the fused kernel, or to the logits if they are watched."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, lazy: _LazyLinear, loss_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.lazy = lazy
        ctx.loss_of = loss_of
        return loss.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.lazy.expire()  # From backward on, the weight may be released or updated at any time.
        if ctx.lazy.watched is None:
            return grad, None, None, None
        with torch.enable_grad():
            logits = ctx.lazy.watched.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.loss_of(logits), logits, grad), None, None
