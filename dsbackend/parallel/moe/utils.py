"""Telling experts' parameters from the others. The engine needs no separate groups for them, but users make them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dsbackend.errors import ConfigError
from dsbackend.parallel.moe.layer import MoE
from dsbackend.sharding.runs import bounded_runs
from dsbackend.zero.attributes import full_numel

ParamGroup = dict[str, Any]


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether the model has an MoE layer, and the first one's number of experts."""
    return next(((True, module.num_experts) for module in m.modules() if isinstance(module, MoE)), (False, 0))


def is_moe_param(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: ParamGroup) -> bool:
    return param_group.get("moe", False)


def split_params_into_shared_and_expert_params(params: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    params = list(params)
    return [param for param in params if not is_moe_param(param)], list(filter(is_moe_param, params))


def split_params_grads_into_shared_and_expert_params(group: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    def gradients(params: list[Tensor]) -> list[Tensor]:
        return [param.grad.to(param.dtype) for param in params if param.grad is not None]

    shared, of_experts = split_params_into_shared_and_expert_params(group)
    return gradients(shared), gradients(of_experts)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: ParamGroup | Iterable[ParamGroup], max_group_size: float | None = 178956971
) -> list[ParamGroup]:
    """The groups without their experts' parameters, and then groups of those, with the same options.

    The limit on a group's elements has DeepSpeed's default, so that its checkpoints find their groups.
    """
    groups = [param_groups] if isinstance(param_groups, dict) else list(param_groups)
    if not all(isinstance(group, dict) and "params" in group for group in groups):
        raise ConfigError('Pass parameter groups, such as {"params": model.parameters(), "name": "parameters"}.')
    added = []
    for group in groups:
        group["params"], of_experts = split_params_into_shared_and_expert_params(group["params"])
        by_name = defaultdict(list)
        for param in of_experts:
            by_name[param.group_name].append(param)  # type: ignore[attr-defined]
        for name, params in by_name.items():
            runs = bounded_runs(params, full_numel, max_group_size)
            added += [{**group, "name": name, "moe": True, "params": run} for run in runs]
    if isinstance(param_groups, list):
        param_groups += added  # Some callers ignore the result and use their own list.
        return param_groups
    return groups + added


def configure_moe_param_groups(model_parameters: list[Any]) -> list[ParamGroup]:
    """Parameters or groups of them, with the experts' apart."""
    if all(isinstance(entry, Tensor) for entry in model_parameters):
        model_parameters = [{"params": model_parameters, "name": "dense-params"}]
    if any(isinstance(group, dict) and "moe" in group for group in model_parameters):
        return model_parameters
    return split_params_into_different_moe_groups_for_optimizer(model_parameters)
