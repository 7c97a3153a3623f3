"""The tensors that stay in fp32 when the rest of the model does not."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from dsbackend._torch_private import NormWithRunningStats
from dsbackend.patching.classes import comes_from
from dsbackend.patching.transformers import declared_fp32_names
from dsbackend.zero.bucket import stage3_slot_of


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


def fp32_norm_weights(model: nn.Module) -> set[Tensor]:
    """The weights of batch and instance norms that have fp32 running statistics.

    torch's kernels take 16-bit inputs with both in fp32, but not with weights in one dtype and statistics in another.
    """
    norms = (module for module in model.modules() if isinstance(module, NormWithRunningStats))
    return {
        param
        for norm in norms
        if norm.running_mean is not None and norm.running_mean.dtype == torch.float32
        for param in norm.parameters(recurse=False)
    }


def fp32_adapters(model: nn.Module) -> set[Tensor]:
    """What PEFT has added in fp32 to a base that `zero.Init` built in 16 bits. PEFT casts its adapters' inputs."""
    if not any(stage3_slot_of(param) and param.itemsize == 2 for param in model.parameters()):
        return set()
    from_peft = [module for module in model.modules() if comes_from(module, "peft")]
    return {param for module in from_peft for param in module.parameters() if param.dtype == torch.float32}


def weight_buffers(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """The buffers that a parametrization, such as spectral norm, multiplies a weight by, each with that weight."""
    for module in model.modules():
        if (
            isinstance(module, ParametrizationList)
            and (weight := next(module.parameters(recurse=False), None)) is not None
        ):
            yield from ((buffer, weight) for buffer in module.buffers())
        # The older form of these keeps `weight_orig`, `weight_u` and `weight_v` on the layer itself.
        for name, weight in module.named_parameters(recurse=False):
            if name.endswith("_orig"):
                prefix = name.removesuffix("orig")
                yield from ((b, weight) for other, b in module.named_buffers(recurse=False) if other.startswith(prefix))
