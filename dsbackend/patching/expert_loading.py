"""How transformers initializes stacked experts, and finds them in a checkpoint. Only its own models call this."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_INITIALIZED = "_is_hf_initialized"
_EXPERT_NUMBER = re.compile(r"experts?\.(\d+)\.")


def is_initialized(value: Tensor | nn.Module) -> bool:
    return getattr(value, _INITIALIZED, False)


def mark_initialized(tensor: Tensor) -> None:
    vars(tensor)[_INITIALIZED] = True


@contextmanager
def taken_as_initialized(tensors: Iterable[Tensor]) -> Iterator[None]:
    """transformers' initializers pass over these tensors meanwhile."""
    marked = [tensor for tensor in tensors if not is_initialized(tensor)]
    for tensor in marked:
        mark_initialized(tensor)
    try:
        yield
    finally:
        for tensor in marked:
            vars(tensor).pop(_INITIALIZED, None)


def initialize_experts(model: Any, parent: nn.Module, experts: nn.Module, params: Sequence[Tensor]) -> None:
    """Run the model's initializer for `params` alone. Some families have it under the block around the experts."""
    from transformers.initialization import guard_torch_init_functions

    wanted = set(params)
    others = [tensor for tensor in (*parent.parameters(), *parent.buffers()) if tensor not in wanted]
    for param in params:
        param.fill_(torch.nan)
    with taken_as_initialized(others), guard_torch_init_functions():
        for module in (experts, parent):
            if any(param.isnan().any() for param in params):
                model._init_weights(module)
    for param in params:
        param.nan_to_num_(0.0)  # A bias that no initializer covers was built as zeros.


def is_loading_for_expert_parallel() -> bool:
    from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

    return is_deepspeed_zero3_enabled() and bool(deepspeed_config().get("expert_parallel"))


@contextmanager
def conversions_allowed() -> Iterator[None]:
    """transformers refuses to stack saved experts if the config has AutoTP. Ours cuts nothing until `initialize`."""
    from transformers.integrations.deepspeed import deepspeed_config

    config = deepspeed_config() or {}
    hidden = {key: config.pop(key) for key in ["tensor_parallel"] if key in config}
    try:
        yield
    finally:
        config.update(hidden)


def take_experts(
    model: Any, state: dict[str, Tensor], runs: Mapping[str, tuple[range, int]], load_config: Any
) -> Iterator[tuple[str, Tensor]]:
    """Remove the experts from a checkpoint's `state`, and yield some of them as the model stacks them.

    Args:
        model: The transformers model.
        state: The checkpoint's tensors, under its own names. Most families save one for each expert.
        runs: For each stacked weight, by its name in the model, the experts to read and the number of all.
        load_config: transformers' options, with the conversions between the two forms.
    """
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    from transformers.integrations.deepspeed import _apply_weight_conversions_to_state_dict

    mapping = getattr(load_config, "weight_mapping", None) or []
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    names = dict.fromkeys(model.state_dict(), True)
    sources: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in list(state):
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in runs:
            continue
        values = state.pop(key)
        own, num_experts = runs[name]
        if number := _EXPERT_NUMBER.search(key):
            if int(number[1]) in own:
                sources[name][key] = values
        else:
            sources[name][key] = values[own.start : own.stop] if len(values) == num_experts else values
    for name, tensors in sorted(sources.items()):
        own, num_experts = runs[name]
        converted = _apply_weight_conversions_to_state_dict(model, tensors, mapping)
        for group in [converted] if isinstance(converted, dict) else converted:  # Early releases return one dict.
            for target, values in group.items():
                yield target, values[own.start : own.stop] if len(values) == num_experts else values
