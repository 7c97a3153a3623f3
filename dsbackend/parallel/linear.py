"""The product of a linear layer, for every feature that changes it.

Tensor parallelism, deferred weight gradients and narrow formats all need their own backward of one product. With one
autograd function that takes each as an option, they combine: a pipeline defers the weight gradients of tensor-parallel
layers as it does those of plain ones.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend._torch_private import gradient_hooks, version_of
from dsbackend.parallel.collectives import Pending
from dsbackend.parallel.exchange import (
    Exchange,
    gather_and_multiply,
    gather_multiply_and_reduce,
    multiply_and_reduce,
    start_gather,
    start_reduce,
)
from dsbackend.patching.forwards import is_skippable

_DEFERRAL = "_ds_deferral"
_PRODUCT = "_ds_product"
_CHUNKS = "_ds_num_chunks"


class LocalProduct:
    """The three matrix products that a rank computes for a layer. The weight's shape is (outputs, inputs)."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """It must be differentiable, because plain and compiled layers leave the other two to autograd."""
        return F.linear(x, weight, bias)

    def grad_input(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        return as_matrix(grad).T @ as_matrix(x)


_PLAIN = LocalProduct()

# From the output's gradient and the input. It gives None if a later call is to give this term too.
WeightGradient = Callable[[Tensor, Tensor], Tensor | None]


class DeferredProduct(NamedTuple):
    """One use of a weight, whose gradient is `grad_output.T @ input`."""

    grad_output: Tensor
    input: Tensor
    versions: tuple[int, int]  # Of those two, to notice a later change in place.
    gradient: WeightGradient | None  # If it is no plain product.


class Deferral:
    """While `products` is not None, backward adds to it in place of computing the weight's gradient."""

    def __init__(self) -> None:
        # This is not thread-local, because autograd runs a device's backward on another thread.
        self.products: dict[Tensor, list[DeferredProduct]] | None = None

    def defer(self, param: Tensor, grad: Tensor, x: Tensor, gradient: WeightGradient | None) -> bool:
        """Returns False if backward must compute the gradient now."""
        # A user's hook on a weight, such as a gradient mask, would not see a gradient that is added later.
        if self.products is None or not all(map(is_skippable, gradient_hooks(param))):
            return False
        self.products[param].append(DeferredProduct(grad, x.detach(), (version_of(grad), version_of(x)), gradient))
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferral, ()  # A copy of the model defers nothing.


class Exchanges(NamedTuple):
    """The collectives around a product. A column layer has `inputs`, a row layer `outputs`, and one on a grid both."""

    inputs: Exchange | None = None  # The ranks that have other output features.
    outputs: Exchange | None = None  # Those that have other input features.
    weights: Exchange | None = None  # Those that have other tokens, if they shard the weight.


_LOCAL = Exchanges()


def set_deferral(layer: nn.Module, deferral: Deferral | None) -> None:
    vars(layer)[_DEFERRAL] = deferral


def deferral_of(layer: nn.Module) -> Deferral | None:
    return vars(layer).get(_DEFERRAL)


def product_of(layer: nn.Module) -> LocalProduct | None:
    """None for plain products."""
    return vars(layer).get(_PRODUCT)


def set_product(layer: nn.Module, product: LocalProduct) -> None:
    vars(layer)[_PRODUCT] = product


def set_num_chunks(layer: nn.Module, count: int) -> None:
    """Have a parallel layer multiply its tokens in so many chunks, each while another travels."""
    vars(layer)[_CHUNKS] = count


def plain_linear(layer: nn.Module, input: Tensor) -> Tensor:
    """The forward of `nn.Linear`."""
    return linear(layer, input, bias_of(layer))


def linear(
    layer: nn.Module, x: Tensor, bias: Tensor | None, exchanges: Exchanges = _LOCAL, is_transposed: bool = False
) -> Tensor:
    """The layer's output. `bias` is added to the sum of the ranks' terms."""
    inner_bias = None if exchanges.outputs else bias
    _, (output,) = _products([layer], x, [inner_bias], exchanges, is_transposed, returns_input=False)
    return output if bias is None or inner_bias is not None else output + bias.to(output.dtype)


def column_linears(
    layers: Sequence[nn.Module], x: Tensor, inputs: Exchange, is_transposed: bool
) -> tuple[Tensor, list[Tensor]]:
    """`inputs.gather(x)`, and the outputs of several column layers, which share its collectives."""
    biases = [bias_of(layer) for layer in layers]
    return _products(layers, x, biases, Exchanges(inputs), is_transposed, returns_input=True)


def bias_of(layer: nn.Module) -> Tensor | None:
    return cast(Tensor | None, layer.bias)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Use(NamedTuple):
    """What one layer's product needs besides its tensors."""

    product: LocalProduct
    deferral: Deferral | None
    param: Tensor  # The weight before autocast.


class _Options(NamedTuple):
    uses: list[_Use]
    exchanges: Exchanges
    is_transposed: bool  # Whether the weights are stored as (inputs, outputs).
    num_chunks: int


def _products(
    layers: Sequence[nn.Module],
    x: Tensor,
    biases: list[Tensor | None],
    exchanges: Exchanges,
    is_transposed: bool,
    returns_input: bool,
) -> tuple[Tensor, list[Tensor]]:
    weights = [cast(Tensor, layer.weight) for layer in layers]
    if torch.compiler.is_compiling() or x.is_nested or x.is_sparse or not layers:
        products = [getattr(layer, _PRODUCT, _PLAIN) for layer in layers]
        return _by_autograd(products, x, weights, biases, exchanges, is_transposed)
    uses = [
        _Use(product_of(layer) or _PLAIN, deferral_of(layer), weight)
        for layer, weight in zip(layers, weights, strict=True)
    ]
    if exchanges == _LOCAL and not (torch.is_grad_enabled() and uses[0].deferral):
        return _by_autograd([use.product for use in uses], x, weights, biases, exchanges, is_transposed)
    if torch.is_autocast_enabled(x.device.type) and weights[0].dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x if returns_input else x.to(dtype)
        weights = [weight.to(dtype) for weight in weights]
        biases = [None if bias is None else bias.to(dtype) for bias in biases]
    options = _Options(uses, exchanges, is_transposed, vars(layers[0]).get(_CHUNKS, 1))
    gathered, *outputs = _Linear.apply(options, x, *weights, *biases)
    return gathered, outputs


def _by_autograd(
    products: list[LocalProduct],
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    exchanges: Exchanges,
    is_transposed: bool,
) -> tuple[Tensor, list[Tensor]]:
    """What `_Linear` computes, in operations that the compiler can trace."""
    x = x if exchanges.inputs is None else exchanges.inputs.gather(x)
    outputs = []
    for product, weight, bias in zip(products, weights, biases, strict=True):
        full = weight if exchanges.weights is None else exchanges.weights.gather(weight)
        terms = product(x, full.T if is_transposed else full, bias)
        outputs.append(terms if exchanges.outputs is None else exchanges.outputs.reduce(terms))
    return x, outputs


class _Linear(torch.autograd.Function):
    """The products of one input with one weight or, if no outputs are exchanged, with several.

    Only shards are saved. Backward gathers the input again while it computes the input's gradient, and reduces that
    while it computes the weights'.
    """

    @staticmethod
    def forward(ctx: Any, options: _Options, x: Tensor, *params: Tensor) -> tuple[Tensor, ...]:
        exchanges, count = options.exchanges, len(options.uses)
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2 : 2 + count]) else None, *params[:count])
        weights = _full_weights(params[:count], options)

        def multiply(tokens: Tensor) -> list[Tensor]:
            parts = zip(options.uses, weights, params[count:], strict=True)
            return [use.product(tokens, weight, bias) for use, weight, bias in parts]

        if exchanges.outputs:
            outputs = [gather_multiply_and_reduce(x, exchanges.inputs, multiply, exchanges.outputs, options.num_chunks)]
        else:
            x, outputs = gather_and_multiply(x, exchanges.inputs, multiply, options.num_chunks)
        results = tuple(tensor.detach() for tensor in (x, *outputs))  # A view would forbid in-place operations on it.
        needs_x, *needs = ctx.needs_input_grad[1:]
        if not needs_x:
            is_trained = [False, *(needs[index] or needs[count + index] for index in range(count))]
            ctx.mark_non_differentiable(*(each for each, keep in zip(results, is_trained, strict=True) if not keep))
        return results

    @staticmethod
    def backward(ctx: Any, grad_gathered: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        options: _Options = ctx.options
        exchanges, count = options.exchanges, len(options.uses)
        x, *shards = ctx.saved_tensors
        needs_x, *needs = ctx.needs_input_grad[1:]
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        weights = _full_weights(shards, options) if needs_x else []
        gathering = start_gather(x.to(shards[0].dtype), exchanges.inputs) if x is not None and given else None

        def multiply(*tokens: Tensor) -> list[Tensor]:
            """This rank's term of the input's gradient, from the layers' gradients and then the gathered input's."""
            if not needs_x:
                return []
            parts = zip(given, tokens, strict=False)
            terms = [options.uses[index].product.grad_input(grad, weights[index]) for index, grad in parts]
            # The reduction may overwrite the sum, so that must not be a gradient which we were given.
            return [reduce(Tensor.add_, [*terms, *tokens[len(terms) :]]) if terms else tokens[0].clone()]

        num_chunks = options.num_chunks if needs_x and not torch.is_grad_enabled() else 1
        reducing = None
        if exchanges.outputs and given:
            given[0], terms = gather_and_multiply(given[0], exchanges.outputs, multiply, num_chunks)
            reducing = start_reduce(terms[0], exchanges.inputs) if terms else None
        elif needs_x and (tokens := [grad for grad in (*grads, grad_gathered) if grad is not None]):
            if num_chunks > 1 and given and not any(needs[i] and not _is_deferring(options.uses[i]) for i in given):
                # No weight's gradient follows, behind which the reduction could hide.
                reducing = Pending.done(multiply_and_reduce(tokens, exchanges.inputs, multiply, num_chunks))
            else:
                reducing = start_reduce(multiply(*tokens)[0], exchanges.inputs)

        grad_params: list[Tensor | None] = [None] * (2 * count)
        x = gathering.wait() if gathering else None
        for index, grad in given.items():
            if x is not None and needs[index]:
                grad_params[index] = _weight_gradient(options.uses[index], grad, x, options)
            if needs[count + index]:
                grad_params[count + index] = as_matrix(grad).sum(0)
        return None, reducing.wait() if reducing else None, *grad_params


def _full_weights(shards: Sequence[Tensor], options: _Options) -> list[Tensor]:
    weights = [start_gather(shard, options.exchanges.weights).wait() for shard in shards]
    return [weight.T for weight in weights] if options.is_transposed else weights


def _is_deferring(use: _Use) -> bool:
    return use.deferral is not None and use.deferral.products is not None


def _weight_gradient(use: _Use, grad: Tensor, x: Tensor, options: _Options) -> Tensor | None:
    """None if it is deferred."""
    gradient = partial(_compute_weight_gradient, use.product, options)
    is_plain = type(use.product) is LocalProduct and not options.is_transposed and options.exchanges.weights is None
    is_deferred = use.deferral and use.deferral.defer(use.param, grad, x, None if is_plain else gradient)
    return None if is_deferred else gradient(grad, x)


def _compute_weight_gradient(product: LocalProduct, options: _Options, grad: Tensor, x: Tensor) -> Tensor:
    result = product.grad_weight(grad, x)
    return start_reduce(result.T if options.is_transposed else result, options.exchanges.weights).wait()
