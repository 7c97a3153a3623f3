"""The reductions in Triton."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, program_index
from dsbackend_kernels.reductions import MAX_SOURCES

_BLOCK = 2048
_BLOCKS_PER_CHUNK = 16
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
        # From pinned memory, or the copy would wait for the device.
        table = torch.tensor(rows, device="cpu", pin_memory=total.is_cuda).to(total.device, non_blocking=True)
        aligned = all(address % 16 == 0 for _, address, _ in rows)
        sums = total.new_empty(chunk_count)
        options = {"DTYPE": element_type, "ALIGNED": aligned, "BLOCK": _BLOCK, "BLOCKS": _BLOCKS_PER_CHUNK}
        launch(_sum_of_squares_kernel, (chunk_count,), sums, table, len(group), **options)
        total += sums.sum()


def accumulate(out: Tensor, sources: list[Tensor], scale: float, add: bool) -> None:
    padded = sources + [None] * (MAX_SOURCES - len(sources))
    grid = (blocks(out.numel(), _BLOCK),)
    launch(_accumulate_kernel, grid, out, *padded, out.numel(), float(scale), ADD=add, BLOCK=_BLOCK)
