"""bias_dropout_add in Triton."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import TILE, launch, load_float, store_column_sums, tile, tile_grid


@triton.jit
def _drop(values, seed, row, p, gain, COLUMNS: tl.constexpr):
    if seed is not None:
        # One round of Philox gives four numbers, so each counter serves four columns.
        counter = (row * tl.num_programs(1) + tl.program_id(1)) * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        a, b, c, d = tl.rand4x(tl.load(seed), counter)
        values *= tl.where(tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) < p, 0.0, gain)
    return values


@triton.jit
def _bias_dropout_add_forward_kernel(
    x, bias, residual, seed, y, rows, width, p, gain, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    values = load_float(x + at, mask)
    if bias is not None:
        values += load_float(bias + column, column < width)
    tl.store(y + at, _drop(values, seed, row, p, gain, COLUMNS) + load_float(residual + at, mask), mask=mask)


@triton.jit
def _bias_dropout_add_backward_kernel(
    grad_y, seed, grad_x, bias_sums, rows, width, p, gain, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    gradient = _drop(load_float(grad_y + at, mask), seed, row, p, gain, COLUMNS)
    tl.store(grad_x + at, gradient, mask=mask)
    if bias_sums is not None:
        store_column_sums(bias_sums, gradient, column, width)


def _numbers(x: Tensor, p: float) -> tuple[int, int, float, float]:
    return x.numel() // x.shape[-1], x.shape[-1], p, 1 / (1 - p) if p < 1 else 0.0


def bias_dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor, seed: Tensor | None, p: float, y: Tensor
) -> None:
    numbers = _numbers(x, p)
    launch(_bias_dropout_add_forward_kernel, tile_grid(*numbers[:2]), x, bias, residual, seed, y, *numbers, **TILE)


def bias_dropout_add_backward(
    grad_y: Tensor, seed: Tensor | None, p: float, grad_x: Tensor, grad_bias: Tensor | None
) -> None:
    numbers = _numbers(grad_y, p)
    grid = tile_grid(*numbers[:2])
    sums = None if grad_bias is None else grad_y.new_empty((grid[0], grad_y.shape[-1]), dtype=torch.float32)
    launch(_bias_dropout_add_backward_kernel, grid, grad_y, seed, grad_x, sums, *numbers, **TILE)
    if grad_bias is not None and sums is not None:
        grad_bias.copy_(sums.sum(0))
