"""Sums over gradients: the norms of many tensors or of their segments, and the elementwise sum of a few."""

from collections.abc import Iterable, Sequence
from itertools import accumulate as running_sums

import torch
from torch import Tensor

from dsbackend_kernels.backends import implementation
from dsbackend_kernels.checks import check_flat, check_float, check_same_or_apart
from dsbackend_kernels.reductions import reference

MAX_SOURCES = 8
CHUNK = 32768  # The most elements that one thread or Triton program sums at a time.


class Segments:
    """Ranges of some flat tensors. Make it once, since it copies its tables to the device.

    Args:
        ranges: For each tensor, the slices of it. They may be empty, and need not cover it.
        device: Where the tensors will be.
    """

    def __init__(self, ranges: Sequence[Sequence[slice]], device: torch.device) -> None:
        self.ranges = [[(part.start, part.stop) for part in parts] for parts in ranges]
        flat = [(index, start, stop) for index, parts in enumerate(self.ranges) for start, stop in parts]
        if any(not 0 <= start <= stop for _, start, stop in flat):
            raise ValueError(f"Each range needs 0 <= start <= stop, but they are {self.ranges}.")
        self.count = len(flat)
        self.least_sizes = [max((stop for _, stop in parts), default=0) for parts in self.ranges]
        self.is_aligned = all(start % 8 == 0 for _, start, _ in flat)
        chunks = [
            [(index, at, min(CHUNK, stop - at)) for at in range(start, stop, CHUNK)] for index, start, stop in flat
        ]
        rows = [chunk for own in chunks for chunk in own]
        self.chunks = torch.tensor(rows, dtype=torch.int64, device=device).view(-1, 3)  # Tensor, start and size.
        self.first_chunks = torch.tensor(list(running_sums(map(len, chunks), initial=0)), device=device)


def sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-dim fp32 tensor on their device (the CPU if there are none).

    An inf or NaN anywhere makes the result non-finite, so this is the overflow check too.

    Args:
        tensors: Tensors of any float dtypes, on one device.
    """
    dense, device, has_double = [], None, False
    for tensor in tensors:
        check_float("each of tensors", tensor, device)
        device = tensor.device
        has_double = has_double or tensor.dtype is torch.float64
        dense.append(tensor.contiguous())
    total = torch.zeros((), dtype=torch.float32, device=device or "cpu")
    backend = reference if has_double else implementation(__name__, total)
    backend.sum_of_squares(dense, total)
    return total


def segment_norms(tensors: Sequence[Tensor], segments: Segments) -> Tensor:
    """Measure each segment in one pass.

    Args:
        tensors: Contiguous tensors of any float or complex dtypes, on the device of `segments`.
        segments: Their ranges.

    Returns:
        An fp32 tensor with a row for each segment: the sum of its squares, and its largest magnitude. A NaN in the
        segment makes both NaN, and an empty one has zeros.
    """
    if len(tensors) != len(segments.ranges):
        raise ValueError(f"There are {len(tensors)} tensors, but the segments are those of {len(segments.ranges)}.")
    tensors = [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors]
    device, has_double = segments.chunks.device, False
    for tensor, size in zip(tensors, segments.least_sizes, strict=True):
        check_float("each of tensors", tensor, device)
        if tensor.numel() < size or not tensor.is_contiguous():
            raise ValueError(f"A tensor must be contiguous and hold its segments' {size} elements: {tensor.shape}.")
        has_double = has_double or tensor.dtype is torch.float64
    out = torch.zeros(segments.count, 2, dtype=torch.float32, device=device)
    backend = reference if has_double else implementation(__name__, out)
    if backend is reference:
        reference.segment_norms(tensors, segments.ranges, out)
    else:
        backend.segment_norms(list(tensors), segments.chunks, segments.first_chunks, segments.is_aligned, out)
    return out


def accumulate(out: Tensor, sources: Sequence[Tensor], *, scale: float = 1.0, add: bool = False) -> None:
    """Set `out` to `scale * sum(sources)`, plus its old value if `add`. The sum is taken in fp32, in list order.

    Args:
        out: A contiguous float tensor. It may have another dtype than the sources, and may be one of them.
        sources: 1 to 8 contiguous tensors of one dtype, each of the size of `out`.
        scale: What their sum is multiplied by.
        add: Whether to add to `out`, and not overwrite it.
    """
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise ValueError(f"accumulate takes 1 to {MAX_SOURCES} sources, not {len(sources)}. Sum them in groups.")
    for source in sources:
        has_double = check_flat(out=out, source=source)
        check_same_or_apart(out, "a source", source)
        if source.dtype is not sources[0].dtype:
            raise TypeError(f"The sources must have one dtype, but there are {sources[0].dtype} and {source.dtype}.")
    backend = reference if has_double else implementation(__name__, out)
    backend.accumulate(out, list(sources), scale, bool(add))
