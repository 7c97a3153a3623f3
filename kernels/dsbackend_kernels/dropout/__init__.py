"""Bias + dropout + residual add. Triton keeps a seed for backward, not a mask. The CPU runs the reference."""

from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.checks import check_float, check_rows, check_shape
from dsbackend_kernels.dropout import reference
from dsbackend_kernels.operators import backend_for, contiguous, first_order, kernel

_bias_dropout_add_forward = kernel(
    __name__, "bias_dropout_add_forward(Tensor x, Tensor? bias, Tensor residual, Tensor? seed, float p, Tensor(a!) y)"
)
_bias_dropout_add_backward = kernel(
    __name__,
    "bias_dropout_add_backward(Tensor grad_y, Tensor? seed, float p, Tensor(a!) grad_x, Tensor(b!)? grad_bias)",
)


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, p: float, *, training: bool = True) -> Tensor:
    """`dropout(x + bias, p) + residual`. The device's random generator decides what is dropped.

    Args:
        x: A tensor of (..., features).
        bias: A vector of features, or None.
        residual: A tensor with the shape of `x`.
        p: The probability of dropping an element.
        training: If false, nothing is dropped.

    Returns:
        A tensor with the shape of `x`.
    """
    check_rows("x", x)
    check_shape("bias", bias, x.shape[-1:], x.device)
    check_float("residual", residual)
    check_shape("residual", residual, x.shape, x.device)
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability is {p}; it must be between 0 and 1.")
    p = p if training else 0.0
    if backend_for(x, bias, residual) != "triton":
        return reference.bias_dropout_add(x, bias, residual, p)
    # Drawn on the device, so that activation checkpointing replays it and the host does not wait.
    seed = torch.randint(2**62, (1,), device=x.device) if p > 0 else None
    return _BiasDropoutAdd.apply(x.contiguous(), contiguous(bias), residual.contiguous(), seed, p)


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor, seed: Tensor | None, p: float) -> Tensor:
        y = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
        _bias_dropout_add_forward(x, bias, residual, seed, p, y)
        ctx.save_for_backward(seed)
        ctx.p, ctx.x_dtype, ctx.bias_dtype = p, x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        (seed,) = ctx.saved_tensors
        grad_x = grad_y.new_empty(grad_y.shape, dtype=ctx.x_dtype)
        grad_bias = grad_y.new_empty(grad_y.shape[-1], dtype=ctx.bias_dtype) if ctx.needs_input_grad[1] else None
        _bias_dropout_add_backward(grad_y.contiguous(), seed, ctx.p, grad_x, grad_bias)
        return grad_x, grad_bias, grad_y, None, None
