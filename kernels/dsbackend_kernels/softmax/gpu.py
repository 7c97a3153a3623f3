"""scaled_masked_softmax and scaled_causal_softmax in Triton. A program holds whole rows."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, tile, whole_rows


@triton.jit
def _softmax_forward_kernel(
    x, hidden, y, rows, heads, queries, keys, scale, batch_stride, head_stride, query_stride, key_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, key, at, inside = tile(rows, keys, ROWS, COLUMNS)
    query = row % queries
    if hidden is None:
        visible = inside & (key <= query + keys - queries)
    else:
        start = row // queries // heads * batch_stride + row // queries % heads * head_stride + query * query_stride
        visible = inside & (tl.load(hidden + start + key.to(tl.int64) * key_stride, mask=inside, other=1) == 0)
    # Loading whole rows keeps the loads wide; a mask that varies by element would not.
    scores = tl.where(visible, load_float(x + at, inside) * scale, -float("inf"))
    top = tl.max(scores, 1)[:, None]
    weights = tl.exp(scores - tl.where(top == -float("inf"), 0.0, top))
    total = tl.sum(weights, 1)[:, None]
    tl.store(y + at, weights / tl.where(total == 0, 1.0, total), mask=inside)


@triton.jit
def _softmax_backward_kernel(grad_y, y, grad_x, rows, keys, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    _row, _key, at, inside = tile(rows, keys, ROWS, COLUMNS)
    gradient, weights = load_float(grad_y + at, inside), load_float(y + at, inside)
    tl.store(grad_x + at, (gradient - tl.sum(gradient * weights, 1)[:, None]) * weights * scale, mask=inside)


def softmax_forward(x: Tensor, mask: Tensor | None, scale: float, y: Tensor) -> None:
    batch, heads, queries, keys = x.shape
    rows, options = batch * heads * queries, whole_rows(keys)
    strides = (0, 0, 0, 0) if mask is None else mask.expand(x.shape).stride()
    grid = (blocks(rows, options["ROWS"]),)
    launch(_softmax_forward_kernel, grid, x, mask, y, rows, heads, queries, keys, scale, *strides, **options)


def softmax_backward(grad_y: Tensor, y: Tensor, scale: float, grad_x: Tensor) -> None:
    keys = y.shape[-1]
    rows, options = y.numel() // keys, whole_rows(keys)
    launch(_softmax_backward_kernel, (blocks(rows, options["ROWS"]),), grad_y, y, grad_x, rows, keys, scale, **options)
