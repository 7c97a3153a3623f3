"""Dtypes by their config names, and the tensors that stay in fp32 when the rest of the model does not."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def dtype_named(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None


def declared_fp32_names(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """What a transformers model lists as needing fp32 when the rest is in `dtype`."""
    attributes = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    # Not through getattr, which wrappers forward to the model within.
    lists = [vars(module).get(name) or getattr(type(module), name, None) for name in attributes]
    return [name for names in lists if isinstance(names, list | tuple | set) for name in names]


def tensors_named(module: nn.Module, patterns: Sequence[str]) -> set[Tensor]:
    """The floating-point parameters and buffers with one of `patterns` in their name. `*` matches anything."""
    if not patterns:
        return set()
    pattern = re.compile("|".join(name.replace("*", ".*") for name in patterns))
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {tensor for name, tensor in named if tensor.is_floating_point() and pattern.search(name)}


def kept_in_fp32(model: nn.Module, setting: str | Sequence[str], dtype: torch.dtype) -> set[Tensor]:
    """What `data_types.keep_in_fp32_modules` picks."""
    if dtype.itemsize > 2:
        return set()
    if not isinstance(setting, str):
        return tensors_named(model, setting)
    return {
        tensor for module in model.modules() for tensor in tensors_named(module, declared_fp32_names(module, dtype))
    }
