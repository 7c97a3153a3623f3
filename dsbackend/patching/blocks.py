"""Finding a model's repeated blocks, which are what is recomputed and compiled."""

from collections import Counter

from torch import nn

from dsbackend.patching.classes import derives_from

_TRANSFORMERS_BLOCK = "transformers.modeling_layers.GradientCheckpointingLayer"


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that lie in a list and are made of layers, such as a transformer's decoder layers."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential) or getattr(type(model), "is_layer_list", False)
    kinds = Counter(map(type, model.children()))
    blocks: list[nn.Module] = []
    for child in model.children():
        if derives_from(child, _TRANSFORMERS_BLOCK):
            blocks.append(child)
            continue
        inner = repeated_blocks(child)
        is_member = is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict) and _has_layers(child)
        # The only one of its class, such as an encoder, stands for the blocks within it.
        blocks += [child] if is_member and (kinds[type(child)] > 1 or not inner) else inner
    return list(dict.fromkeys(blocks))


def _has_layers(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())
