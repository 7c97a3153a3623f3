"""Packing as FP8, in plain torch."""

import torch
from torch import Tensor

BLOCK = 128
RECORD_BYTES = 4 + BLOCK
SMALLEST_SCALE = 2.0**-100  # The inverse of a smaller one could overflow.


def pack_float8(packed: Tensor, values: Tensor) -> None:
    blocks = values.view(-1, BLOCK).float()
    largest = blocks.abs().amax(1, keepdim=True)
    # e4m3 reaches 1.75 * 2^8. The addition carries into the exponent if the mantissa is above 1.75.
    power = ((largest.view(torch.int32) + 0x1FFFFF) & 0x7F800000).view(torch.float32)
    scales = torch.where(largest.isfinite(), (power / 256).clamp(min=SMALLEST_SCALE), torch.nan)
    records = packed.view(-1, RECORD_BYTES)
    records[:, :4] = scales.view(torch.uint8)
    records[:, 4:] = (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8)


def unpack_float8(out: Tensor, packed: Tensor) -> None:
    records = packed.view(-1, RECORD_BYTES)
    values = records[:, 4:].view(torch.float8_e4m3fn).float()
    out.view(-1, BLOCK).copy_(values.mul_(records[:, :4].view(torch.float32)))
