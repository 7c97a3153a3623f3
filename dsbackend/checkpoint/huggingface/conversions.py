"""A folder's safetensors under a transformers model's own names, by the conversions that `from_pretrained` applies."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.checkpoint.huggingface.lazy import Computed, InFile, LazyTensor
from dsbackend.errors import CheckpointError, UnsupportedError


class _Input(NamedTuple):
    """One of the stored tensors that a conversion takes."""

    key: str
    pattern: str
    tensor: InFile


def convert_names(model: Any, wanted: dict[str, Tensor], stored: Mapping[str, InFile]) -> dict[str, LazyTensor]:
    """`wanted` is the model's state dict. What matches nothing in it keeps its stored name."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError as error:
        raise UnsupportedError("Loading a model on the meta device needs transformers 5. Use zero.Init.") from error

    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, LazyTensor] = {}
    inputs: dict[str, list[_Input]] = defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted and pattern is not None:
            inputs[name].append(_Input(key, pattern, stored[key]))
        else:
            found[name if name in wanted else key] = stored[key]
    # A conversion may read the model's shapes, and may run after the model has been sharded.
    unchanged = copy.deepcopy(model, {id(each): _on_meta(each) for each in wanted.values()}) if inputs else None
    for name, own in inputs.items():
        found |= _converted(partial(_convert, unchanged, by_pattern[own[0].pattern], name, own), name)
    return found


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty


def _converted(convert: Callable[[Callable[[InFile], Any]], dict[str, Any]], name: str) -> dict[str, LazyTensor]:
    try:
        shapes = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    except Exception as error:
        raise CheckpointError(f"The stored tensors cannot be converted to the model's {name}: {error}.") from error
    with suppress(AttributeError, TypeError):  # The conversion does more than a lazy tensor can.
        return convert(lambda tensor: tensor)

    def compute(target: str) -> Tensor:
        return convert(InFile.read)[target]

    return {target: Computed(tuple(meta.shape), partial(compute, target)) for target, meta in shapes.items()}


def _convert(
    model: Any, converter: Any, name: str, inputs: list[_Input], value_of: Callable[[InFile], Any]
) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for key, pattern, tensor in inputs:
        converter.add_tensor(name, key, pattern, partial(value_of, tensor))
    results = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}
