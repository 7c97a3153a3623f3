"""swiglu, geglu and bias_gelu in Triton."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import TILE, launch, load_float, store_column_sums, tile, tile_grid


@triton.jit
def _activate(x, bias, column, at, mask, width, KIND: tl.constexpr):
    """The activation's value and slope. Each activation is x * gate(x)."""
    values = load_float(x + at, mask)
    if bias is not None:
        values += load_float(bias + column, column < width)
    if KIND == 0:
        gate = tl.sigmoid(values)
        slope = gate * (1 - gate)
    elif KIND == 1:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        cubic = 0.044715 * values * values
        gate = tl.sigmoid(1.5957691216 * values * (1 + cubic))
        slope = gate * (1 - gate) * 1.5957691216 * (1 + 3 * cubic)
    else:
        gate = 0.5 + 0.5 * tl.erf(values * 0.7071067812)
        slope = 0.3989422804 * tl.exp(-0.5 * values * values)
    return values * gate, gate + values * slope


@triton.jit
def _activation_forward_kernel(
    x, bias, up, y, rows, width, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    _, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    value, _slope = _activate(x, bias, column, at, mask, width, KIND)
    if up is not None:
        value *= load_float(up + at, mask)
    tl.store(y + at, value, mask=mask)


@triton.jit
def _activation_backward_kernel(
    grad_y, x, bias, up, grad_x, bias_sums, grad_up, rows, width,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    _, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    gradient = load_float(grad_y + at, mask)
    value, slope = _activate(x, bias, column, at, mask, width, KIND)
    result = gradient * slope
    if up is not None:
        result *= load_float(up + at, mask)
        tl.store(grad_up + at, gradient * value, mask=mask)
    tl.store(grad_x + at, result, mask=mask)
    if bias_sums is not None:
        store_column_sums(bias_sums, result, column, width)


def activation_forward(x: Tensor, bias: Tensor | None, up: Tensor | None, width: int, kind: int, y: Tensor) -> None:
    rows = x.numel() // width
    launch(_activation_forward_kernel, tile_grid(rows, width), x, bias, up, y, rows, width, KIND=kind, **TILE)


def activation_backward(
    grad_y: Tensor, x: Tensor, bias: Tensor | None, up: Tensor | None, width: int, kind: int,
    grad_x: Tensor, grad_bias: Tensor | None, grad_up: Tensor | None,
) -> None:  # fmt: skip
    rows = x.numel() // width
    grid = tile_grid(rows, width)
    sums = None if grad_bias is None else x.new_empty((grid[0], width), dtype=torch.float32)
    launch(
        _activation_backward_kernel, grid, grad_y, x, bias, up, grad_x, sums, grad_up, rows, width, KIND=kind, **TILE
    )
    if grad_bias is not None and sums is not None:
        grad_bias.copy_(sums.sum(0))
