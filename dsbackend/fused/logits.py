"""Logits that are computed only if the program reads them.

A training step with the fused loss needs no logits, but a program may still use `output.logits` for a metric or a
second loss. It gets a tensor that behaves like the real one, gradients included, and takes no memory until then.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dsbackend.errors import UsageError
from dsbackend_kernels.operators import autocast_dtype, first_order


def deferred_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, loss: Tensor) -> Tensor:
    recipe = _Recipe(hidden.detach(), weight, bias, softcap, autocast_dtype(hidden) or hidden.dtype)
    if loss.requires_grad:
        loss.register_hook(recipe.expire)  # From backward on, the weight may be released or updated at any time.
    return _Linear.apply(hidden, weight, bias, recipe)


class _Recipe:
    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, dtype: torch.dtype
    ) -> None:
        self.shape, self.dtype, self.device = (*hidden.shape[:-1], len(weight)), dtype, hidden.device
        self.softcap = softcap
        self._inputs: tuple[Tensor, Tensor, Tensor | None] | None = (hidden, weight, bias)
        self._values: Tensor | None = None

    def expire(self, _grad: Tensor) -> None:
        self._inputs = None

    def values(self) -> Tensor:
        if self._values is not None:
            return self._values
        if self._inputs is None or self._inputs[1].numel() == 0:
            raise UsageError(
                "These logits were not kept: the fused linear_cross_entropy computes them only if they are read before "
                "backward. Read them earlier, or set dsbackend.fused_kernels to a list without linear_cross_entropy."
            )
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = F.linear(*tree_map_only(Tensor, lambda tensor: tensor.to(self.dtype), self._inputs))
            self._values = values if self.softcap is None else values.div_(self.softcap).tanh_().mul_(self.softcap)
        return self._values


class DeferredLogits(Tensor):
    """Stands in below autograd: the first operation on it, other than `detach`, computes the values."""

    _recipe: _Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, recipe: _Recipe) -> "DeferredLogits":
        tensor = Tensor._make_wrapper_subclass(cls, recipe.shape, dtype=recipe.dtype, device=recipe.device)
        tensor._recipe = recipe
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.detach.default:  # The engine marks a model's outputs with it.
            return DeferredLogits(args[0]._recipe)
        args, kwargs = tree_map_only(cls, lambda logits: logits._recipe.values(), (args, kwargs or {}))
        return operation(*args, **kwargs)

    # These read memory without going through an operation.

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def tolist(self) -> Any:
        return self._recipe.values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._recipe.values().__reduce_ex__(protocol)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: _Recipe) -> Tensor:
        logits = DeferredLogits(recipe)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, None if recipe.softcap is None else logits)
        ctx.softcap = recipe.softcap
        return logits

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        hidden, weight, logits = ctx.saved_tensors
        if logits is not None:
            grad = grad * (1 - (logits / ctx.softcap).square())
        rows, needed = grad.reshape(-1, len(weight)), ctx.needs_input_grad
        grad_hidden = grad @ weight.to(grad.dtype) if needed[0] else None
        grad_weight = rows.T @ hidden.reshape(len(rows), -1).to(grad.dtype) if needed[1] else None
        return grad_hidden, grad_weight, rows.sum(0) if needed[2] else None, None
