"""The rows that reach a chunk of experts in one all-to-all. They arrive rank by rank, and run expert by expert."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Gather(NamedTuple):
    sources: Tensor  # The row that each row of the result is a copy of.
    zeros: Tensor | None = None  # The rows of the result that are padding.


class Batch:
    """How a chunk's rows belong to its experts.

    Args:
        received: The number of rows from each rank for each expert, on the device.
        received_on_host: The same numbers.
        row_multiple: Each expert's rows are padded with zeros to a multiple of this. Padding waits for the device.
    """

    def __init__(self, received: Tensor, received_on_host: list[list[int]], row_multiple: int) -> None:
        unpadded = [sum(of_expert) for of_expert in zip(*received_on_host, strict=True)]
        self.sizes = [size + -size % row_multiple for size in unpadded]  # Of each expert's rows, once they are sorted.
        self._received = received
        self._row_multiple = row_multiple
        self._num_arrivals = sum(unpadded)
        self._is_padded = self.sizes != unpadded
        self._arrives_sorted = 1 in received.shape and not self._is_padded

    @cached_property
    def offsets(self) -> Tensor:
        """Where each expert's rows end, on the device."""
        return self._sizes_on_device.cumsum(0, dtype=torch.int32)

    @cached_property
    def expert_ids(self) -> Tensor:
        """Each sorted row's expert within the chunk."""
        return torch.repeat_interleave(self._sizes_on_device, output_size=sum(self.sizes))

    def sort(self, rows: Tensor) -> Tensor:
        return rows if self._arrives_sorted else _Reorder.apply(rows, *self._gathers)

    def unsort(self, rows: Tensor) -> Tensor:
        """Back into the order of arrival, without the padding."""
        return rows if self._arrives_sorted else _Reorder.apply(rows, *reversed(self._gathers))

    @cached_property
    def _sizes_on_device(self) -> Tensor:
        sizes = self._received.sum(0)
        return sizes + -sizes % self._row_multiple if self._is_padded else sizes

    @cached_property
    def _gathers(self) -> tuple[_Gather, _Gather]:
        """The sorting, and its inverse. The rows from one rank for one expert stay together, and move by one shift."""
        received = self._received
        counts = received.flatten()
        starts = self.offsets - self._sizes_on_device + received.cumsum(0) - received
        shifts = starts.flatten() - (counts.cumsum(0) - counts)
        arrivals = torch.arange(self._num_arrivals, device=received.device)
        places = arrivals + shifts.repeat_interleave(counts, output_size=self._num_arrivals)
        sources = arrivals.new_full([sum(self.sizes)], -1).scatter_(0, places, arrivals)
        if not self._is_padded:
            return _Gather(sources), _Gather(places)
        return _Gather(sources.clamp(min=0), (sources < 0).nonzero().flatten()), _Gather(places)


class _Reorder(torch.autograd.Function):
    """The backward of `index_select` would add into zeros, which is slower than the inverse gather."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, gather: _Gather, inverse: _Gather) -> Tensor:
        ctx.reverse = (inverse, gather)
        result = rows.index_select(0, gather.sources)
        return result if gather.zeros is None else result.index_fill_(0, gather.zeros, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Reorder.apply(grad, *ctx.reverse), None, None
