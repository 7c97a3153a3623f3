"""Making a model what a fine-tuning job trains: frozen in part, with LoRA's adapters, on a 4-bit base."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from dsbackend.errors import ConfigError
from dsbackend.plan.models import Model
from dsbackend.plan.work import matrix_of


def freeze(model: Model, patterns: Sequence[str]) -> None:
    """A shell pattern names parameters, or modules with all that is in them."""
    params = dict(model.module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [name for name in params if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            example = list(params)[len(params) // 2]
            raise ConfigError(f"--freeze {pattern!r} matches no parameter. They have names such as {example}.")
        for name in matches:
            params[name].requires_grad = False
    if not any(param.requires_grad for param in params.values()):
        raise ConfigError("--freeze leaves nothing to train. Freeze less, or plan for --lora.")


def with_lora(model: Model, rank: int, targets: Sequence[str], has_4bit_base: bool) -> Model:
    """Add PEFT's adapters to the layers that `targets` name, or to all linear layers of the blocks."""
    try:
        import peft
    except ImportError:
        raise ConfigError("Planning for LoRA needs `pip install peft`.") from None
    within = {module for block in model.blocks for module in block.modules()}
    layers = {name: layer for name, layer in model.module.named_modules() if layer in within and matrix_of(layer)}
    packed = frozenset(layer.get_parameter("weight") for layer in layers.values() if has_4bit_base)
    names = list(targets) or sorted({name.rpartition(".")[2] for name in layers})
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=names), model.module)
    except ValueError as error:
        raise ConfigError(f"Cannot add LoRA's adapters to {', '.join(names)}: {error}") from error
    kind = "QLoRA" if has_4bit_base else "LoRA"
    return replace(model, description=f"{model.description} with {kind} of rank {rank}", packed=packed)
