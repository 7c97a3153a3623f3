"""Mends the calls of transformers and Accelerate that take a model below stage 3 for a full one."""

from collections.abc import Callable
from typing import Any

from torch import nn

from dsbackend.patching.functions import wrap_function
from dsbackend.sharding.spec import spec_of


def patch_for_spread_experts() -> None:
    wrap_function("transformers.generation.utils:GenerationMixin.generate", _generate_in_step)
    wrap_function("accelerate.accelerator:Accelerator.get_state_dict", _gather_all_experts)


def has_spread_experts(model: nn.Module) -> bool:
    """Whether other ranks hold a part of some stacked weight."""
    specs = map(spec_of, model.parameters())
    return any(spec.shards and spec.expert_axis and spec.expert_axis.run > 1 for spec in specs)


def _gather_all_experts(
    get_state_dict: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """As at stage 3, every rank calls it, and only rank 0 gets the weights."""
    is_engine = hasattr(model, "_consolidated_16bit_state_dict")
    if is_engine and model.zero_optimization_stage() < 3 and has_spread_experts(model):
        return model._consolidated_16bit_state_dict()
    return get_state_dict(accelerator, model, *args, **kwargs)


def _generate_in_step(generate: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A rank whose sequences have ended must go on running, because the others' tokens still need its experts."""
    if has_spread_experts(model):
        kwargs["synced_gpus"] = True
    return generate(model, *args, **kwargs)
