"""The dtypes that a checkpoint can hold, under torch's names, as NumPy knows them."""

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

# NumPy lacks these. They move as opaque bytes, on which an accidental cast fails, and only `cast` reads them.
_OPAQUE = {"bfloat16": "V2", "float8_e4m3fn": "V1", "float8_e5m2": "V1", "float8_e8m0fnu": "V1"}
_NUMPY = {name: np.dtype(_OPAQUE.get(name, name)) for name in SAFETENSORS_CODES}
_SPELLINGS = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def numpy_dtype(name: str) -> np.dtype:
    return _NUMPY[name]


def itemsize(name: str) -> int:
    return _NUMPY[name].itemsize


def name_of(torch_dtype: object) -> str:
    return str(torch_dtype).removeprefix("torch.")


def is_storable(torch_dtype: object) -> bool:
    return name_of(torch_dtype) in _NUMPY


def dtype_name(torch_dtype: object, tensor_name: str) -> str:
    """Like `name_of`, for a tensor that is to be stored."""
    name = name_of(torch_dtype)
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


def cast(values: np.ndarray, source: str, target: str, name: str) -> np.ndarray:
    """Round to the nearest, as torch does. `name` is the tensor's, for the error."""
    if source == target:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.view(_numeric(source))
        converted = values.astype(_numeric(target))
        if target == "float16" and np.isinf(converted).sum() > np.isinf(values).sum():
            raise CheckpointError(f"{name!r} has values that are too large for float16. Choose bfloat16 or float32.")
    return converted.view(_NUMPY[target])


def _numeric(name: str) -> np.dtype:
    if name not in _OPAQUE:
        return _NUMPY[name]
    import ml_dtypes  # Importing it takes longer than merging a small model.

    return np.dtype(getattr(ml_dtypes, name))


def bytes_of(values: np.ndarray) -> memoryview:
    """The array's bytes in row-major order; a view of it if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
