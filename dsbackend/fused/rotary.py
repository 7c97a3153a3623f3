"""Attention modules that call Llama's `apply_rotary_pos_emb`. The rest of their forward stays their own."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.candidate import Candidate
from dsbackend.fused.source import expression_of, match
from dsbackend.patching.probe import Probe
from dsbackend.patching.rebinding import forward_with_global, global_used_by_forward
from dsbackend_kernels.rope import reference, shapes_fit

_NAME = "apply_rotary_pos_emb"
_SIGNATURE = "(q, k, cos, sin, unsqueeze_dim=1)"
_ROTATED = (
    "{x} * cos.unsqueeze(dim) "
    "+ torch.cat((-{x}[..., {x}.shape[-1] // 2:], {x}[..., :{x}.shape[-1] // 2]), dim=-1) * sin.unsqueeze(dim)"
)
_BOTH_ROTATED = f"({_ROTATED.format(x='q')}, {_ROTATED.format(x='k')})"


def recognise_attention(module: nn.Module) -> Candidate | None:
    function = global_used_by_forward(module, _NAME)
    if isinstance(function, nn.Module):  # The `kernels` package, if it is installed, wraps the function in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    if not inspect.isfunction(function) or str(inspect.signature(function)) != _SIGNATURE:
        return None
    if match(_BOTH_ROTATED, expression_of(function, "q, k, cos, sin, dim")) is None:
        return None
    forward = forward_with_global(module, _NAME, _apply_rotary)
    return None if forward is None else Candidate("rotary", forward, partial(_run_both, function))


def _run_both(original: Callable[..., Any], probe: Probe, _module: nn.Module) -> tuple[object, object]:
    """Only the function is compared, because the forward around it is a copy of the running code."""
    inputs = [probe.random((2, 2, 3, 8), name) for name in "qk"] + [probe.random((2, 3, 8), name) for name in "cs"]
    return _apply_rotary(*inputs), original(*inputs)  # type: ignore[arg-type]


def _apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    has_one_dtype = q.dtype is k.dtype is cos.dtype is sin.dtype
    if has_one_dtype and unsqueeze_dim == 1 and shapes_fit(q, k, cos) and cos.shape == sin.shape:
        return kernels.rotary(q, k, cos, sin)
    # Other layouts, and autocast, where fp32 angles make the result fp32.
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return q * cos + reference.rotate_half(q) * sin, k * cos + reference.rotate_half(k) * sin
