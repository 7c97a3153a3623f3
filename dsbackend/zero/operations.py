"""What kind of operation user code applies to a tensor of which this rank has only a range."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dsbackend.errors import UsageError

CASTS = {"to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "bool", "clone", "deepcopy"}
# Elementwise, although torch does not tag them as pointwise.
_ELEMENTWISE = {"copy", "fill", "zero", "masked_fill", "index_fill", "fill_diagonal", "triu", "tril", "normal"}
_ELEMENTWISE |= {"uniform", "isfinite", "multiply", "divide", "subtract", "negative", "absolute"}
_ELEMENTWISE |= {"rdiv", "rtruediv", "rpow"}
_OPERATORS = {"truediv": "div", "invert": "bitwise_not", "and": "bitwise_and", "or": "bitwise_or"}


@cache
def is_pointwise(name: str) -> bool:
    """Whether each element of the result needs only the same element of the operands."""
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, overload) for overload in operator.overloads()] if operator else []
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return name in _ELEMENTWISE or (is_tagged and name not in ("max", "min"))  # Those two also reduce.


@cache
def name_of(func: Any) -> str:
    """The name of a function, method or attribute. Python's operators get those of torch's methods."""
    name: str = func.__name__
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return "copy_" if (name, attribute) == ("__set__", "data") else attribute
    if not name.startswith("__"):
        return name
    name = name.strip("_")
    if name[0] == "i" and name[1:] in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or"):
        return _OPERATORS.get(name[1:], name[1:]) + "_"
    return _OPERATORS.get(name, name)


def refuse_empty_operands(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """torch would only say that the sizes differ."""
    is_empty = (type(each) is Tensor and each.shape == (0,) for each in (*args, *kwargs.values()))
    if is_pointwise(name.removesuffix("_")) and name != "index_fill_" and any(is_empty):
        raise UsageError(
            f"`{name}` was given an empty tensor, as `randn(param.shape)` makes one while ZeRO stage 3 has partitioned "
            "the parameter. Use `randn_like(param)` or its kin, or `param.ds_shape`."
        )
