"""What we know of PEFT's LoRA layers. The library is never imported here, because a job may not have it."""

from typing import NamedTuple

from torch import nn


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
