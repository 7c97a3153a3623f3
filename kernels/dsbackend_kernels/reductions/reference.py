"""The reductions in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsbackend_kernels.pieces import pieces


@torch.no_grad()
def sum_of_squares(tensors: list[Tensor], total: Tensor) -> None:
    sums = [tensor.view(-1)[span].float().square().sum() for tensor in tensors for span in pieces(tensor)]
    if sums:
        total.copy_(torch.stack(sums).sum())


@torch.no_grad()
def segment_norms(tensors: Sequence[Tensor], ranges: list[list[tuple[int, int]]], out: Tensor) -> None:
    segments = (tensor.view(-1)[start:stop] for tensor, own in zip(tensors, ranges, strict=True) for start, stop in own)
    for segment, row in zip(segments, out, strict=True):
        if segment.numel():
            sum_of_squares([segment], row[0])
            lowest, highest = segment.aminmax()
            row[1] = torch.maximum(lowest.abs(), highest.abs())


@torch.no_grad()
def accumulate(out: Tensor, sources: list[Tensor], scale: float, add: bool) -> None:
    dtype = torch.float64 if torch.float64 in (out.dtype, sources[0].dtype) else torch.float32
    for span in pieces(out):
        target = out.view(-1)[span]
        total = sources[0].view(-1)[span].to(dtype, copy=True)
        for source in sources[1:]:
            total += source.view(-1)[span]
        total *= scale
        if add:
            total += target
        target.copy_(total)
