"""Mends the places where a client takes one rank's experts for all.

transformers initializes and loads a stage 3 model on rank 0, which does not have the other ranks' experts, and it
takes a model below stage 3 for a full one. Unlike those of `patches.py`, these wrappers are installed only with
expert parallelism, because they rely on the signatures of transformers 5.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsbackend.device.pages import release_free_heap
from dsbackend.errors import ConfigError
from dsbackend.patching import expert_loading
from dsbackend.patching.experts import stacked_parameters
from dsbackend.patching.functions import wrap_function
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.expert_init import initializing_own_experts
from dsbackend.zero.experts import own_position
from dsbackend.zero.gathered import GatheredParameters


def patch_for_spread_experts() -> None:
    for target, wrapper in _WRAPPERS.items():
        wrap_function(target, wrapper)


def _has_spread_experts(model: nn.Module) -> bool:
    """Whether other ranks hold a part of some stacked weight."""
    specs = map(spec_of, model.parameters())
    return any(spec.shards and spec.expert_axis and spec.expert_axis.run > 1 for spec in specs)


def _gather_all_experts(
    get_state_dict: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """As at stage 3, every rank calls it, and only rank 0 gets the weights."""
    is_engine = hasattr(model, "_consolidated_16bit_state_dict")
    if is_engine and model.zero_optimization_stage() < 3 and _has_spread_experts(model):
        return model._consolidated_16bit_state_dict()
    return get_state_dict(accelerator, model, *args, **kwargs)


def _generate_in_step(generate: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A rank whose sequences have ended must go on running, because the others' tokens still need its experts."""
    if _has_spread_experts(model):
        kwargs["synced_gpus"] = True
    return generate(model, *args, **kwargs)


def _initialize_on_rank_zero(initialize: Callable[[nn.Module], None], model: nn.Module) -> None:
    with initializing_own_experts(model):
        initialize(model)


def _map_on_every_rank(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Ranks other than 0 would get only the shapes. A mapped file costs no memory until it is read."""
    if kwargs.get("map_location") == "meta" and expert_loading.is_loading_for_expert_parallel():
        kwargs["map_location"] = "cpu"
    return load(*args, **kwargs)


@expert_loading.conversions_allowed()
def _load_own_experts(
    load: Callable[..., tuple[list[str], set[str]]], model: nn.Module, state: dict[str, Tensor], load_config: Any = None
) -> tuple[list[str], set[str]]:
    params = {}
    runs = {}
    for prefix, experts in model.named_modules():
        if (position := own_position(experts)) is not None:
            for name, param in stacked_parameters(experts).items():
                num_local = full_shape(param)[0]
                params[f"{prefix}.{name}"] = param
                runs[f"{prefix}.{name}"] = (
                    range(position * num_local, (position + 1) * num_local),
                    experts.num_experts,
                )
    if not params:
        return load(model, state, load_config)
    rest = state.copy()
    loaded = set()
    for name, values in expert_loading.take_experts(model, rest, runs, load_config):
        param = params[name]
        if values.shape != full_shape(param):
            raise ConfigError(
                f"The saved experts of {name} do not fit the model: this rank's part has the shape "
                f"{list(values.shape)}, and should have {list(full_shape(param))}."
            )
        with torch.no_grad(), GatheredParameters(param, modifier_rank=0):
            param.copy_(values)
        expert_loading.mark_initialized(param)
        loaded.add(name)
        release_free_heap()
    if dist.get_rank():
        rest.update({key: values.to("meta") for key, values in rest.items()})
    errors, missing = load(model, rest, load_config)
    return errors, missing - loaded


def _adapt_all_experts(get_features: Callable[..., Any], wrapper: Any, module: nn.Module) -> Any:
    """Have PEFT make its small matrices for all experts, so that a saved adapter fits. `initialize` cuts them."""
    features = get_features(wrapper, module)
    experts = wrapper.get_base_layer()
    if own_position(experts) is not None:
        wrapper.num_experts = experts.num_experts
    return features


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "transformers.generation.utils:GenerationMixin.generate": _generate_in_step,
    "accelerate.accelerator:Accelerator.get_state_dict": _gather_all_experts,
    "transformers.integrations.deepspeed:initialize_weights_zero3": _initialize_on_rank_zero,
    "transformers.modeling_utils:load_state_dict": _map_on_every_rank,
    "transformers.modeling_utils:_load_state_dict_into_zero3_model": _load_own_experts,
    "peft.tuners.lora.layer:ParamWrapper._get_in_out_features": _adapt_all_experts,
}
