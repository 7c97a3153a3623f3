"""Layouts: which boxes of which full tensors a rank's flat range holds.

This is the only place that computes offsets and padding. It is plain data and does not import torch, so the
checkpoint tool and the planner share the engine's arithmetic.

Three sizes of a tensor have names here:
  full   the tensor as one process would hold it, and as checkpoints name it
  local  what this rank's model holds of it: the full tensor, or a `TensorShard` of it
  shard  this rank's ZeRO share: one contiguous range of the flattened local tensor
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

# Tensors and shards start on multiples of this many elements: GPU kernels are slower on unaligned addresses.
ALIGNMENT = 16


class Box(NamedTuple):
    """A rectangular part of a tensor: an offset and a size per dimension."""

    offsets: Shape
    sizes: Shape

    @classmethod
    def full(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def intersect(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """The index that picks this box from the full tensor, or from an array that holds only `within`."""
        origin = within.offsets if within else (0,) * len(self.sizes)
        return tuple(slice(at - zero, at - zero + size) for at, size, zero in zip(*self, origin, strict=True))


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cover elements `start` to `stop` of a flattened tensor with boxes, in order. Each is contiguous in memory."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    first_full_row, last_full_row = -(-start // row), stop // row

    def part_of_row(index: int, begin: int, end: int) -> Iterator[Box]:
        for box in boxes_of_range(shape[1:], begin - index * row, end - index * row):
            yield Box((index, *box.offsets), (1, *box.sizes))

    if first_full_row > last_full_row:
        yield from part_of_row(last_full_row, start, stop)
        return
    yield from part_of_row(first_full_row - 1, start, first_full_row * row)
    if first_full_row < last_full_row:
        yield Box((first_full_row, *(0 for _ in shape[1:])), (last_full_row - first_full_row, *shape[1:]))
    yield from part_of_row(last_full_row, last_full_row * row, stop)


@dataclass(frozen=True)
class TensorShard:
    """A tensor-parallel rank's part of a full tensor: for each dimension, (start, size) ranges, joined in order.

    A fused QKV weight has three ranges along its rows. Most weights have one in each dimension.
    """

    full_shape: Shape
    ranges: tuple[tuple[tuple[int, int], ...], ...]

    @classmethod
    def full(cls, shape: Sequence[int]) -> "TensorShard":
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    @property
    def local_shape(self) -> Shape:
        return tuple(sum(size for _, size in ranges) for ranges in self.ranges)

    def split(self, dim: int, index: int, count: int, sections: Sequence[int] = ()) -> "TensorShard":
        """Part `index` of `count` of each range along `dim`. `sections` first cuts that dimension into ranges."""
        ranges = zip(accumulate(sections, initial=0), sections, strict=False) if sections else self.ranges[dim]
        parts = []
        for start, size in ranges:
            sizes = part_sizes(size, count)
            parts.append((start + sum(sizes[:index]), sizes[index]))
        return TensorShard(self.full_shape, (*self.ranges[:dim], tuple(parts), *self.ranges[dim + 1 :]))

    def locate(self, local: Box) -> Iterator[tuple[Box, Box]]:
        """Split a box of the local tensor into (part of it, where that part lies in the full tensor) pairs."""
        starts = [accumulate((size for _, size in ranges), initial=0) for ranges in self.ranges]
        for block in product(*map(zip, starts, self.ranges)):
            in_local = Box(tuple(at for at, _ in block), tuple(size for _, (_, size) in block))
            if part := local.intersect(in_local):
                shifts = (start - at for at, (start, _) in block)
                yield part, Box(tuple(map(sum, zip(part.offsets, shifts, strict=True))), part.sizes)


def part_sizes(total: int, count: int) -> list[int]:
    """Shares that differ by at most one, the larger first."""
    return [total // count + (index < total % count) for index in range(count)]


class Span(NamedTuple):
    """The part of one local tensor that lies in one rank's shard."""

    start: int  # In the flattened local tensor.
    stop: int
    at: int  # Where it begins in the rank's shard.

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def in_shard(self) -> slice:
        return slice(self.at, self.at + self.numel)


class FlatLayout:
    """Tensors laid end to end in one flat buffer, which is cut into `num_shards` equal shards.

    A tensor may straddle shards or miss one altogether. In return one collective moves the whole buffer, and the
    tensors are views of it with no copy in or out.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], num_shards: int, alignment: int = ALIGNMENT) -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.numels = [prod(shape) for shape in self.shapes]
        self.num_shards = num_shards
        *self.offsets, end = accumulate((_round_up(numel, alignment) for numel in self.numels), initial=0)
        self.numel = _round_up(end, alignment * num_shards)
        self.shard_numel = self.numel // num_shards

    def in_flat(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index] + self.numels[index])

    def shard_in_flat(self, rank: int) -> slice:
        return slice(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def span(self, index: int, rank: int) -> Span:
        """What `rank` holds of tensor `index`; empty if nothing."""
        return self.overlap(index, self.shard_in_flat(rank))

    def overlap(self, index: int, part: slice) -> Span:
        """What a range of the flat buffer holds of tensor `index`; empty if nothing."""
        offset = self.offsets[index]
        start, stop = max(part.start - offset, 0), min(part.stop - offset, self.numels[index])
        return Span(start, stop, offset + start - part.start) if start < stop else Span(0, 0, 0)

    def holders(self, index: int) -> range:
        """The ranks that hold a part of tensor `index`."""
        if not self.numels[index]:
            return range(0)
        flat = self.in_flat(index)
        return range(flat.start // self.shard_numel, (flat.stop - 1) // self.shard_numel + 1)

    def padding(self) -> list[slice]:
        """The ranges of the flat buffer that belong to no tensor."""
        ends = [offset + numel for offset, numel in zip(self.offsets, self.numels, strict=True)]
        starts = [*self.offsets[1:], self.numel]
        return [slice(end, start) for end, start in zip(ends, starts, strict=True) if end < start]


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
