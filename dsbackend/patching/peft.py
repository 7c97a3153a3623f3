"""What we know of PEFT's LoRA layers. The library is never imported here, because a job may not have it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from dsbackend._torch_private import own_children

_WRAPPERS = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|token_adapter|original_module|modules_to_save\.[^.]+)\."
)


class Adapters(NamedTuple):
    """A LoRA layer adds `lora_b(lora_a(dropout(x)))` to its base layer's output, for each of its adapters."""

    lora_a: list[nn.Module]
    lora_b: list[nn.Module]
    dropouts: list[nn.Module]


def base_layer_of(layer: nn.Module) -> nn.Module | None:
    """The layer that an adapter of any kind wraps."""
    return getattr(layer, "base_layer", None)


def is_plain_lora(layer: nn.Module) -> bool:
    """Whether it is a LoRA layer, and no variant such as DoRA, which needs the base layer's full weight."""
    if base_layer_of(layer) is None or not hasattr(layer, "lora_A"):
        return False
    return not (getattr(layer, "lora_variant", None) or any(getattr(layer, "use_dora", {}).values()))


def adapters_of(layer: nn.Module) -> Adapters:
    """The lists are empty for a layer without LoRA."""
    lora_a, lora_b, dropouts = ([*getattr(layer, name, {}).values()] for name in ("lora_A", "lora_B", "lora_dropout"))
    return Adapters(lora_a, lora_b, [dropout for dropout in dropouts if not isinstance(dropout, nn.Identity)])


def merged_name(name: str) -> str:
    """The name that a weight of a PEFT model has after `merge_and_unload`."""
    return _WRAPPERS.sub("", name)


class MergedWeight(NamedTuple):
    """A parameter that is left after `merge_and_unload`."""

    name: str  # Before the merge.
    param: nn.Parameter
    layer: nn.Module | None  # The layer whose adapters go into it.


def weights_after_merge(module: Any, prefix: str = "", layer: nn.Module | None = None) -> Iterator[MergedWeight]:
    """In the order of `named_parameters`. A tied parameter comes once for each of its names."""
    if hasattr(module, "original_module") and isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
        active = [f"modules_to_save.{name}" for name in module.active_adapters if name in module.modules_to_save]
        inner = active[0] if active else "original_module"
    else:
        inner = next((name for name in ("token_adapter", "base_layer") if name in own_children(module)), "")
    if inner:
        if inner == "base_layer" and layer is None:
            layer = module
        yield from weights_after_merge(module.get_submodule(inner), f"{prefix}{inner}.", layer)
        return
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield MergedWeight(prefix + name, param, layer)
    for name, child in own_children(module).items():
        if child is not None:
            yield from weights_after_merge(child, f"{prefix}{name}.")


def merge_adapters(layer: Any) -> nn.Module:
    """Have PEFT merge the layer's active adapters into its base layer, and return that. Layers may be nested."""
    while "base_layer" in own_children(layer):
        if set(layer.active_adapters) - set(layer.merged_adapters):
            layer.merge()
        layer = layer.base_layer
    return layer
