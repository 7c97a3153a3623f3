"""Softmax over attention scores, with the scale and the mask folded in. A row with nothing to attend to gives zeros.

They are for attention that needs its probabilities; other attention is faster in torch's SDPA. The CPU runs the
reference.
"""

from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.checks import check_float
from dsbackend_kernels.operators import MAX_TRITON_ROW, backend_for, first_order, kernel
from dsbackend_kernels.softmax import reference

# With no mask it is causal.
_softmax_forward = kernel(__name__, "softmax_forward(Tensor x, Tensor? mask, float scale, Tensor(a!) y)")
_softmax_backward = kernel(__name__, "softmax_backward(Tensor grad_y, Tensor y, float scale, Tensor(a!) grad_x)")


def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1.0) -> Tensor:
    """`softmax(x * scale)` over the keys that `mask` leaves.

    Args:
        x: The scores, of (batch, heads, queries, keys).
        mask: A bool tensor that broadcasts to `x`. True hides a key.
        scale: The factor on the scores.

    Returns:
        A tensor like `x`. A row whose keys are all hidden is zero.
    """
    _check_scores(x)
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        raise TypeError(f"mask must be a bool tensor, not {getattr(mask, 'dtype', type(mask).__name__)}.")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}, but x is on {x.device}.")
    if mask.dim() > 4 or any(a != 1 and a != b for a, b in zip(mask.shape[::-1], x.shape[::-1], strict=False)):
        raise ValueError(f"mask has the shape {tuple(mask.shape)}, which does not broadcast to {tuple(x.shape)}.")
    return _softmax(x, mask, scale)


def scaled_causal_softmax(x: Tensor, scale: float = 1.0) -> Tensor:
    """`softmax(x * scale)` with later keys hidden. The last query sees every key, as it must with a cache.

    Args:
        x: The scores, of (batch, heads, queries, keys).
        scale: The factor on the scores.

    Returns:
        A tensor like `x`.
    """
    _check_scores(x)
    return _softmax(x, None, scale)


def _check_scores(x: Tensor) -> None:
    check_float("x", x)
    if x.dim() != 4:
        raise ValueError(f"x has the shape {tuple(x.shape)}; it must be (batch, heads, queries, keys).")


def _softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if backend_for(x, mask) != "triton" or x.shape[-1] > MAX_TRITON_ROW:
        return reference.softmax(x, mask, scale)
    return _Softmax.apply(x.contiguous(), mask, scale)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        y = torch.empty_like(x)
        _softmax_forward(x, mask, scale, y)
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        (y,) = ctx.saved_tensors
        grad_x = torch.empty_like(y)
        _softmax_backward(grad_y.contiguous(), y, ctx.scale, grad_x)
        return grad_x, None, None
