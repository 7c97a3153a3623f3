"""Gated MLPs, GELU after a linear layer, and BERT's dropout and residual add.

The projections are still called as modules, or read only when they are plain, so LoRA and tensor parallelism work.
"""

import re
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.candidate import Candidate, layer
from dsbackend.fused.source import forward_expression, match
from dsbackend.patching.classes import full_name
from dsbackend.patching.forwards import can_bypass
from dsbackend.patching.transformers import is_conv1d

# An activation's kind is "silu", or GELU's `approximate`.
_GELUS = ("none", "tanh")
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "none",
    "transformers.activations.GELUTanh": "tanh",
    "transformers.activations.PytorchGELUTanh": "tanh",
    "transformers.activations.NewGELUActivation": "tanh",
    "transformers.activations.FastGELUActivation": "tanh",
    "transformers.activations.AccurateGELUActivation": "tanh",
}


def recognise_gated(module: nn.Module) -> Candidate | None:
    expression = forward_expression(module)
    if names := match("self.DOWN(self.ACT(self.GATE(x)) * self.UP(x))", expression):
        kind = _kind_of(getattr(module, names["act"], None))
    else:
        names = match("self.DOWN(torch.nn.functional.silu(self.GATE(x)) * self.UP(x))", expression)
        kind = "silu"
    if names is None or kind is None or names["gate"] == names["up"]:
        return None
    kernel = "swiglu" if kind == "silu" else "geglu"
    projections = (names["gate"], names["up"], names["down"])
    return layer(kernel, partial(_gated, *projections, names.get("act")), called=projections)


def recognise_gelu_chain(module: nn.Module) -> Candidate | None:
    """A module that only calls several children in turn, of which one is a GELU."""
    names = None
    if type(module).forward is not nn.Sequential.forward:
        expression = forward_expression(module)
        if not re.fullmatch(r"(self\.\w+\(){2,}x\)+", expression):
            return None
        names = tuple(reversed(re.findall(r"self\.(\w+)", expression)))
    if not any(_kind_of(step) in _GELUS for step in _steps(names, module)):
        return None
    others = [name for name, child in module.named_children() if _kind_of(child) not in _GELUS]
    return layer("bias_gelu", partial(_gelu_chain, names), called=others)


def recognise_dropout_add(module: nn.Module) -> Candidate | None:
    names = match("self.NORM(self.DROPOUT(self.DENSE(x)) + y)", forward_expression(module, "self, x, y"))
    if names is None or type(getattr(module, names["dropout"], None)) is not nn.Dropout:
        return None
    fused = partial(_dropout_add, names["dense"], names["dropout"], names["norm"])
    return layer("bias_dropout_add", fused, called=(names["dense"], names["norm"]), num_inputs=2)


def _kind_of(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        if activation is F.silu:
            return "silu"
        return "none" if activation is F.gelu else None
    if not can_bypass(activation):
        return None
    return activation.approximate if type(activation) is nn.GELU else _ACTIVATIONS.get(full_name(type(activation)))


def _gated(gate_name: str, up_name: str, down_name: str, act_name: str | None, module: Any, x: Tensor) -> Tensor | None:
    activation = F.silu if act_name is None else getattr(module, act_name)
    if (kind := _kind_of(activation)) is None:
        return None
    gate, up = getattr(module, gate_name)(x), getattr(module, up_name)(x)
    if gate.is_nested or gate.dtype is not up.dtype or gate.shape != up.shape:
        hidden = activation(gate) * up
    else:
        hidden = kernels.swiglu(gate, up) if kind == "silu" else kernels.geglu(gate, up, approximate=kind)
    return getattr(module, down_name)(hidden)


def _steps(names: tuple[str, ...] | None, module: Any) -> list[Any]:
    return list(module) if names is None else [getattr(module, name, None) for name in names]


def _gelu_chain(names: tuple[str, ...] | None, module: nn.Module, x: Any) -> Any:
    steps = _steps(names, module)
    bias = None
    kinds = [_kind_of(step) for step in steps]
    for step, kind, next_kind in zip(steps, kinds, [*kinds[1:], None], strict=True):
        if kind in _GELUS and (bias is not None or _is_contiguous(x)):
            x, bias = kernels.bias_gelu(x, bias, approximate=kind), None
        elif next_kind in _GELUS:
            x, bias = _without_bias(step, x)
        else:
            x = step(x)
    return x


def _is_contiguous(x: Tensor) -> bool:
    """Whether `x` is contiguous. The kernel would copy any other layout, and so undo channels-last order."""
    return x.dim() > 0 and not x.is_nested and x.is_contiguous()


def _dropout_add(dense: str, dropout_name: str, norm: str, module: Any, x: Tensor, residual: Tensor) -> Tensor | None:
    dropout = getattr(module, dropout_name)
    if type(dropout) is not nn.Dropout or not can_bypass(dropout):
        return None
    # Only the Triton kernel gains by adding the bias. Elsewhere the matrix product adds it at less cost.
    is_fused = kernels.backend_name(x.device.type) == "triton"
    x, bias = _without_bias(getattr(module, dense), x) if is_fused else (getattr(module, dense)(x), None)
    if x.shape != residual.shape:
        total = dropout(x if bias is None else x + bias) + residual
    else:
        total = kernels.bias_dropout_add(x, bias, residual, dropout.p, training=dropout.training)
    return getattr(module, norm)(total)


def _without_bias(linear: Any, x: Any) -> tuple[Tensor, Tensor | None]:
    """The layer's output and the bias that is still to be added. Any but a plain linear layer is simply called."""
    is_transposed = is_conv1d(linear)
    if not (is_transposed or type(linear) is nn.Linear) or not can_bypass(linear) or x.is_nested:
        return linear(x), None
    return x @ linear.weight if is_transposed else F.linear(x, linear.weight), linear.bias
