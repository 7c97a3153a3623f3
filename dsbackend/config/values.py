"""The types of config values, and the spellings of each that people and integrations use."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, WithJsonSchema

AUTO = "auto"

DTYPE_SPELLINGS = {
    "float32": ("fp32", "float32", "float", "torch.float32"),
    "float16": ("fp16", "float16", "half", "torch.float16"),
    "bfloat16": ("bf16", "bfloat16", "torch.bfloat16"),
}

_BOOL = TypeAdapter(bool)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


def as_bool(value: Any) -> bool | None:
    """Read a value as a boolean field would, or give None if it is not one."""
    try:
        return _BOOL.validate_python(value)
    except ValidationError:
        return None


def plain_sequence(value: Any) -> Any:
    """A list in place of an array or of another library's sequence, such as OmegaConf's. Anything else is returned."""
    if getattr(value, "ndim", 0) == 1:
        return value.tolist()
    is_foreign = isinstance(value, Sequence) and not isinstance(value, list | tuple | str | bytes)
    return list(value) if is_foreign else value


def unquote(value: Any) -> Any:
    """Read "1e-4" and "true" as a number and a boolean, where no field says which type is wanted."""
    value = plain_sequence(value)
    if isinstance(value, list | tuple):
        items = [unquote(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        return float(value)
    return value


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    value = unquote(value)
    if isinstance(value, bool):
        raise ValueError("It should be a number")
    return value


def _whole_number(value: Any) -> Any:
    value = _number(value)
    if isinstance(value, float) and math.isfinite(value):
        if not value.is_integer():
            raise ValueError("It should be a whole number")
        return int(value)
    return value


def _interval(value: Any) -> Any:
    # Accelerate sets infinity. Dumped to a file, that is the bare word Infinity, which takes its comma with it.
    number = unquote(value.rstrip(", ")) if isinstance(value, str) else value
    return None if number == math.inf else value


def _dtype(value: Any) -> str:
    spelling = lower_case(str(value))  # A dict may hold the torch.dtype itself.
    for dtype, spellings in DTYPE_SPELLINGS.items():
        if spelling in spellings:
            return dtype
    raise ValueError('It should be "fp32", "fp16" or "bf16"')


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _names(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bytes(value: Any) -> Any:
    value = _whole_number(value)
    if not isinstance(value, str):
        return value
    # ByteSize alone would read "1,5GiB" as one byte.
    if re.fullmatch(r"\d+(\.\d+)? ?[a-zA-Z]+", value.strip()):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(value))
    raise ValueError('It should be a number of bytes, or a size such as "40GiB" or "500MB"')


Integer = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Exponent = Annotated[int, Field(ge=-126, le=127), BeforeValidator(_whole_number)]  # Of a normal float32.
Positive = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Interval = Annotated[Positive | None, BeforeValidator(_interval)]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(_bytes), WithJsonSchema({"type": ["integer", "string"]})]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"],
    BeforeValidator(_dtype),
    WithJsonSchema({"enum": [spelling for spellings in DTYPE_SPELLINGS.values() for spelling in spellings]}),
]
PathText = Annotated[str, BeforeValidator(_path)]
Names = Annotated[list[str], BeforeValidator(_names)]
AnyCase = BeforeValidator(lower_case)
