"""torch's LayerNorm and RMSNorm, and RMSNorm as the model families write it out."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.candidate import Candidate, layer
from dsbackend.fused.source import forward_expression, match
from dsbackend_kernels.operators import autocast_dtype

_NORMAL = "(x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.EPS))"

# Each form with what it adds to the weight. The kernel rounds once, so where a form casts makes no difference to it.
_RMS_NORMS = {
    f"self.WEIGHT * {_NORMAL}.to(x.dtype)": 0.0,  # Llama, Mistral, Qwen
    f"{_NORMAL}.to(x.dtype) * self.WEIGHT": 0.0,  # Meta's own Llama
    f"(self.WEIGHT * {_NORMAL}).to(x.dtype)": 0.0,  # OLMo 2
    f"({_NORMAL} * (1.0 + self.WEIGHT.float())).to(x.dtype)": 1.0,  # Gemma
}


def recognise_layer_norm(module: Any) -> Candidate | None:
    is_known = type(module).forward is nn.LayerNorm.forward and len(module.normalized_shape) == 1
    return layer("layer_norm", _layer_norm, width=module.normalized_shape[0]) if is_known else None


def recognise_rms_norm(module: Any) -> Candidate | None:
    if type(module).forward is nn.RMSNorm.forward:
        # With no eps, torch picks one by dtype, and differently from release to release.
        is_known = len(module.normalized_shape) == 1 and module.eps is not None
        fused = partial(_rms_norm, "weight", "eps", 0.0)
        return layer("rms_norm", fused, width=module.normalized_shape[0]) if is_known else None
    for template, offset in _RMS_NORMS.items():
        names = match(template, forward_expression(module))
        if names and isinstance(getattr(module, names["eps"], None), float | int):
            return layer("rms_norm", partial(_rms_norm, names["weight"], names["eps"], offset), width=names["weight"])
    return None


def _layer_norm(module: Any, x: Tensor) -> Tensor | None:
    weight, bias = module.weight, module.bias
    if not _is_ordinary(x, weight) or x.shape[-1] != module.normalized_shape[0]:
        return None
    return kernels.layer_norm(x, weight, bias, module.eps)


def _rms_norm(weight_name: str, eps_name: str, offset: float, module: nn.Module, x: Tensor) -> Tensor | None:
    weight = getattr(module, weight_name)
    return kernels.rms_norm(x, weight, getattr(module, eps_name), offset=offset) if _is_ordinary(x, weight) else None


def _is_ordinary(x: Tensor, weight: Any) -> bool:
    """Whether the kernel applies. Otherwise the output's dtype or shape depends on how the norm is written."""
    if x.is_nested or x.dim() == 0 or not x.is_floating_point():
        return False
    if x.dtype is not torch.float32 and autocast_dtype(x) is not None:
        return False
    return weight is None or (isinstance(weight, Tensor) and weight.dtype is x.dtype and weight.shape == x.shape[-1:])
