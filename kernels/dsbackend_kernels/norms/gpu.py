"""rms_norm and layer_norm (CENTRE) in Triton. A program holds whole rows."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, program_index, store_column_sums, tile, whole_rows

# Enough to fill any card, and few enough that their partial sums of the weight's gradient stay small.
_BACKWARD_PROGRAMS = 512


@triton.jit
def _norm_forward_kernel(
    x, residual, weight, bias, y, total, stats, rows, width, eps, offset,
    CENTRE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    values = load_float(x + at, mask)
    if residual is not None:
        rounded = (values + load_float(residual + at, mask)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=mask)
        values = rounded.to(tl.float32)
    if CENTRE:
        mean = tl.sum(values, 1)[:, None] / width
        tl.store(stats + 2 * row, mean, mask=row < rows)
        values = tl.where(mask, values - mean, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    tl.store(stats + 2 * row + 1, inverse, mask=row < rows)
    values *= inverse
    if weight is not None:
        values *= load_float(weight + column, column < width) + offset
    if bias is not None:
        values += load_float(bias + column, column < width)
    tl.store(y + at, values, mask=mask)


@triton.jit
def _norm_backward_kernel(
    grad_y, grad_total, x, weight, stats, grad_x, weight_sums, bias_sums, rows, width, offset,
    CENTRE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    scale = 1.0
    if weight is not None:
        scale = load_float(weight + column, column < width) + offset
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = program_index() * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & (column < width)
        inverse = load_float(stats + 2 * row + 1, row < rows)
        normal = load_float(x + at, mask)
        if CENTRE:
            normal -= load_float(stats + 2 * row, row < rows)
        normal *= inverse
        gradient = load_float(grad_y + at, mask)
        weight_sum += gradient * normal
        bias_sum += gradient

        scaled = gradient * scale
        result = scaled - normal * (tl.sum(scaled * normal, 1)[:, None] / width)
        if CENTRE:
            result -= tl.sum(scaled, 1)[:, None] / width
        result *= inverse
        if grad_total is not None:
            result += load_float(grad_total + at, mask)
        tl.store(grad_x + at, result, mask=mask)
        first += tl.num_programs(0) * ROWS
    if weight_sums is not None:
        store_column_sums(weight_sums, weight_sum, column, width)
    if bias_sums is not None:
        store_column_sums(bias_sums, bias_sum, column, width)


def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    width: int, eps: float, offset: float, centre: bool, y: Tensor, total: Tensor | None, stats: Tensor,
) -> None:  # fmt: skip
    rows, options = x.numel() // width, whole_rows(width)
    tensors = (x, residual, weight, bias, y, total, stats)
    grid = (blocks(rows, options["ROWS"]),)
    launch(_norm_forward_kernel, grid, *tensors, rows, width, eps, offset, CENTRE=centre, **options)


def norm_backward(
    grad_y: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor | None, stats: Tensor,
    width: int, offset: float, centre: bool, grad_x: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    rows, options = x.numel() // width, whole_rows(width)
    programs = min(blocks(rows, options["ROWS"]), _BACKWARD_PROGRAMS)
    grads = (grad_weight, grad_bias)
    sums = [None if grad is None else x.new_empty((programs, width), dtype=torch.float32) for grad in grads]
    tensors = (grad_y, grad_total, x, weight, stats, grad_x, *sums)
    launch(_norm_backward_kernel, (programs,), *tensors, rows, width, offset, CENTRE=centre, **options)
    for grad, partial in zip(grads, sums, strict=True):
        if grad is not None and partial is not None:
            grad.copy_(partial.sum(0))
