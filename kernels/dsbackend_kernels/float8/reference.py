"""Casts to FP8, in plain torch."""

import torch
from torch import Tensor

BLOCK = 128
RECORD_BYTES = 4 + BLOCK
SMALLEST_SCALE = 2.0**-100  # The inverse of a smaller one could overflow.
SMALLEST_POWER = 2.0**-40  # As in torchao, a matrix of zeros is scaled as if it reached about 1e-12.


def top_power(dtype: torch.dtype) -> float:
    """Both formats reach 1.75 times this power of two."""
    return torch.finfo(dtype).max / 1.75


def cast_float8(
    matrix: Tensor, largest: Tensor, dtype: torch.dtype, out: Tensor | None, transposed: Tensor | None, scale: Tensor
) -> None:
    scale.copy_(_power_for(largest.float()).clamp(min=SMALLEST_POWER) / top_power(dtype))
    limit = torch.finfo(dtype).max
    values = (matrix.float() / scale).clamp(-limit, limit).to(dtype)  # A GPU's conversion saturates too.
    for target, source in ((out, values), (transposed, values.T)):
        if target is not None:
            target.zero_()[: source.shape[0], : source.shape[1]] = source


def pack_float8(packed: Tensor, values: Tensor) -> None:
    blocks = values.view(-1, BLOCK).float()
    scales = (_power_for(blocks.abs().amax(1, keepdim=True)) / 256).clamp(min=SMALLEST_SCALE)
    records = packed.view(-1, RECORD_BYTES)
    records[:, :4] = scales.view(torch.uint8)
    records[:, 4:] = (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8)


def unpack_float8(out: Tensor, packed: Tensor) -> None:
    records = packed.view(-1, RECORD_BYTES)
    values = records[:, 4:].view(torch.float8_e4m3fn).float()
    out.view(-1, BLOCK).copy_(values.mul_(records[:, :4].view(torch.float32)))


def _power_for(largest: Tensor) -> Tensor:
    """The least power of two of which `largest` is at most 1.75 times. A larger mantissa carries into the exponent."""
    power = ((largest.view(torch.int32) + 0x1FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(largest.isfinite(), power, torch.nan)
