"""The dtypes that a checkpoint can hold, under torch's names, as NumPy knows them."""

import ml_dtypes
import numpy as np

from dsbackend.errors import CheckpointError

SAFETENSORS_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}
# What a change of precision applies to. An 8-bit float means nothing without its scale, so it stays as it is.
CASTABLE = ("float64", "float32", "float16", "bfloat16")

_NUMPY = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in SAFETENSORS_CODES}
_SPELLINGS = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def numpy_dtype(name: str) -> np.dtype:
    return _NUMPY[name]


def itemsize(name: str) -> int:
    return _NUMPY[name].itemsize


def dtype_name(torch_dtype: object, tensor_name: str) -> str:
    name = str(torch_dtype).removeprefix("torch.")
    if name not in _NUMPY:
        raise CheckpointError(
            f"{tensor_name!r} has dtype {name}, which safetensors cannot store. Use one of: {', '.join(_NUMPY)}."
        )
    return name


def parse_precision(dtype: object) -> str:
    """The name of a floating-point dtype that a user gave as text or as a torch dtype."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in CASTABLE:
        raise CheckpointError(f"Cannot convert weights to {dtype!r}. Choose one of: {', '.join(CASTABLE)}.")
    return name


def bytes_of(values: np.ndarray) -> memoryview:
    """The array's bytes in row-major order; a view of it if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
