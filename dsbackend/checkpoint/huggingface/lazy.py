"""Tensors in safetensors files, and their stacks, concatenations, chunks and transposes, of which any box can be read.

transformers converts a checkpoint's tensors to a model's with a few such operations. Run on these objects in place of
tensors, its own code yields a description of where each element of the result is stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.boxes import narrow
from dsbackend.checkpoint.format.contents import Array, File
from dsbackend.checkpoint.format.storage import RangeReader
from dsbackend.checkpoint.format.tensors import as_numpy
from dsbackend.sharding.layout import Box, Shape

_READ_BYTES = 1 << 20


class LazyTensor(ABC):
    shape: Shape

    @abstractmethod
    def read_into(self, out: Tensor, box: Box) -> None:
        """Copy a box into `out`, which has its sizes and any dtype, device and strides."""

    def contiguous(self) -> "LazyTensor":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operations: dict[Any, Callable[..., Any]] = {
            torch.cat: _cat,
            torch.stack: _stack,
            torch.chunk: _chunk,
            torch.transpose: _transpose,
        }
        return operations[function](*args, **(kwargs or {})) if function in operations else NotImplemented


class InFile(LazyTensor):
    def __init__(self, array: Array, reader: RangeReader) -> None:
        self.shape = array.shape
        self.dtype: torch.dtype = getattr(torch, array.dtype)
        self._array = array
        self._reader = reader

    def read(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._read_rows(values, 0)
        return values

    def read_into(self, out: Tensor, box: Box) -> None:
        if not self.shape:
            out.copy_(self.read())
            return
        step = max(_READ_BYTES // max(prod(self.shape[1:]) * self.dtype.itemsize, 1), 1)
        scratch = torch.empty(min(step, box.sizes[0]), *self.shape[1:], dtype=self.dtype, device="cpu")
        for done in range(0, box.sizes[0], step):
            rows = scratch[: box.sizes[0] - done]
            self._read_rows(rows, box.offsets[0] + done)
            out[done : done + step].copy_(rows[(slice(None), *box.slices()[1:])])

    def _read_rows(self, rows: Tensor, first: int) -> None:
        for piece in self._array.pieces if rows.numel() else ():  # A safetensors file has one.
            assert isinstance(piece.source, File)
            offset = piece.offset + first * prod(self.shape[1:]) * self.dtype.itemsize
            self._reader.read_into(dtypes.bytes_of(as_numpy(rows)), piece.source.path, offset, piece.source.mtime_ns)


@dataclass
class Computed(LazyTensor):
    """The result of any other conversion, which is computed in full for each read."""

    shape: Shape
    compute: Callable[[], Tensor]

    def read_into(self, out: Tensor, box: Box) -> None:
        out.copy_(self.compute()[box.slices()])


@dataclass
class _Concatenated(LazyTensor):
    shape: Shape
    parts: Sequence[LazyTensor]
    dim: int

    def read_into(self, out: Tensor, box: Box) -> None:
        dim = self.dim
        start = box.offsets[dim]  # Relative to the part.
        for part in self.parts:
            first, last = max(start, 0), min(start + box.sizes[dim], part.shape[dim])
            if first < last:
                part.read_into(out.narrow(dim, first - start, last - first), narrow(box, dim, first, last))
            start -= part.shape[dim]


@dataclass
class _Unsqueezed(LazyTensor):
    shape: Shape
    base: LazyTensor
    dim: int

    def read_into(self, out: Tensor, box: Box) -> None:
        self.base.read_into(out.squeeze(self.dim), Box(*(_spliced(values, self.dim, 1) for values in box)))


@dataclass
class _Narrowed(LazyTensor):
    shape: Shape
    base: LazyTensor
    dim: int
    start: int

    def read_into(self, out: Tensor, box: Box) -> None:
        first = self.start + box.offsets[self.dim]
        self.base.read_into(out, narrow(box, self.dim, first, first + box.sizes[self.dim]))


@dataclass
class _Transposed(LazyTensor):
    shape: Shape
    base: LazyTensor
    dims: tuple[int, int]

    def read_into(self, out: Tensor, box: Box) -> None:
        self.base.read_into(out.transpose(*self.dims), Box(*(_swapped(values, *self.dims) for values in box)))


def _cat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    dim %= len(parts[0].shape)
    if len({_spliced(part.shape, dim, 1) for part in parts}) > 1:
        raise ValueError(f"tensors of the shapes {sorted({part.shape for part in parts})} cannot be joined")
    return _Concatenated(_spliced(parts[0].shape, dim, 1, sum(part.shape[dim] for part in parts)), list(parts), dim)


def _stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    dim %= len(parts[0].shape) + 1
    return _cat([_Unsqueezed(_spliced(part.shape, dim, 0, 1), part, dim) for part in parts], dim)


def _chunk(base: LazyTensor, chunks: int, dim: int = 0) -> list[LazyTensor]:
    dim %= len(base.shape)
    total = base.shape[dim]
    size = -(-total // chunks)
    return [
        _Narrowed(_spliced(base.shape, dim, 1, min(size, total - at)), base, dim, at) for at in range(0, total, size)
    ]


def _transpose(base: LazyTensor, dim0: int, dim1: int) -> LazyTensor:
    return _Transposed(_swapped(base.shape, dim0, dim1), base, (dim0, dim1))


def _spliced(values: Shape, at: int, num_removed: int, *inserted: int) -> Shape:
    return (*values[:at], *inserted, *values[at + num_removed :])


def _swapped(values: Shape, first: int, second: int) -> Shape:
    result = list(values)
    result[first], result[second] = result[second], result[first]
    return tuple(result)
