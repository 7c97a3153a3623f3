"""Symmetric block quantization, for sending weights and gradients in a few bits each.

Each BLOCK values become one record of bytes, so packed tensors can be cut and joined at any block:

    4 bytes           the block's largest magnitude, in fp32. A value is `code / largest code` times this.
    bits x 16 bytes   The block is read as 8 rows of 16. A column's 8 codes, each plus 2^(bits - 1), make one integer
                      with the first row in its lowest bits. Row j of these bytes holds byte j of each column's integer.

Columns lie side by side so that vector instructions pack them without shuffles.
"""

import torch
from torch import Tensor

from dsbackend_kernels.backends import implementation
from dsbackend_kernels.checks import check_flat

BLOCK = 128
SCALE_BYTES = 4
ROWS, COLUMNS = 8, 16
SMALLEST_SCALE = 2.0**-100  # A block below this becomes zeros, because the inverse of its scale could overflow.


def packed_size(numel: int, bits: int) -> int:
    """The bytes that `quantize` makes of `numel` values."""
    if bits not in range(2, 9):
        raise ValueError(f"bits is {bits}; it must be from 2 to 8.")
    if numel % BLOCK:
        raise ValueError(f"{numel} elements do not fill whole blocks of {BLOCK}. Pad them with zeros.")
    return numel // BLOCK * (SCALE_BYTES + bits * COLUMNS)


def quantize(values: Tensor, bits: int) -> Tensor:
    """Round each value to the nearest of its block's levels. An inf or NaN makes its whole block non-finite.

    Args:
        values: A contiguous fp32, bf16 or fp16 tensor, with a multiple of 128 elements.
        bits: The width of a code, from 2 to 8.

    Returns:
        A flat uint8 tensor, which `dequantize` reads.
    """
    _check_values(values=values)
    packed = torch.empty(packed_size(values.numel(), bits), dtype=torch.uint8, device=values.device)
    implementation(__name__, values).quantize(packed, values, bits)
    return packed


def dequantize(
    out: Tensor, packed: Tensor, bits: int, *, scale: float = 1.0, exact: tuple[int, Tensor] | None = None
) -> None:
    """Set `out` to `scale` times the sum of the terms in `packed`. The sum is taken in fp32, in their order.

    Args:
        out: A contiguous fp32, bf16 or fp16 tensor, with a multiple of 128 elements.
        packed: What `quantize` has made of one or more tensors of that size, end to end.
        bits: The width that `quantize` was given.
        scale: What the sum is multiplied by.
        exact: The index of a term, and values to take in its place. A rank has its own term unrounded.
    """
    exact_index, exact_values = exact or (-1, None)
    _check_values(out=out, **({} if exact_values is None else {"exact": exact_values}))
    size = packed_size(out.numel(), bits)
    if packed.dtype is not torch.uint8 or packed.device != out.device:
        raise TypeError(f"packed is {packed.dtype} on {packed.device}; it must be uint8 on {out.device}.")
    if not packed.is_contiguous() or packed.storage_offset() % SCALE_BYTES:
        raise ValueError(f"packed must be contiguous, and start at a multiple of {SCALE_BYTES} bytes.")
    count = packed.numel() // size if size else 1
    if not count or packed.numel() != count * size:
        raise ValueError(f"packed has {packed.numel()} bytes, but each term of {out.numel()} elements takes {size}.")
    if exact and size and exact_index not in range(count):
        raise ValueError(f"exact names the term {exact_index}, but packed has {count}.")
    implementation(__name__, out).dequantize(out, packed, bits, count, float(scale), exact_values, exact_index)


def _check_values(**tensors: Tensor) -> None:
    if check_flat(**tensors):
        raise TypeError("Block quantization takes float32, bfloat16 or float16, not float64.")
