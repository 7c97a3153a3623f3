"""Rotary position embedding, with each head split into halves as in Llama and GPT-NeoX."""

from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.checks import check_alike, check_float
from dsbackend_kernels.operators import backend_for, first_order, kernel
from dsbackend_kernels.rope import reference

# q and k are contiguous (batch, tokens, heads, dim). Row r of them uses row r % positions of cos and sin.
_rotary = kernel(
    __name__,
    "rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt rows, int dim, bool backward, "
    "Tensor(a!) q_out, Tensor(b!) k_out)",
)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for both `q` and `k`, each in its own dtype.

    Args:
        q: The queries, of (batch, heads, tokens, dim).
        k: The keys, which may have fewer heads.
        cos: The cosines, of (batch or 1, tokens, dim).
        sin: The sines, like `cos`.

    Returns:
        The rotated queries and keys.
    """
    check_float("q", q)
    check_float("k", k, q.device)
    check_float("cos", cos, q.device)
    check_alike("sin", sin, "cos", cos)
    if not shapes_fit(q, k, cos):
        raise ValueError(
            f"q is {tuple(q.shape)}, k {tuple(k.shape)} and cos {tuple(cos.shape)}. rotary needs q and k as "
            "(batch, heads, tokens, dim) with an even dim, and cos as (batch or 1, tokens, dim)."
        )
    if k.dtype is not q.dtype:
        raise TypeError(f"k is {k.dtype}, but q is {q.dtype}. Cast one to the other.")
    if backend_for(q, k, cos, sin) == "reference" or k.numel() == 0 or cos.requires_grad or sin.requires_grad:
        return reference.rotary(q, cos, sin), reference.rotary(k, cos, sin)
    # Projections produce tokens before heads, so in a model these transposes copy nothing.
    q, k = _Rotary.apply(q.transpose(1, 2), k.transpose(1, 2), cos.contiguous(), sin.contiguous())
    return q.transpose(1, 2), k.transpose(1, 2)


def shapes_fit(q: Tensor, k: Tensor, cos: Tensor) -> bool:
    if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
        return False
    same_rows = q.shape[0] == k.shape[0] and q.shape[2:] == k.shape[2:] == cos.shape[1:]
    return same_rows and (cos.shape[0] == 1 or cos.shape[0] == q.shape[0]) and q.shape[3] % 2 == 0


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    _rotary(q.contiguous(), k.contiguous(), cos, sin, q.shape[0] * q.shape[1], q.shape[3], backward, q_out, k_out)
    return q_out, k_out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotate(q, k, cos, sin, backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return *_rotate(grad_q, grad_k, cos, sin, backward=True), None, None
