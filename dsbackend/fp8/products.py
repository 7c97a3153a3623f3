"""A linear layer's three products, on torchao's scaling and `torch._scaled_mm`. This imports torchao.

All tensors here are plain ones, so that the compiler casts a tensor that several layers read only once.

Note [FP8 scales are powers of two]: such a scale changes no mantissa. So a weight that stage 3 has gathered as FP8,
under other scales, is rounded here to what the exact weight would give, unless it is too small to be a normal number.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from dsbackend.errors import UsageError
from dsbackend.fp8.recipes import E4M3, Recipe, Recipes
from dsbackend.parallel.linear import LocalProduct, as_matrix
from dsbackend_kernels.float8 import ALIGNMENT, cast_float8, multiply_float8
from dsbackend_kernels.operators import autocast_dtype

_INT8_MAX = 127


class QuantizedProduct(LocalProduct):
    def __init__(self, recipes: Recipes) -> None:
        self.recipes = recipes

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(autocast_dtype(x) or x.dtype)
        trains_weight = weight.requires_grad and torch.is_grad_enabled()
        function = _TensorwiseLinear if self.recipes.share_casts and x.numel() > 0 else _Linear
        output = function.apply(x, weight, self, trains_weight)
        return output if bias is None else output + bias.to(output.dtype)

    def grad_input(self, grad: Tensor, weight: Tensor) -> Tensor:
        _refuse_second_derivative()
        rows = _product(self.recipes.dx, as_matrix(grad), 1, _not_before(grad, weight), 0, grad.dtype)
        return rows.reshape(*grad.shape[:-1], weight.shape[1])

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        _refuse_second_derivative()
        return _product(self.recipes.dw, as_matrix(grad), 0, as_matrix(x), 0, grad.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: QuantizedProduct, trains_weight: bool) -> Tensor:
        ctx.save_for_backward(x if trains_weight else None, weight)
        ctx.product = product
        rows = _product(product.recipes.forward, as_matrix(x), 1, weight, 1, x.dtype, is_forward=True)
        return _as_output(rows, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.product.grad_input(grad, weight) if ctx.needs_input_grad[0] else None
        grad_weight = ctx.product.grad_weight(grad, x) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, None


class _TensorwiseLinear(torch.autograd.Function):
    """`_Linear` with one cast each for the input and the gradient. Of the input, only the FP8 transpose is saved.

    The weight is cast again in backward: a saved copy would stay on every rank, though stage 3 has freed the weight.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: QuantizedProduct, trains_weight: bool) -> Tensor:
        matrix = as_matrix(x)
        left, right = cast_float8(matrix, E4M3, True, trains_weight), cast_float8(weight, E4M3, True, False)
        ctx.save_for_backward(left.transposed, left.scale, weight, right.largest)
        ctx.product = product
        shape = (matrix.shape[0], weight.shape[0])
        return _as_output(_scaled_mm(left.plain, left.scale, right.plain, right.scale, shape, x.dtype, True), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        _refuse_second_derivative()
        x_transposed, x_scale, weight, largest_weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        matrix = as_matrix(grad)
        left = cast_float8(matrix, ctx.product.recipes.dx.left, needs_x, needs_weight)
        grad_x = grad_weight = None
        if needs_x:
            right = cast_float8(weight, E4M3, False, True, _not_before(left.largest, largest_weight))
            shape = (matrix.shape[0], weight.shape[1])
            grad_x = _scaled_mm(left.plain, left.scale, right.transposed, right.scale, shape, grad.dtype)
            grad_x = grad_x.reshape(*grad.shape[:-1], weight.shape[1])
        if needs_weight:
            grad_weight = _scaled_mm(left.transposed, left.scale, x_transposed, x_scale, weight.shape, grad.dtype)
        return grad_x, grad_weight, None, None


def _as_output(rows: Tensor, x: Tensor) -> Tensor:
    output = rows.reshape(*x.shape[:-1], rows.shape[1])
    return output if torch.compiler.is_compiling() else output.detach()  # A view could not be changed in place.


def _not_before(grad: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, made to depend on a gradient, so that the compiler leaves what is computed from it in backward.

    It would otherwise cast each weight's transpose in forward, and every rank would keep a copy of the whole model.
    """
    if not torch.compiler.is_compiling() or grad.numel() == 0:
        return tensor
    return tensor.masked_fill(grad[(0,) * grad.dim()].isnan(), torch.nan)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "Quantized products have no second derivative, so backward cannot take create_graph=True. "
            "Turn quantization.subchannel off for this model."
        )


def _product(
    recipe: Recipe | None,
    left: Tensor,
    left_dim: int,
    right: Tensor,
    right_dim: int,
    dtype: torch.dtype,
    is_forward: bool = False,
) -> Tensor:
    """The product of two matrices, summed over the given dimension of each."""
    if recipe is None or left.numel() == 0:  # An expert may get no tokens.
        return _summed_last(left.to(dtype), left_dim) @ _summed_last(right.to(dtype), right_dim).T
    if recipe.is_emulated:
        left = _rounded(_summed_last(left, left_dim), recipe.left, recipe)
        right = _rounded(_summed_last(right, right_dim), recipe.right, recipe)
        with torch.autocast(left.device.type, enabled=False):
            return (left @ right.T).to(dtype)
    shape = (left.shape[1 - left_dim], right.shape[1 - right_dim])
    if recipe.is_tensorwise:
        operands = (*_tensorwise(left, left_dim, recipe.left), *_tensorwise(right, right_dim, recipe.right))
    else:
        right = _padded(right, 1 - right_dim, ALIGNMENT)
        operands = (*_operand(left, left_dim, recipe.left, recipe), *_operand(right, right_dim, recipe.right, recipe))
    return _scaled_mm(*operands, shape, dtype, is_forward)


def _scaled_mm(
    left: Tensor | None,
    left_scale: Tensor,
    right: Tensor | None,
    right_scale: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    is_forward: bool = False,
) -> Tensor:
    """`(left * left_scale) @ (right * right_scale).T`, cut from its padded size to `shape`.

    As in torchao, only the forward product accumulates in the tensor cores' own precision.
    """
    assert left is not None
    assert right is not None
    if not statically_known_true(left.shape[0] == shape[0]):
        left = left[: shape[0]]
    if left_scale.dim():  # torchao knows which kernel is fastest for scaled rows. It divides by its scales.
        scales = left_scale.reciprocal(), right_scale.reciprocal().view(1, -1)
        output = addmm_float8_unwrapped(left, scales[0], right.T, scales[1], dtype, use_fast_accum=is_forward)
    else:
        output = multiply_float8(left, left_scale, right, right_scale, dtype, is_forward)
    return output[:, : shape[1]].contiguous() if shape[1] % ALIGNMENT else output


def _tensorwise(matrix: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor]:
    """The matrix in FP8 with `dim` last, and its scale."""
    cast = cast_float8(matrix, dtype, dim == 1, dim == 0)
    return cast.plain if dim == 1 else cast.transposed, cast.scale


def _operand(matrix: Tensor, dim: int, dtype: torch.dtype, recipe: Recipe) -> tuple[Tensor | None, Tensor]:
    """Like `_tensorwise` for the other recipes that have a kernel, in operators that the compiler fuses."""
    values, scale = _quantized(matrix, None if recipe.block_size is None else dim, dtype, recipe.rounds_stochastically)
    values = _padded(_summed_last(values, dim), 1, ALIGNMENT).contiguous()
    return values, (scale if recipe.block_size is None else scale.view(-1, 1)).reciprocal()


def _rounded(matrix: Tensor, dtype: torch.dtype, recipe: Recipe) -> Tensor:
    """In fp32, the values that a kernel would see. The last dimension is the summed one."""
    if recipe.block_size:
        matrix = _padded(matrix, 1, recipe.block_size)
    blocks = matrix.unflatten(1, (-1, recipe.block_size)) if recipe.block_size else matrix
    if recipe.hadamard_size:
        blocks = _rotated(blocks.float(), recipe.hadamard_size)
    values, scale = _quantized(blocks, None if recipe.block_size is None else -1, dtype, recipe.rounds_stochastically)
    return (values.float() / scale).reshape(matrix.shape)


def _quantized(tensor: Tensor, dim: int | None, dtype: torch.dtype, is_stochastic: bool) -> tuple[Tensor, Tensor]:
    """`tensor * scale` rounded to `dtype`, and the scale. Elements along `dim` share one, or all if that is None."""
    largest = tensor.abs().max() if dim is None else tensor.abs().amax(dim, keepdim=True)
    if dtype is torch.int8:
        scale = _INT8_MAX / largest.float().masked_fill(largest == 0, _INT8_MAX)
        scaled = tensor.float() * scale
        magnitudes = (scaled.abs() + (torch.rand_like(scaled) if is_stochastic else 0.5)).floor()
        return magnitudes.clamp(max=_INT8_MAX) * scaled.sign(), scale  # In fp32, where an overflow's NaN survives.
    scale = amax_to_scale(largest, dtype, round_scales_to_power_of_2=True)  # Note [FP8 scales are powers of two]
    scaled = tensor.float() * scale
    return to_fp8_saturated(_rounded_at_random(scaled, dtype) if is_stochastic else scaled, dtype), scale


def _rounded_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """One of each value's two neighbours in an FP8 format, with the value as its mean."""
    exponents = values.abs().clamp(min=torch.finfo(dtype).smallest_normal).log2().floor()
    spacing = (exponents - (3 if dtype is E4M3 else 2)).exp2()
    return (values / spacing + torch.rand_like(values)).floor() * spacing


def _rotated(tensor: Tensor, size: int) -> Tensor:
    """The Walsh-Hadamard transform of each `size` elements. It is orthogonal, so it leaves the product as it was."""
    shape = tensor.shape
    for level in range(size.bit_length() - 1):
        first, second = tensor.reshape(-1, 2, 2**level).unbind(1)
        tensor = torch.stack((first + second, first - second), 1)
    return tensor.reshape(shape) * size**-0.5


def _summed_last(matrix: Tensor, dim: int) -> Tensor:
    return matrix if dim == 1 else matrix.T


def _padded(matrix: Tensor, dim: int, multiple: int) -> Tensor:
    """With zeros up to a multiple. A symbolic size is always padded, because asking would compile each answer anew."""
    size = matrix.shape[dim]
    if statically_known_true(size % multiple == 0):
        return matrix
    missing = (size + multiple - 1) // multiple * multiple - size
    return F.pad(matrix, (0, missing) if dim == 1 else (0, 0, 0, missing))
