"""Block quantization in plain torch."""

import torch
from torch import Tensor

from dsbackend_kernels.pieces import pieces
from dsbackend_kernels.quantization import BLOCK, COLUMNS, ROWS, SCALE_BYTES, SMALLEST_SCALE


@torch.no_grad()
def quantize(packed: Tensor, values: Tensor, bits: int) -> None:
    zero = 1 << (bits - 1)
    records = packed.view(-1, SCALE_BYTES + bits * COLUMNS)
    for span in pieces(values):
        blocks = values.view(-1)[span].view(-1, BLOCK).float()
        largest = blocks.abs().amax(1, keepdim=True)
        is_usable = largest.isfinite() & (largest >= SMALLEST_SCALE)
        codes = torch.where(is_usable, blocks * ((zero - 1) / largest), 0).round().long() + zero
        columns = (codes.view(-1, ROWS, COLUMNS) << _shifts(ROWS, bits, packed)).sum(1, keepdim=True)
        own = records[span.start // BLOCK : span.stop // BLOCK]
        own[:, :SCALE_BYTES] = largest.view(torch.uint8)
        own[:, SCALE_BYTES:] = (columns >> _shifts(bits, 8, packed) & 0xFF).flatten(1)


@torch.no_grad()
def dequantize(
    out: Tensor, packed: Tensor, bits: int, count: int, scale: float, exact: Tensor | None, exact_index: int
) -> None:
    terms = packed.view(count, out.numel() // BLOCK, SCALE_BYTES + bits * COLUMNS)
    for span in pieces(out):
        total = torch.zeros(span.stop - span.start, dtype=torch.float32, device=out.device)
        for index, records in enumerate(terms[:, span.start // BLOCK : span.stop // BLOCK]):
            total += exact.view(-1)[span] if exact is not None and index == exact_index else _values(records, bits)
        out.view(-1)[span] = total * scale


def _values(records: Tensor, bits: int) -> Tensor:
    zero = 1 << (bits - 1)
    largest = records[:, :SCALE_BYTES].contiguous().view(torch.float32)
    planes = records[:, SCALE_BYTES:].long().view(-1, bits, COLUMNS)
    columns = (planes << _shifts(bits, 8, records)).sum(1, keepdim=True)
    codes = (columns >> _shifts(ROWS, bits, records) & (2 * zero - 1)) - zero
    return (codes.flatten(1).float() * (1 / (zero - 1)) * largest).view(-1)


def _shifts(count: int, width: int, beside: Tensor) -> Tensor:
    return torch.arange(0, count * width, width, device=beside.device)[:, None]
