"""What we know of transformers' experts interface, which its `use_experts_implementation` decorator gives a class.

Such a module stacks each weight by expert, and is called with the tokens, each token's experts and their weights. The
router, the auxiliary loss and any shared experts lie outside it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from dsbackend._torch_private import own_parameters
from dsbackend.patching.peft import base_layer_of

WEIGHT_NAMES = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")


class Projection(NamedTuple):
    weight: Tensor  # (experts, outputs, inputs), or (experts, inputs, outputs) if `is_transposed`.
    bias: Tensor | None  # (experts, outputs)
    is_transposed: bool


def has_experts_interface(module: nn.Module) -> bool:
    """It can be asked before the module's constructor has run."""
    return hasattr(type(module), "_apply_gate") and hasattr(type(module).forward, "__wrapped__")


def stacked_parameters(experts: nn.Module) -> dict[str, nn.Parameter]:
    """Those with an entry for each expert. A child, such as a norm after the experts, has none."""
    return {name: param for name, param in own_parameters(experts).items() if param is not None}


def projections(experts: Any) -> tuple[Projection, Projection]:
    """The first and the second layer of the experts. They are read as attributes, which is where LoRA adds itself."""

    def read(name: str) -> Projection:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return Projection(getattr(experts, name), bias, experts.is_transposed)

    return read("gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"), read("down_proj")


def activate(experts: Any, hidden: Tensor) -> Tensor:
    return experts._apply_gate(hidden) if getattr(experts, "has_gate", True) else experts.act_fn(hidden)


def has_output_norm(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def normalize_output(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def wrappers_of(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each PEFT layer around an experts module, with that module. `target_parameters` nests one for each weight."""
    for wrapper in model.modules():
        inner = wrapper
        while "base_layer" in dict(inner.named_children()) and (base := base_layer_of(inner)) is not None:
            inner = base
        if inner is not wrapper and has_experts_interface(inner):
            yield wrapper, inner


def set_adapted_experts(wrapper: Any, num_experts: int) -> None:
    """Tell PEFT's `ParamWrapper` how many experts its matrices now have."""
    wrapper.num_experts = num_experts
    if num_experts == 1:  # It then takes the weight for a linear layer's, and goes by this for its orientation.
        wrapper.fan_in_fan_out = not getattr(wrapper, "_did_swap_in_out_features", False)
