"""RMSNorm and LayerNorm over the last dimension. They compute in fp32 and return the dtype of `x`.

With a `residual` they normalise `x + residual`, and return that sum as well: `(normalised, x + residual)`.
"""

from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.checks import check_alike, check_rows, check_shape
from dsbackend_kernels.norms import reference
from dsbackend_kernels.operators import MAX_TRITON_ROW, backend_for, contiguous, first_order, kernel

_norm_forward = kernel(
    __name__,
    "norm_forward(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int width, float eps, float offset, "
    "bool centre, Tensor(a!) y, Tensor(b!)? total, Tensor(c!) stats)",
)
_norm_backward = kernel(
    __name__,
    "norm_backward(Tensor grad_y, Tensor? grad_total, Tensor x, Tensor? weight, Tensor stats, int width, float offset, "
    "bool centre, Tensor(a!) grad_x, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias)",
)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor | None = None, offset: float = 0.0
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * (weight + offset)`. Gemma's offset is 1.

    Args:
        x: A tensor of (..., features), which is normalized over its last dimension.
        weight: A vector of features, or None.
        eps: Added to the mean square.
        residual: If given, it is added to `x` first.
        offset: Added to `weight`.

    Returns:
        The norm. With `residual`, a pair of the norm and `x + residual`.
    """
    return _norm(x, residual, weight, None, eps, offset, centre=False)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, residual: Tensor | None = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`.

    Args:
        x: A tensor of (..., features), which is normalized over its last dimension.
        weight: A vector of features, or None.
        bias: A vector of features, or None.
        eps: Added to the variance.
        residual: If given, it is added to `x` first.

    Returns:
        The norm. With `residual`, a pair of the norm and `x + residual`.
    """
    return _norm(x, residual, weight, bias, eps, 0.0, centre=True)


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    centre: bool,
) -> Any:
    check_rows("x", x)
    check_shape("weight", weight, x.shape[-1:], x.device)
    check_shape("bias", bias, x.shape[-1:], x.device)
    if residual is not None:
        check_alike("residual", residual, "x", x)
    backend = backend_for(x, residual, weight, bias)
    if backend == "reference" or (backend == "triton" and x.shape[-1] > MAX_TRITON_ROW):
        return reference.norm(x, residual, weight, bias, eps, offset, centre)
    return _Norm.apply(x.contiguous(), contiguous(residual), contiguous(weight), contiguous(bias), eps, offset, centre)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        offset: float,
        centre: bool,
    ) -> Any:
        y = torch.empty_like(x)
        total = None if residual is None else torch.empty_like(x)
        stats = x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)  # Each row's mean and 1 / deviation.
        _norm_forward(x, residual, weight, bias, x.shape[-1], eps, offset, centre, y, total, stats)
        ctx.save_for_backward(x if total is None else total, weight, stats)
        ctx.offset, ctx.centre, ctx.bias_dtype = offset, centre, None if bias is None else bias.dtype
        return y if total is None else (y, total)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor, grad_total: Tensor | None = None) -> Any:
        x, weight, stats = ctx.saved_tensors
        width, grad_x = x.shape[-1], torch.empty_like(x)
        grad_weight = weight.new_empty(width) if ctx.needs_input_grad[2] else None
        grad_bias = x.new_empty(width, dtype=ctx.bias_dtype) if ctx.needs_input_grad[3] else None
        inputs = (grad_y.contiguous(), contiguous(grad_total), x, weight, stats, width, ctx.offset, ctx.centre)
        _norm_backward(*inputs, grad_x, grad_weight, grad_bias)
        return grad_x, None if grad_total is None else grad_x, grad_weight, grad_bias, None, None, None
