"""Showing transformers' checkpoint conversions the shapes of partitioned parameters.

Some split or transpose a saved tensor by the shape of the parameter that it is for, which would be (0,).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsbackend.patching.functions import wrap_function
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.partitioned import Partitioned


def patch_conversion_shapes() -> None:
    wrap_function("transformers.core_model_loading:WeightConverter.convert", _convert_with_shapes)


def _convert_with_shapes(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = kwargs.get("model")
    if model is None or "get_parameter" in vars(model):
        return convert(*args, **kwargs)

    def get_parameter(name: str) -> Tensor:
        param = type(model).get_parameter(model, name)
        is_partitioned = isinstance(param, Partitioned)
        return torch.empty(full_shape(param), dtype=param.dtype, device="meta") if is_partitioned else param

    vars(model)["get_parameter"] = get_parameter
    try:
        return convert(*args, **kwargs)
    finally:
        del vars(model)["get_parameter"]
