"""Cutting boxes to a bounded size, and finding what a set of boxes leaves uncovered."""

from collections.abc import Iterator
from math import prod

import numpy as np

from dsbackend.sharding.layout import Box, Shape

# A piece is checked as a whole, so this bounds both a reader's scratch memory and what it reads in vain.
MAX_PIECE_BYTES = 16 << 20


def aligned(nbytes: int) -> int:
    """The room that a piece takes in a block of memory, where the next must start at a cache line."""
    return -(-nbytes // 64) * 64


def cut(box: Box, itemsize: int) -> Iterator[Box]:
    """Cut a box into parts of at most MAX_PIECE_BYTES that follow each other in row-major order."""
    limit = max(MAX_PIECE_BYTES // itemsize, 1)
    if box.numel <= limit:
        if box.numel:
            yield box
        return
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    step = max(limit // prod(box.sizes[dim + 1 :]), 1)
    stop = box.offsets[dim] + box.sizes[dim]
    for start in range(box.offsets[dim], stop, step):
        yield from cut(narrow(box, dim, start, min(start + step, stop)), itemsize)


def strides_of(shape: Shape) -> list[int]:
    """Those of a contiguous tensor, in elements."""
    return [prod(shape[dim + 1 :]) for dim in range(len(shape))]


def follow_each_other(parts: list[Box], shape: Shape) -> bool:
    """Whether the boxes, laid end to end, give a full tensor in row-major order."""
    strides = strides_of(shape)
    position = 0
    for box in parts:
        first = sum(offset * stride for offset, stride in zip(box.offsets, strides, strict=True))
        reach = sum((size - 1) * stride for size, stride in zip(box.sizes, strides, strict=True))
        if first != position or reach + 1 != box.numel:
            return False
        position += box.numel
    return position == prod(shape)


def view(values: np.ndarray, box: Box, within: Box | None = None) -> np.ndarray:
    """A box of `values`, which hold `within` or the full tensor. It is a view even with no dimensions."""
    return values[box.slices(within)] if values.ndim else values


def narrow(box: Box, dim: int, start: int, stop: int) -> Box:
    return Box(
        (*box.offsets[:dim], start, *box.offsets[dim + 1 :]), (*box.sizes[:dim], stop - start, *box.sizes[dim + 1 :])
    )


def take(wanted: list[Box], offered: Box) -> tuple[list[Box], list[Box]]:
    """Split `wanted` into the parts that lie in `offered` and the rest."""
    taken, rest = [], []
    for box in wanted:
        common = box.intersect(offered)
        if common is None:
            rest.append(box)
            continue
        taken.append(common)
        for dim, (start, size) in enumerate(zip(*common, strict=True)):
            low, high = box.offsets[dim], box.offsets[dim] + box.sizes[dim]
            if low < start:
                rest.append(narrow(box, dim, low, start))
            if start + size < high:
                rest.append(narrow(box, dim, start + size, high))
            box = narrow(box, dim, start, start + size)
    return taken, rest
