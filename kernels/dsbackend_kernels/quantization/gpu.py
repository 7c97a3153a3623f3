"""Block quantization in Triton. A program takes BLOCKS blocks, each as 8 rows of 16 columns."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, program_index
from dsbackend_kernels.quantization import BLOCK, SMALLEST_SCALE

_BLOCKS = 16


@triton.jit
def _places(num_blocks, BLOCKS: tl.constexpr):
    """This program's blocks, rows and columns, each along an axis of its own, and which of the blocks exist."""
    block = program_index() * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    return block, tl.arange(0, 8)[None, :, None], tl.arange(0, 16)[None, None, :], block < num_blocks


@triton.jit(do_not_specialize=["num_blocks"])
def _quantize_kernel(packed, values, num_blocks, smallest, BITS: tl.constexpr, BLOCKS: tl.constexpr):
    ZERO: tl.constexpr = 1 << (BITS - 1)
    block, row, column, exists = _places(num_blocks, BLOCKS)
    x = load_float(values + block * 128 + row * 16 + column, exists)
    # Without their signs, floats are in the order of their bits. An integer maximum keeps a NaN, which is the top.
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest_bits = tl.max(tl.max(magnitudes, 2), 1)[:, None, None]
    largest = largest_bits.to(tl.float32, bitcast=True)
    is_usable = (largest >= smallest) & (largest_bits < 0x7F800000)
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    rounded = tl.where(is_usable, x * ((ZERO - 1.0) / largest), 0.0) + 12582912.0
    codes = (rounded.to(tl.int32, bitcast=True) + ZERO) & 0xFF
    columns = tl.sum(codes.to(tl.int64) << (row * BITS).to(tl.int64), 1)[:, None, :]
    planes = (columns >> (row * 8).to(tl.int64)) & 0xFF

    record = packed + block * (4 + BITS * 16)
    tl.store(record.to(tl.pointer_type(tl.float32)), largest, mask=exists)
    tl.store(record + 4 + row * 16 + column, planes.to(tl.uint8), mask=exists & (row < BITS))


@triton.jit
def _unpack(record, row, column, exists, BITS: tl.constexpr):
    ZERO: tl.constexpr = 1 << (BITS - 1)
    largest = load_float(record.to(tl.pointer_type(tl.float32)), exists)
    shift = row * BITS % 8
    first = record + 4 + row * BITS // 8 * 16 + column
    low = tl.load(first, mask=exists, other=0).to(tl.int32)
    high = tl.load(first + 16, mask=exists & (shift + BITS > 8), other=0).to(tl.int32)
    codes = (((low | (high << 8)) >> shift) & (2 * ZERO - 1)) - ZERO
    return codes.to(tl.float32) * (1.0 / (ZERO - 1)) * largest


@triton.jit(do_not_specialize=["num_blocks", "count", "exact_index"])
def _dequantize_kernel(
    out, packed, exact, num_blocks, count, exact_index, scale, BITS: tl.constexpr, BLOCKS: tl.constexpr
):
    block, row, column, exists = _places(num_blocks, BLOCKS)
    at = block * 128 + row * 16 + column
    total = tl.zeros((BLOCKS, 8, 16), tl.float32)
    term = tl.zeros_like(count)
    while term < count:
        if term != exact_index:
            record = packed + (term.to(tl.int64) * num_blocks + block) * (4 + BITS * 16)
            total += _unpack(record, row, column, exists, BITS)
        elif exact is not None:
            total += load_float(exact + at, exists)
        term += 1
    tl.store(out + at, total * scale, mask=exists)


def quantize(packed: Tensor, values: Tensor, bits: int) -> None:
    num_blocks = values.numel() // BLOCK
    grid = (blocks(num_blocks, _BLOCKS),)
    launch(_quantize_kernel, grid, packed, values, num_blocks, SMALLEST_SCALE, BITS=bits, BLOCKS=_BLOCKS)


def dequantize(
    out: Tensor, packed: Tensor, bits: int, count: int, scale: float, exact: Tensor | None, exact_index: int
) -> None:
    num_blocks = out.numel() // BLOCK
    grid = (blocks(num_blocks, _BLOCKS),)
    arguments = (out, packed, exact, num_blocks, count, exact_index, scale)
    launch(_dequantize_kernel, grid, *arguments, BITS=bits, BLOCKS=_BLOCKS)
