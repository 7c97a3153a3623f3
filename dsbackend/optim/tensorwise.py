"""Whether an optimizer treats each tensor by itself, so that the ranks may share out the tensors.

Some take statistics over all their parameters, as Prodigy and SAM do, or keep lists that run parallel to their groups.
With a share of the tensors they would train wrongly and give no sign. So copies of an unknown optimizer take a few
steps on tiny tensors, with all of them and with each half, and the results must be equal.
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend._torch_private import without_step_hooks
from dsbackend.device.current import fork_generators
from dsbackend.optim.nested import groups_limited_to, nested_optimizers, with_own_state
from dsbackend.optim.own_methods import has_gradient_methods
from dsbackend.zero.attributes import full_shape

_TENSORWISE_LIBRARIES = ("torch", "dsbackend", "bitsandbytes", "torchao", "transformers")
_NUM_STEPS = 3
_MAX_SIZE = 4  # Of each dimension.
_RATE = 0.01  # In place of the 0 at which a warm-up starts.


def is_tensorwise(optimizer: Optimizer, device: torch.device) -> bool:
    """False also if the trial fails. An attribute `is_tensorwise` on the optimizer settles the question."""
    if isinstance(declared := getattr(optimizer, "is_tensorwise", None), bool):
        return declared
    parts = list(nested_optimizers(optimizer).values())
    if all(type(part).__module__.partition(".")[0] in _TENSORWISE_LIBRARIES for part in parts):
        return True
    if has_gradient_methods(optimizer):
        return False
    members = [param for group in optimizer.param_groups for param in group["params"]]
    indices = range(len(members))
    try:
        with warnings.catch_warnings(), fork_generators(device), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            together, settings = _try_steps(optimizer, members, indices, device)
            for half in filter(None, (indices[::2], indices[1::2])):
                alone, own_settings = _try_steps(optimizer, members, half, device)
                torch.testing.assert_close(alone, {index: together[index] for index in half}, rtol=0, atol=0)
                if own_settings != settings:
                    return False
    except Exception:
        return False
    return True


def _try_steps(
    optimizer: Optimizer, members: Sequence[Parameter], indices: range, device: torch.device
) -> tuple[dict[int, Tensor], list[dict[str, float]]]:
    """Step a copy that has only some of the parameters. Returns their values, and the numbers in its groups."""
    twins = [_tiny_twin(param, device, seed) for seed, param in enumerate(members)]
    parts = _copy_with(optimizer, dict(zip(members, twins, strict=True)))
    groups = [group for part in parts for group in part.param_groups]
    for group in groups:
        if isinstance(group.get("lr"), int | float) and not group["lr"]:
            group["lr"] = _RATE
    if callable(train := getattr(parts[0], "train", None)):
        train()  # A schedule-free optimizer refuses to step before this.
    with groups_limited_to(parts, [twins[index] for index in indices]), without_step_hooks(*parts), torch.no_grad():
        for step in range(1, _NUM_STEPS + 1):
            for index in indices:
                twins[index].grad = _random(twins[index].shape, device, seed=step * len(twins) + index)
            parts[0].step()
    # A running statistic may take many steps to reach the weights. An empty group may not have counted its steps.
    settings = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
    return {index: twins[index].detach() for index in indices}, settings


def _copy_with(optimizer: Optimizer, twins: dict[Parameter, Parameter]) -> list[Optimizer]:
    """A copy of the optimizer, then those that it wraps. `copy.deepcopy` alone would drop their attributes."""
    parts = nested_optimizers(optimizer)
    memo: dict[int, Any] = {id(param): twin for param, twin in twins.items()}
    memo |= {id(part): object.__new__(type(part)) for part in parts.values()}
    for part in with_own_state(parts).values():
        for param, twin in twins.items():
            for value in part.state.get(param, {}).values():
                if isinstance(value, Tensor) and value.ndim and value.shape == full_shape(param):
                    memo[id(value)] = value.detach()[tuple(map(slice, twin.shape))].to(twin.device, copy=True)
    for part in parts.values():
        # A function that was put in place of `step` would step the optimizer itself, and not the copy.
        attributes = {name: value for name, value in vars(part).items() if name != "step"}
        with without_step_hooks(part):
            vars(memo[id(part)]).update(copy.deepcopy(attributes, memo))
    return [memo[id(part)] for part in parts.values()]


def _tiny_twin(param: Parameter, device: torch.device, seed: int) -> Parameter:
    twin = Parameter(_random([min(size, _MAX_SIZE) for size in full_shape(param)], device, seed))
    # Some optimizers read marks that user code has put on the parameters.
    plain = (bool, int, float, str, type(None))
    vars(twin).update({name: value for name, value in vars(param).items() if isinstance(value, plain)})
    return twin


def _random(shape: Sequence[int], device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(device)
