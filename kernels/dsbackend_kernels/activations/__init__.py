"""SwiGLU, GeGLU and bias + GELU. Backward recomputes the activation, so only the inputs are kept."""

from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.activations import reference
from dsbackend_kernels.activations.reference import GELU_ERF, GELU_TANH, SILU
from dsbackend_kernels.checks import check_alike, check_rows, check_shape
from dsbackend_kernels.operators import backend_for, contiguous, first_order, kernel

# All three are activation(x + bias) * up, each with a part left out.
_activation_forward = kernel(
    __name__, "activation_forward(Tensor x, Tensor? bias, Tensor? up, int width, int kind, Tensor(a!) y)"
)
_activation_backward = kernel(
    __name__,
    "activation_backward(Tensor grad_y, Tensor x, Tensor? bias, Tensor? up, int width, int kind, "
    "Tensor(a!) grad_x, Tensor(b!)? grad_bias, Tensor(c!)? grad_up)",
)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`.

    Args:
        gate: The input of the activation.
        up: The factor, with the shape and dtype of `gate`.

    Returns:
        A tensor like `gate`.
    """
    return _gated(gate, up, SILU)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`.

    Args:
        gate: The input of the activation.
        up: The factor, with the shape and dtype of `gate`.
        approximate: "none" for the exact GELU, or "tanh".

    Returns:
        A tensor like `gate`.
    """
    return _gated(gate, up, _gelu_kind(approximate))


def bias_gelu(x: Tensor, bias: Tensor | None, *, approximate: str = "none") -> Tensor:
    """`gelu(x + bias)`, in the dtype of `x`.

    Args:
        x: A tensor of (..., features).
        bias: A vector of features, or None.
        approximate: "none" for the exact GELU, or "tanh".

    Returns:
        A tensor like `x`.
    """
    check_rows("x", x)
    check_shape("bias", bias, x.shape[-1:], x.device)
    return _activation(x, bias, None, _gelu_kind(approximate))


def _gelu_kind(approximate: str) -> int:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate is {approximate!r}; it must be "none" or "tanh".')
    return GELU_TANH if approximate == "tanh" else GELU_ERF


def _gated(gate: Tensor, up: Tensor, kind: int) -> Tensor:
    check_rows("gate", gate)
    check_alike("up", up, "gate", gate)
    return _activation(gate, None, up, kind)


def _activation(x: Tensor, bias: Tensor | None, up: Tensor | None, kind: int) -> Tensor:
    if backend_for(x, bias, up) == "reference":
        return reference.activation(x, bias, up, kind)
    return _Activation.apply(x.contiguous(), contiguous(bias), contiguous(up), kind)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, up: Tensor | None, kind: int) -> Tensor:
        y = torch.empty_like(x)
        _activation_forward(x, bias, up, x.shape[-1], kind, y)
        ctx.save_for_backward(x, bias, up)
        ctx.kind = kind
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        x, bias, up = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[1] else None
        grad_up = None if up is None else torch.empty_like(up)
        _activation_backward(grad_y.contiguous(), x, bias, up, x.shape[-1], ctx.kind, grad_x, grad_bias, grad_up)
        return grad_x, grad_bias, grad_up, None
