"""The reductions in Triton."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, program_index
from dsbackend_kernels.reductions import CHUNK, MAX_SOURCES

_BLOCK = 2048
_BLOCKS_PER_CHUNK = CHUNK // _BLOCK
_ELEMENT_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit(do_not_specialize=["count"])
def _sum_of_squares_kernel(
    sums, table, count, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    """One program sums one chunk. `table` has a row for each of `count` tensors: first chunk, address, size."""
    chunk = program_index()
    low, high = tl.zeros_like(count), count
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + 3 * middle) <= chunk
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)

    data = tl.load(table + 3 * low + 1).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        data = tl.multiple_of(data, 16)
    size = tl.load(table + 3 * low + 2)
    start = (chunk - tl.load(table + 3 * low)) * (BLOCK * BLOCKS)
    total = tl.zeros((BLOCK,), tl.float32)
    if start + BLOCK * BLOCKS <= size:  # With no mask, the loads are 16 bytes wide.
        for block in range(BLOCKS):
            values = tl.load(data + start + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
            total += values * values
    else:
        for block in range(BLOCKS):
            at = start + block * BLOCK + tl.arange(0, BLOCK)
            values = load_float(data + at, at < size)
            total += values * values
    tl.store(sums + chunk, tl.sum(total))


@triton.jit
def _magnitude_bits(values):
    """Without their signs, floats are in the order of their bits. An integer maximum keeps a NaN, which is the top."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _chunk_norms_kernel(
    partial, chunks, addresses, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    """One program measures one chunk. A tensor of another dtype has the address 0, and is left to another launch."""
    chunk = program_index()
    address = tl.load(addresses + tl.load(chunks + 3 * chunk))
    if address != 0:
        data = address.to(tl.pointer_type(DTYPE)) + tl.load(chunks + 3 * chunk + 1)
        if ALIGNED:
            data = tl.multiple_of(data, 16)
        size = tl.load(chunks + 3 * chunk + 2)
        squares = tl.zeros((BLOCK,), tl.float32)
        largest = tl.zeros((BLOCK,), tl.int32)
        if size == BLOCK * BLOCKS:  # With no mask, the loads are 16 bytes wide.
            for block in range(BLOCKS):
                values = tl.load(data + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
                squares += values * values
                largest = tl.maximum(largest, _magnitude_bits(values))
        else:
            for block in range(BLOCKS):
                at = block * BLOCK + tl.arange(0, BLOCK)
                values = load_float(data + at, at < size)
                squares += values * values
                largest = tl.maximum(largest, _magnitude_bits(values))
        tl.store(partial + 2 * chunk, tl.sum(squares))
        tl.store(partial + 2 * chunk + 1, tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def _segment_norms_kernel(out, partial, first_chunks, BLOCK: tl.constexpr):
    """One program combines the chunks of one segment. Unlike atomics, that is deterministic."""
    segment = program_index()
    start, end = tl.load(first_chunks + segment), tl.load(first_chunks + segment + 1)
    squares = tl.zeros((BLOCK,), tl.float32)
    largest = tl.zeros((BLOCK,), tl.int32)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        squares += load_float(partial + 2 * at, at < end)
        largest = tl.maximum(largest, _magnitude_bits(load_float(partial + 2 * at + 1, at < end)))
        start += BLOCK
    tl.store(out + 2 * segment, tl.sum(squares))
    tl.store(out + 2 * segment + 1, tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def _plus(total, source, at, mask):
    if source is not None:
        total += load_float(source + at, mask)
    return total


@triton.jit
def _accumulate_kernel(out, a, b, c, d, e, f, g, h, size, scale, ADD: tl.constexpr, BLOCK: tl.constexpr):
    at = program_index() * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    total = load_float(a + at, mask)
    total = _plus(total, b, at, mask)
    total = _plus(total, c, at, mask)
    total = _plus(total, d, at, mask)
    total = _plus(total, e, at, mask)
    total = _plus(total, f, at, mask)
    total = _plus(total, g, at, mask)
    total = _plus(total, h, at, mask)
    total *= scale
    if ADD:
        total += load_float(out + at, mask)
    tl.store(out + at, total, mask=mask)


def sum_of_squares(tensors: list[Tensor], total: Tensor) -> None:
    """One launch for each dtype, however many tensors there are."""
    for dtype, element_type in _ELEMENT_TYPES.items():
        group = [tensor for tensor in tensors if tensor.dtype is dtype and tensor.numel() > 0]
        if not group:
            continue
        chunks = (blocks(tensor.numel(), _BLOCK * _BLOCKS_PER_CHUNK) for tensor in group)
        *firsts, chunk_count = itertools.accumulate(chunks, initial=0)
        rows = [(first, tensor.data_ptr(), tensor.numel()) for first, tensor in zip(firsts, group, strict=True)]
        table = _table_beside(total, rows)
        aligned = all(address % 16 == 0 for _, address, _ in rows)
        sums = total.new_empty(chunk_count)
        options = {"DTYPE": element_type, "ALIGNED": aligned, "BLOCK": _BLOCK, "BLOCKS": _BLOCKS_PER_CHUNK}
        launch(_sum_of_squares_kernel, (chunk_count,), sums, table, len(group), **options)
        total += sums.sum()


def segment_norms(tensors: list[Tensor], chunks: Tensor, first_chunks: Tensor, is_aligned: bool, out: Tensor) -> None:
    """One launch for each dtype and one more, however many segments there are."""
    if not len(chunks):
        return
    partial = out.new_empty(len(chunks), 2)
    for dtype in {tensor.dtype for tensor in tensors}:
        addresses = [tensor.data_ptr() if tensor.dtype is dtype else 0 for tensor in tensors]
        aligned = is_aligned and all(address % 16 == 0 for address in addresses)
        options = {"DTYPE": _ELEMENT_TYPES[dtype], "ALIGNED": aligned, "BLOCK": _BLOCK, "BLOCKS": _BLOCKS_PER_CHUNK}
        launch(_chunk_norms_kernel, (len(chunks),), partial, chunks, _table_beside(out, addresses), **options)
    launch(_segment_norms_kernel, (len(out),), out, partial, first_chunks, BLOCK=512)


def _table_beside(tensor: Tensor, rows: list[int] | list[tuple[int, int, int]]) -> Tensor:
    # From pinned memory, or the copy would wait for the device.
    return torch.tensor(rows, device="cpu", pin_memory=tensor.is_cuda).to(tensor.device, non_blocking=True)


def accumulate(out: Tensor, sources: list[Tensor], scale: float, add: bool) -> None:
    padded = sources + [None] * (MAX_SOURCES - len(sources))
    grid = (blocks(out.numel(), _BLOCK),)
    launch(_accumulate_kernel, grid, out, *padded, out.numel(), float(scale), ADD=add, BLOCK=_BLOCK)
