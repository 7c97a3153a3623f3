"""Casts to FP8, in Triton.

Packing needs no FP8 instructions, and so runs on any GPU: an e4m3 byte is the top of the fp16 that is 256 times less.
"""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.float8.reference import BLOCK, SMALLEST_POWER, SMALLEST_SCALE, top_power
from dsbackend_kernels.launching import blocks, launch, load_float, program_index, tile

_BLOCKS = 16
_TILE = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}  # Each layout is written in runs of 128 bytes.


@triton.jit
def _power_for(largest_bits):
    return ((largest_bits + 0x1FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _inverse(power):
    """That of a power of two. It is exact, unlike a division."""
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _nan_unless_finite(largest_bits, value):
    return tl.where(largest_bits < 0x7F800000, value.to(tl.int32, bitcast=True), 0x7FC00000).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _cast_kernel(
    matrix, largest, out, transposed, scale_out, rows, width, padded_rows, padded_width, top, smallest,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    largest_bits = tl.load(largest).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scale = top * _inverse(tl.maximum(_power_for(largest_bits), smallest))
    tl.store(
        scale_out, _nan_unless_finite(largest_bits, _inverse(scale)), mask=tl.program_id(0) + tl.program_id(1) == 0
    )
    row, column, at, mask = tile(rows, width, ROWS, COLUMNS)
    values = load_float(matrix + at, mask) * scale
    if out is not None:
        inside = (row < padded_rows) & (column < padded_width)
        tl.store(out + row * padded_width + column, values.to(out.dtype.element_ty), mask=inside)
    if transposed is not None:
        across = program_index() * ROWS + tl.arange(0, ROWS)[None, :]
        down = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        inside = (across < padded_rows) & (down < padded_width)
        tl.store(
            transposed + down * padded_rows + across, tl.trans(values.to(transposed.dtype.element_ty)), mask=inside
        )


@triton.jit
def _places(packed, num_blocks, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """For this program's blocks: the offsets of the values, where their scales and bytes lie, and which exist."""
    block = program_index() * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    record = packed + block * (4 + BLOCK)
    return block * BLOCK + column, record.to(tl.pointer_type(tl.float32)), record + 4 + column, block < num_blocks


@triton.jit(do_not_specialize=["num_blocks"])
def _pack_kernel(packed, values, num_blocks, smallest, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    at, scales, codes, exists = _places(packed, num_blocks, BLOCK, BLOCKS)
    bits = load_float(values + at, exists).to(tl.int32, bitcast=True)
    # Without their signs, floats are in the order of their bits. An integer maximum keeps a NaN, which is the top.
    magnitudes = bits & 0x7FFFFFFF
    largest = tl.max(magnitudes, 1)[:, None]
    scale = tl.maximum(_power_for(largest) * (1.0 / 256), smallest)
    tl.store(scales, _nan_unless_finite(largest, scale), mask=exists)

    scaled = magnitudes.to(tl.float32, bitcast=True) * _inverse(scale)
    # Adding 2^20 times a number's power of two rounds it to three bits. Below 2^-6, e4m3's spacing stays the same.
    exponent = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    large = (exponent + (20 << 23)).to(tl.float32, bitcast=True)
    half = (((scaled + large) - large) * (1.0 / 256)).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    tl.store(codes, (((half >> 7) & 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8), mask=exists)


@triton.jit(do_not_specialize=["num_blocks"])
def _unpack_kernel(out, packed, num_blocks, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    at, scales, codes, exists = _places(packed, num_blocks, BLOCK, BLOCKS)
    code = tl.load(codes, mask=exists, other=0).to(tl.int32)
    half = (((code & 0x7F) << 7) | ((code & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    tl.store(out + at, half.to(tl.float32) * 256 * load_float(scales, exists), mask=exists)


def cast_float8(
    matrix: Tensor, largest: Tensor, dtype: torch.dtype, out: Tensor | None, transposed: Tensor | None, scale: Tensor
) -> None:
    padded = (0, 0) if transposed is None else transposed.shape[::-1]
    sizes = (*matrix.shape, *(padded if out is None else out.shape))
    grid = (blocks(sizes[0], _TILE["ROWS"]), blocks(sizes[1], _TILE["COLUMNS"]))
    launch(
        _cast_kernel, grid, matrix, largest, out, transposed, scale, *sizes, top_power(dtype), SMALLEST_POWER, **_TILE
    )


def pack_float8(packed: Tensor, values: Tensor) -> None:
    count = values.numel() // BLOCK
    launch(_pack_kernel, (blocks(count, _BLOCKS),), packed, values, count, SMALLEST_SCALE, BLOCK=BLOCK, BLOCKS=_BLOCKS)


def unpack_float8(out: Tensor, packed: Tensor) -> None:
    count = out.numel() // BLOCK
    launch(_unpack_kernel, (blocks(count, _BLOCKS),), out, packed, count, BLOCK=BLOCK, BLOCKS=_BLOCKS)
