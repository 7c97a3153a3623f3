"""Random bits for stochastic rounding: a hash of the element's index, the same on every backend and thread count."""

import torch
from torch import Tensor

_MASK32 = 2**32 - 1
_MASK64 = 2**64 - 1
_SMALLEST_NORMAL_HALF = 2.0**-14


def noise_key(seed: int, step: int = 0) -> int:
    """31 well-mixed bits, so that nearby seeds give unrelated noise and Triton always sees an int32."""
    key = (seed * 0x9E3779B97F4A7C15 + int(step)) & _MASK64
    key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
    key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK64
    return key >> 33


def noise_bits(key: int, start: int, stop: int, device: torch.device) -> Tensor:
    """32 random bits for each index in the range, held in int64."""
    bits = torch.arange(start + key, stop + key, device=device) & _MASK32
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _MASK32
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _MASK32
    return bits ^ (bits >> 15)


def round_stochastically(values: Tensor, dtype: torch.dtype, bits: Tensor) -> Tensor:
    """Round to a neighbour that the 16-bit `dtype` holds exactly, with no bias. The result is still fp32."""
    values = values.float()
    dropped = 0xFFFF if dtype is torch.bfloat16 else 0x1FFF
    lift = torch.zeros_like(values)
    if dtype is torch.float16:
        # Subnormal halves are spaced like the smallest normal ones, so they are rounded up there.
        lift = ((values.abs() < _SMALLEST_NORMAL_HALF) * _SMALLEST_NORMAL_HALF).copysign(values)
    rounded = ((values + lift).view(torch.int32) + (bits & dropped).int()) & ~dropped
    return torch.where(values.isnan(), values, rounded.view(torch.float32) - lift)
