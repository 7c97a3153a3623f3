"""What a rank's tensors are called in the full model, and a state dict that no wrapper can leave weights out of."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dsbackend._torch_private import state_dict_without_overrides
from dsbackend.sharding.spec import spec_of


def names_in_model(tensor: Tensor, local_names: Iterable[str]) -> list[str]:
    """The first is the one under which the tensor is stored."""
    spec = spec_of(tensor)
    return [spec.global_name, *spec.aliases] if spec.global_name else list(local_names)


def state_dict_of_modules(module: nn.Module) -> dict[str, Any]:
    """What `state_dict(keep_vars=True)` would give if no module overrode it, with every parameter as itself.

    Wrappers override it to drop or rename entries, as TRL's value head does. Hooks still run, but one that drops or
    copies a parameter is overruled: the copy of a sharded parameter is empty.
    """
    state = state_dict_without_overrides(module)
    listed = {value for value in state.values() if isinstance(value, Tensor)}
    state.update({name: p for name, p in module.named_parameters(remove_duplicate=False) if p not in listed})
    return state
