"""Splitting backward: linear layers put off the gradients of their weights, which is nearly all of that half.

The input half leaves each one's input and output gradient, and frees the rest of the graph. The weight half is then
plain matrix products that add straight into `grad`. It reads no weights, so ZeRO stage 3 gathers nothing for it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsbackend.errors import UsageError

# For one use of a weight: the gradient of the output, the input, and their versions.
Term = tuple[Tensor, Tensor, tuple[int, int]]


class BackwardWeights:
    """Takes over the `forward` of the model's plain `nn.Linear`s. Outside `collecting` they behave as before."""

    def __init__(self, model: nn.Module, trained: Collection[Tensor]) -> None:
        self.terms: dict[Tensor, list[Term]] | None = None  # Not thread-local: CUDA runs backward on another thread.
        self._linears: list[Any] = [
            module
            for module in model.modules()
            if type(module).forward is nn.Linear.forward
            and "forward" not in vars(module)
            and module._parameters.get("weight") in trained
        ]
        self._trained = list(trained)
        for linear in self._linears:
            linear.forward = partial(_forward, linear, self)

    def remove(self) -> None:
        while self._linears:
            del self._linears.pop().forward

    @contextmanager
    def collecting(self) -> Iterator[dict[Tensor, Callable[[], None]]]:
        """Wrap an input half. On exit the dict has, by weight, the function that adds its gradient."""
        adders: dict[Tensor, Callable[[], None]] = {}
        without_grad = [param for param in self._trained if param.grad is None]
        terms = self.terms = defaultdict(list)
        try:
            yield adders
        finally:
            self.terms = None
        adders |= {weight: partial(_add_gradient, weight, own) for weight, own in terms.items()}
        for param in without_grad:
            # Autograd may adopt a view of a gradient that we hold, and would then add into it.
            if param.grad is not None and not param.grad.is_sparse:
                param.grad.data = param.grad.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return BackwardWeights, (nn.Module(), ())  # A copy of the model puts nothing off.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, owner: Any) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.owner = owner
        return functional.linear(inputs, weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        halves, param = ctx.owner
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        weight_grad = None
        if needs_weight and halves.terms is not None:
            halves.terms[param].append((grad, inputs.detach(), (grad._version, inputs._version)))
        elif needs_weight:
            weight_grad = _rows(grad).t() @ _rows(inputs)
        return grad @ weight if needs_input else None, weight_grad, _rows(grad).sum(0) if needs_bias else None, None


def _forward(linear: nn.Linear, halves: BackwardWeights, input: Tensor) -> Tensor:
    param = linear.weight
    bias: Tensor | None = linear.bias
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or input.is_nested or input.is_sparse:
        return functional.linear(input, param, bias)
    weight: Tensor = param
    if torch.is_autocast_enabled(input.device.type) and param.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(input.device.type)
        input, weight, bias = input.to(dtype), param.to(dtype), bias if bias is None else bias.to(dtype)
    return _Linear.apply(input, weight, bias, (halves, param))


@torch.no_grad()
def _add_gradient(param: Tensor, terms: list[Term]) -> None:
    while terms:
        grad, inputs, versions = terms.pop()
        if (grad._version, inputs._version) != versions:
            raise UsageError(
                "The input of a linear layer, or the gradient of its output, was changed in place between the two "
                'halves of backward. Change a copy, or use the pipeline schedule "1f1b".'
            )
        left, right, total = _rows(grad).t(), _rows(inputs), param.grad
        if total is not None and total.dtype == grad.dtype and not total.is_sparse:
            total.addmm_(left, right)
        elif total is not None and not total.is_sparse:  # The sum may be wider than the weight.
            total.add_(left @ right)
        else:
            product = (left @ right).to(param.dtype)
            param.grad = product if total is None else product + total


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
