"""FP8: casting and multiplying matrices, and packing weights for sending. Every scale is a power of two."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend_kernels.backends import backend_name, implementation
from dsbackend_kernels.checks import check_flat
from dsbackend_kernels.float8 import reference
from dsbackend_kernels.float8.reference import BLOCK, RECORD_BYTES
from dsbackend_kernels.operators import bypassing_dispatcher

ALIGNMENT = 16  # `torch._scaled_mm` needs it of the summed dimension, and of the result's columns.


class Float8Matrix(NamedTuple):
    """A layout that was not asked for is None. The others are contiguous, and padded with zeros to ALIGNMENT."""

    plain: Tensor | None
    transposed: Tensor | None
    scale: Tensor  # The smallest by which FP8 values can be multiplied to give the matrix. NaN if that is not finite.
    largest: Tensor  # The matrix's largest magnitude.


def cast_float8(
    matrix: Tensor, dtype: torch.dtype, plain: bool, transposed: bool, largest: Tensor | None = None
) -> Float8Matrix:
    """Round a matrix to FP8 under one scale, and write it in either layout or both.

    The compiler fuses the search for the largest magnitude with whatever makes the matrix. The cast is an operator that
    it cannot look into, because a transposing kernel of its own can be ten times slower.

    Args:
        matrix: An fp32, bf16 or fp16 matrix with elements.
        dtype: float8_e4m3fn or float8_e5m2.
        plain: Whether the matrix itself is wanted.
        transposed: Whether its transpose is wanted.
        largest: That of an earlier cast of this matrix, which spares the search.

    Returns:
        The layouts, and their scale as `torch._scaled_mm` takes it.
    """
    if matrix.dim() != 2 or dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise ValueError(f"It casts a matrix to e4m3 or e5m2, and not {matrix.dim()} dimensions to {dtype}.")
    if largest is None:
        largest = torch.linalg.vector_norm(matrix, torch.inf)
    outputs = _cast_operator(matrix, largest, dtype, plain, transposed)
    return Float8Matrix(outputs[1] if plain else None, outputs[-1] if transposed else None, outputs[0], largest)


def _cast_outputs(matrix: Tensor, largest: Tensor, dtype: torch.dtype, plain: bool, transposed: bool) -> list[Tensor]:
    rows, columns = [(size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for size in matrix.shape]
    shapes = [(rows, columns)] * plain + [(columns, rows)] * transposed
    return [matrix.new_empty((), dtype=torch.float32), *[matrix.new_empty(shape, dtype=dtype) for shape in shapes]]


def _cast(matrix: Tensor, largest: Tensor, dtype: torch.dtype, plain: bool, transposed: bool) -> list[Tensor]:
    outputs = _cast_outputs(matrix, largest, dtype, plain, transposed)
    layouts = (outputs[1] if plain else None, outputs[-1] if transposed else None)
    _backend_for(matrix).cast_float8(matrix.contiguous(), largest, dtype, *layouts, outputs[0])
    return outputs


# Unlike the layers' operators it returns its results, so that the compiler casts an input that layers share only once.
_library = torch.library.Library("dsbackend", "FRAGMENT")
_library.define("cast_float8(Tensor matrix, Tensor largest, ScalarType dtype, bool plain, bool transposed) -> Tensor[]")
_library.impl("cast_float8", _cast, "CompositeExplicitAutograd")
_library.impl("cast_float8", _cast_outputs, "Meta")
_cast_operator = bypassing_dispatcher(torch.ops.dsbackend.cast_float8.default, _cast)


def multiply_float8(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype, fast_accumulation: bool
) -> Tensor:
    """`(left * left_scale) @ (right * right_scale).T`, of two results of `cast_float8`.

    Args:
        left: An FP8 matrix, which may have been cut to any number of rows.
        left_scale: Its scale.
        right: An e4m3 matrix with as many columns.
        right_scale: Its scale.
        dtype: That of the result.
        fast_accumulation: Whether to sum in the tensor cores' own precision, which is less than fp32.

    Returns:
        The product.
    """
    return torch._scaled_mm(left, right.T, left_scale, right_scale, out_dtype=dtype, use_fast_accum=fast_accumulation)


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
    return implementation(__name__, values) if values.is_cuda or backend_name("cpu") == "triton" else reference
