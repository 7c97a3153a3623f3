"""Splitting backward in two, for the zero-bubble schedules.

Backward-input computes what the previous stage waits for. Linear layers only keep their inputs and output gradients
then, and the rest of the graph is freed. Backward-weight multiplies those later, straight into `grad`. It reads no
weights, so ZeRO stage 3 gathers nothing for it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from dsbackend._torch_private import version_of
from dsbackend.errors import UsageError
from dsbackend.parallel.linear import Deferral, DeferredProduct, as_matrix, plain_linear, set_deferral
from dsbackend.patching.experts import has_experts_interface
from dsbackend.patching.forwards import can_replace_forward, replace_forward, undo_patches

_OWNER = "deferred weight gradients"


class BackwardWeights:
    """Defers the weight gradients of linear layers, tensor-parallel or not, and of spread experts, in `collecting`."""

    def __init__(self, model: nn.Module, trained: Collection[Tensor]) -> None:
        self._model = model
        self._trained = list(trained)
        self._deferral = Deferral()
        self._layers = [module for module in model.modules() if _has_trained_weights(module, trained)]
        for layer in self._layers:
            set_deferral(layer, self._deferral)  # Only our own products read it.
            if type(layer).forward is nn.Linear.forward and can_replace_forward(layer, _OWNER):
                replace_forward(layer, _OWNER, plain_linear)

    def remove(self) -> None:
        undo_patches(self._model, _OWNER)
        while self._layers:
            set_deferral(self._layers.pop(), None)

    @contextmanager
    def collecting(self) -> Iterator[dict[Tensor, Callable[[], None]]]:
        """Run a backward-input within this. On exit the dict has, by weight, the function that adds its gradient."""
        adders: dict[Tensor, Callable[[], None]] = {}
        without_grad = [param for param in self._trained if param.grad is None]
        products = self._deferral.products = defaultdict(list)
        try:
            yield adders
        finally:
            self._deferral.products = None
        adders |= {weight: partial(_add_gradient, weight, uses) for weight, uses in products.items()}
        for param in without_grad:
            # Autograd may adopt a view of a gradient that we hold, and would then add into it.
            if param.grad is not None and not param.grad.is_sparse:
                param.grad.data = param.grad.clone()


def _has_trained_weights(module: nn.Module, trained: Collection[Tensor]) -> bool:
    params = dict(module.named_parameters(recurse=False))
    if has_experts_interface(module):
        return all(param in trained for param in params.values())
    return params.get("weight") in trained


@torch.no_grad()
def _add_gradient(param: Tensor, products: list[DeferredProduct]) -> None:
    while products:
        grad, inputs, versions, gradient = products.pop()
        if (version_of(grad), version_of(inputs)) != versions:
            raise UsageError(
                "The input of a linear layer, or the gradient of its output, was changed in place between the two "
                'halves of backward. Change a copy, or use the pipeline schedule "1f1b".'
            )
        total = param.grad
        is_dense = total is not None and not total.is_sparse
        if total is not None and is_dense and gradient is None and total.dtype == grad.dtype:
            total.addmm_(as_matrix(grad).t(), as_matrix(inputs))
            continue
        product = gradient(grad, inputs) if gradient else as_matrix(grad).t() @ as_matrix(inputs)
        if product is None:
            continue
        if total is not None and is_dense:  # The sum may be in a wider dtype than the weight.
            total.add_(product)
        else:
            product = product.to(param.dtype).contiguous()
            param.grad = product if total is None else product + total
