"""The product of a linear layer, for every feature that changes it.

Column-parallel layers, row-parallel layers and deferred weight gradients all need their own backward of one product.
With one autograd function that takes each as an option, they combine: a pipeline defers the weight gradients of
tensor-parallel layers as it does those of plain ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend._torch_private import gradient_hooks, version_of
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.patching.forwards import is_skippable

_DEFERRAL = "_ds_deferral"


class DeferredProduct(NamedTuple):
    """One use of a weight, whose gradient is `grad_output.T @ input`."""

    grad_output: Tensor
    input: Tensor
    versions: tuple[int, int]  # Of those two, to notice a later change in place.


class Deferral:
    """While `products` is not None, backward adds to it in place of computing the weight's gradient."""

    def __init__(self) -> None:
        # This is not thread-local, because autograd runs a device's backward on another thread.
        self.products: dict[Tensor, list[DeferredProduct]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferral, ()  # A copy of the model defers nothing.


def set_deferral(layer: nn.Module, deferral: Deferral | None) -> None:
    vars(layer)[_DEFERRAL] = deferral


def plain_linear(layer: Any, input: Tensor) -> Tensor:
    """The forward of `nn.Linear`."""
    return _product(layer, input, layer.bias)


def column_linear(layer: Any, x: Tensor, group: Group, sequence_dim: int | None = None) -> Tensor:
    """This rank's outputs, for an input that is replicated, or sharded along `sequence_dim`."""
    if torch.compiler.is_compiling():
        return F.linear(_column_input(x, group, sequence_dim), layer.weight, layer.bias)
    return _product(layer, x, layer.bias, group, sequence_dim)


def row_linear(
    layer: Any,
    x: Tensor,
    group: Group,
    sequence_dim: int | None = None,
    input_sizes: Sequence[int] | None = None,
    is_transposed: bool = False,
) -> Tensor:
    """The sum of the ranks' products, replicated or sharded along `sequence_dim`.

    `x` is this rank's shard of the features. With `input_sizes` it has all of them, and is split first.
    """
    if input_sizes:
        x = collectives.split_along(x, -1, group, input_sizes)
    output = reduce_terms(x @ layer.weight if is_transposed else _product(layer, x, None), group, sequence_dim)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def reduce_terms(terms: Tensor, group: Group, sequence_dim: int | None) -> Tensor:
    """Sum the ranks' partial results. It may overwrite `terms`."""
    if sequence_dim is None:
        return collectives.sum_over(terms, group, in_place=True)
    return collectives.sum_and_split(terms, sequence_dim, group)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _column_input(x: Tensor, group: Group, sequence_dim: int | None) -> Tensor:
    if sequence_dim is None:
        return collectives.copy_to(x, group)
    return collectives.gather_for_own_use(x, sequence_dim, group)


def _can_bypass_autograd(param: Tensor) -> bool:
    """A user's hook on a weight, such as a gradient mask, would not see a gradient that is added later."""
    return all(map(is_skippable, gradient_hooks(param)))


class _Options(NamedTuple):
    group: Group | None  # Over which the outputs are sharded.
    sequence_dim: int | None
    deferral: Deferral | None
    param: Tensor  # The weight before autocast.


def _product(
    layer: Any, x: Tensor, bias: Tensor | None, group: Group | None = None, sequence_dim: int | None = None
) -> Tensor:
    weight = layer.weight
    can_defer = not torch.compiler.is_compiling() and torch.is_grad_enabled() and not (x.is_nested or x.is_sparse)
    deferral = vars(layer).get(_DEFERRAL) if can_defer else None
    if group is None and deferral is None:
        return F.linear(x, weight, bias)
    options = _Options(group, sequence_dim, deferral, weight)
    if torch.is_autocast_enabled(x.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Linear.apply(x, weight, bias, options)


class _Linear(torch.autograd.Function):
    """In a column layer, the input's gradient is reduced while the weight's is computed.

    Of a sharded sequence only the local shard is saved, and backward gathers it again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        if options.group and options.sequence_dim is not None:
            x = collectives.all_gather(x, options.sequence_dim, options.group)
        return F.linear(x, weight, bias).detach()  # A view would forbid in-place operations on it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        group, sequence_dim, deferral, param = ctx.options
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        if group and needs_weight and (sequence_dim is not None or torch.is_grad_enabled()):
            x = _column_input(x, group, sequence_dim)

        grad_x = grad @ weight if needs_x else None
        pending = None
        if group and grad_x is not None:
            if torch.is_grad_enabled():  # With create_graph, the reduction must be part of the graph.
                grad_x = reduce_terms(grad_x, group, sequence_dim)
            elif sequence_dim is None:
                pending = collectives.start_all_reduce(grad_x, group)
            else:
                pending = collectives.start_reduce_scatter(grad_x, sequence_dim, group)

        grad_weight = None
        if needs_weight and deferral and deferral.products is not None and _can_bypass_autograd(param):
            deferral.products[param].append(DeferredProduct(grad, x.detach(), (version_of(grad), version_of(x))))
        elif needs_weight:
            grad_weight = as_matrix(grad).T @ as_matrix(x)
        grad_bias = as_matrix(grad).sum(0) if needs_bias else None
        return pending.wait() if pending else grad_x, grad_weight, grad_bias, None
