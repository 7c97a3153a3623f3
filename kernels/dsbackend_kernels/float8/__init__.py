"""Casts to FP8: of a matrix for `torch._scaled_mm`, and of weights for sending. Every scale is a power of two."""

from types import ModuleType

import torch
from torch import Tensor

from dsbackend_kernels.backends import backend_name, implementation
from dsbackend_kernels.checks import check_flat
from dsbackend_kernels.float8 import reference
from dsbackend_kernels.float8.reference import BLOCK, RECORD_BYTES

ALIGNMENT = 16  # `torch._scaled_mm` needs it of the summed dimension, and of the result's columns.


def cast_float8(matrix: Tensor, dtype: torch.dtype, plain: bool, transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Round a matrix to FP8 under one scale, and write it in either layout or both, padded with zeros to ALIGNMENT.

    The compiler fuses the search for the largest magnitude with whatever makes the matrix. The cast is an operator that
    it cannot look into, because a transposing kernel of its own can be ten times slower.

    Args:
        matrix: An fp32, bf16 or fp16 matrix with elements.
        dtype: float8_e4m3fn or float8_e5m2.
        plain: Whether the matrix itself is wanted.
        transposed: Whether its transpose is wanted.

    Returns:
        The matrix and its transpose, each contiguous, or empty if it is not wanted; and the scale by which the values
        were multiplied. That is the largest with which they fit, or NaN if any is not finite.
    """
    if matrix.dim() != 2 or dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise ValueError(f"It casts a matrix to e4m3 or e5m2, and not {matrix.dim()} dimensions to {dtype}.")
    largest = torch.linalg.vector_norm(matrix, torch.inf)
    return torch.ops.dsbackend.cast_float8(matrix, largest, dtype, plain, transposed)


def _cast_outputs(
    matrix: Tensor, largest: Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = ((size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for size in matrix.shape)
    return (
        matrix.new_empty((rows, columns) if plain else 0, dtype=dtype),
        matrix.new_empty((columns, rows) if transposed else 0, dtype=dtype),
        matrix.new_empty((), dtype=torch.float32),
    )


def _cast(
    matrix: Tensor, largest: Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    out, out_transposed, scale = _cast_outputs(matrix, largest, dtype, plain, transposed)
    outputs = (out if plain else None, out_transposed if transposed else None, scale)
    _backend_for(matrix).cast_float8(matrix.contiguous(), largest, dtype, *outputs)
    return out, out_transposed, scale


# Unlike the layers' operators it returns its results, so that the compiler casts an input that layers share only once.
_library = torch.library.Library("dsbackend", "FRAGMENT")
_library.define(
    "cast_float8(Tensor matrix, Tensor largest, ScalarType dtype, bool plain, bool transposed) "
    "-> (Tensor, Tensor, Tensor)"
)
_library.impl("cast_float8", _cast, "CompositeExplicitAutograd")
_library.impl("cast_float8", _cast_outputs, "Meta")


def pack_float8(values: Tensor) -> Tensor:
    """Round each value to the nearest e4m3 number under its block's scale. An inf or NaN makes its whole block NaN.

    Each 128 values become the smallest scale with which they fit, in fp32, and a byte each to multiply by it.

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
