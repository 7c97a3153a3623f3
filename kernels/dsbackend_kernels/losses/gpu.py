"""cross_entropy in Triton. Forward reads each row once, keeping a running maximum; backward is elementwise."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, power_of_two_above, program_index, warps_for

_MAX_BLOCK = 4096


@triton.jit
def _capped(logits, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        x = logits / SOFTCAP
        square = x * x
        series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square * x + x
        logits = SOFTCAP * tl.where(tl.abs(x) < 0.25, series, 2 * tl.sigmoid(2 * x) - 1)  # tanh, exact near zero.
    return logits


@triton.jit
def _cross_entropy_forward_kernel(
    logits, labels, losses, stats, classes, ignore_index,
    SMOOTHING: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = program_index()
    logits += row * classes
    label = tl.load(labels + row)
    if label == ignore_index:
        tl.store(losses + row, 0.0)
    else:
        top = tl.full((), -3e38, tl.float32)  # Finite, so that a block of -inf does not give inf - inf.
        exp_sum = tl.zeros((), tl.float32)
        shifted_sum = tl.zeros((), tl.float32)
        start = tl.zeros((), tl.int32)
        while start < classes:
            column = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            inside = column < classes
            scores = tl.where(inside, _capped(load_float(logits + column, inside), SOFTCAP), -float("inf"))
            new_top = tl.maximum(top, tl.max(scores))
            exp_sum = exp_sum * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top))
            if SMOOTHING > 0:
                shifted_sum += start * (top - new_top) + tl.sum(tl.where(inside, scores - new_top, 0.0))
            top = new_top
            start += BLOCK

        valid = (label >= 0) & (label < classes)
        exp_sum = tl.where(valid, exp_sum, float("nan"))
        expected = _capped(load_float(logits + label, valid), SOFTCAP) - top
        if SMOOTHING > 0:
            expected = (1 - SMOOTHING) * expected + SMOOTHING * shifted_sum / classes
        tl.store(losses + row, tl.log(exp_sum) - expected)
        tl.store(stats + 2 * row, top)
        tl.store(stats + 2 * row + 1, exp_sum)


@triton.jit
def _cross_entropy_backward_kernel(
    logits, labels, stats, weights, grad, classes, ignore_index, row_blocks,
    SMOOTHING: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = program_index() // row_blocks
    column = program_index() % row_blocks * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * classes + column, column < classes
    label = tl.load(labels + row)
    if label == ignore_index:
        tl.store(grad + at, tl.zeros((BLOCK,), tl.float32), mask=inside)
    else:
        scores = _capped(load_float(logits + at, inside), SOFTCAP)
        result = tl.exp(scores - tl.load(stats + 2 * row)) * (1 / tl.load(stats + 2 * row + 1))
        result -= tl.where(column == label, 1.0 - SMOOTHING, 0.0) + SMOOTHING / classes
        if SOFTCAP > 0:
            result *= 1 - (scores / SOFTCAP) * (scores / SOFTCAP)
        tl.store(grad + at, result * tl.load(weights + row), mask=inside)


def _options(classes: int, smoothing: float, softcap: float) -> dict[str, float]:
    block = min(power_of_two_above(classes), _MAX_BLOCK)
    return {"SMOOTHING": smoothing, "SOFTCAP": softcap, "BLOCK": block, "num_warps": warps_for(block)}


def cross_entropy_forward(
    logits: Tensor, labels: Tensor, classes: int, ignore_index: int, smoothing: float, softcap: float,
    losses: Tensor, stats: Tensor,
) -> None:  # fmt: skip
    options = _options(classes, smoothing, softcap)
    launch(
        _cross_entropy_forward_kernel, (len(labels),), logits, labels, losses, stats, classes, ignore_index, **options
    )


def cross_entropy_backward(
    logits: Tensor, labels: Tensor, classes: int, ignore_index: int, smoothing: float, softcap: float,
    stats: Tensor, weights: Tensor, grad: Tensor,
) -> None:  # fmt: skip
    row_blocks, options = blocks(classes, _MAX_BLOCK), _options(classes, smoothing, softcap)
    tensors, grid = (logits, labels, stats, weights, grad), (len(labels) * row_blocks,)
    launch(_cross_entropy_backward_kernel, grid, *tensors, classes, ignore_index, row_blocks, **options)
