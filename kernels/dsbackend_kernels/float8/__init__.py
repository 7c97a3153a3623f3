"""Weights as FP8, for sending. Each BLOCK values become a scale in fp32, followed by their e4m3 bytes.

The scale is the smallest power of two with which the block's values fit, and a value is its byte times that.
"""

from types import ModuleType

import torch
from torch import Tensor

from dsbackend_kernels.backends import backend_name, implementation
from dsbackend_kernels.checks import check_flat
from dsbackend_kernels.float8 import reference
from dsbackend_kernels.float8.reference import BLOCK, RECORD_BYTES


def pack_float8(values: Tensor) -> Tensor:
    """Round each value to the nearest e4m3 number under its block's scale. An inf or NaN makes its whole block NaN.

    Args:
        values: A contiguous fp32, bf16 or fp16 tensor, with a multiple of 128 elements.

    Returns:
        A flat uint8 tensor. Several of them, end to end, are what their values would give end to end.
    """
    packed = torch.empty(_packed_size(values), dtype=torch.uint8, device=values.device)
    _backend_for(values).pack_float8(packed, values)
    return packed


def unpack_float8(out: Tensor, packed: Tensor) -> None:
    """Write the values that `pack_float8` has packed.

    Args:
        out: A contiguous fp32, bf16 or fp16 tensor, with as many elements as were packed.
        packed: The bytes.
    """
    size = _packed_size(out)
    if (packed.dtype, packed.device, packed.shape) != (torch.uint8, out.device, (size,)) or not packed.is_contiguous():
        raise ValueError(
            f"packed is {packed.dtype} of {list(packed.shape)} on {packed.device}, but {out.numel()} elements need "
            f"{size} contiguous uint8 on {out.device}."
        )
    _backend_for(out).unpack_float8(out, packed)


def _packed_size(values: Tensor) -> int:
    if check_flat(values=values):
        raise TypeError("FP8 is packed from float32, bfloat16 or float16, not float64.")
    if values.numel() % BLOCK:
        raise ValueError(f"{values.numel()} elements do not fill whole blocks of {BLOCK}. Pad them with zeros.")
    return values.numel() // BLOCK * RECORD_BYTES


def _backend_for(values: Tensor) -> ModuleType:
    """There is no C++, because a CPU only emulates FP8."""
    return implementation(__name__, values) if backend_name(values.device.type) == "triton" else reference
