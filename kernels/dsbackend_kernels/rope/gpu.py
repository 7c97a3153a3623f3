"""rotary in Triton. A program turns all the heads of one token; backward uses the transposed matrix."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import launch, load_float, power_of_two_above, program_index, warps_for


@triton.jit
def _rotate(x, y, heads, column, cos1, cos2, into_first, into_second, HALF: tl.constexpr, HEADS: tl.constexpr):
    head = tl.arange(0, HEADS)[:, None]
    at, mask = (program_index() * heads + head) * (2 * HALF) + column, (head < heads) & (column < HALF)
    x1, x2 = load_float(x + at, mask), load_float(x + at + HALF, mask)
    tl.store(y + at, x1 * cos1 + x2 * into_first, mask=mask)
    tl.store(y + at + HALF, x2 * cos2 + x1 * into_second, mask=mask)


@triton.jit
def _rotary_kernel(
    q, k, cos, sin, q_out, k_out, positions, q_heads, k_heads,
    BACKWARD: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    at, mask = program_index() % positions * (2 * HALF) + column, column < HALF
    cos1, cos2 = load_float(cos + at, mask), load_float(cos + at + HALF, mask)
    sin1, sin2 = load_float(sin + at, mask), load_float(sin + at + HALF, mask)
    if BACKWARD:
        into_first, into_second = sin2, -sin1
    else:
        into_first, into_second = -sin1, sin2
    _rotate(q, q_out, q_heads, column, cos1, cos2, into_first, into_second, HALF, Q_HEADS)
    _rotate(k, k_out, k_heads, column, cos1, cos2, into_first, into_second, HALF, K_HEADS)


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rows: int, dim: int, backward: bool, q_out: Tensor, k_out: Tensor
) -> None:
    columns, q_heads, k_heads = map(power_of_two_above, (dim // 2, q.shape[2], k.shape[2]))
    launch(
        _rotary_kernel, (rows,), q, k, cos, sin, q_out, k_out, cos.numel() // dim, q.shape[2], k.shape[2],
        BACKWARD=backward, HALF=dim // 2, COLUMNS=columns, Q_HEADS=q_heads, K_HEADS=k_heads,
        num_warps=warps_for(2 * columns * max(q_heads, k_heads)),
    )  # fmt: skip
