"""Packing as FP8, in Triton, for any GPU: an e4m3 byte is the top of the fp16 number that is 256 times smaller."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.float8.reference import BLOCK, SMALLEST_SCALE
from dsbackend_kernels.launching import blocks, launch, load_float, program_index

_BLOCKS = 16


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
    power = ((largest + 0x1FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scale_bits = tl.maximum(power * (1.0 / 256), smallest).to(tl.int32, bitcast=True)
    tl.store(scales, tl.where(largest < 0x7F800000, scale_bits, 0x7FC00000).to(tl.float32, bitcast=True), mask=exists)

    inverse = (0x7F000000 - scale_bits).to(tl.float32, bitcast=True)  # Exact, unlike a division.
    scaled = magnitudes.to(tl.float32, bitcast=True) * inverse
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


def pack_float8(packed: Tensor, values: Tensor) -> None:
    count = values.numel() // BLOCK
    launch(_pack_kernel, (blocks(count, _BLOCKS),), packed, values, count, SMALLEST_SCALE, BLOCK=BLOCK, BLOCKS=_BLOCKS)


def unpack_float8(out: Tensor, packed: Tensor) -> None:
    count = out.numel() // BLOCK
    launch(_unpack_kernel, (blocks(count, _BLOCKS),), out, packed, count, BLOCK=BLOCK, BLOCKS=_BLOCKS)
