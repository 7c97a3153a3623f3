"""What a rank's tensors are called in the whole model, and a state dict that no wrapper can leave weights out of."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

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
    state: Any = OrderedDict()
    state._metadata = OrderedDict()
    _collect(module, state, "")
    listed = {value for value in state.values() if isinstance(value, Tensor)}
    state.update({name: p for name, p in module.named_parameters(remove_duplicate=False) if p not in listed})
    return state


def _collect(module: nn.Module, state: Any, prefix: str) -> None:
    metadata = state._metadata[prefix[:-1]] = {"version": module._version}
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, True)
    module._save_to_state_dict(state, prefix, True)
    for name, child in module._modules.items():
        if child is not None:
            _collect(child, state, f"{prefix}{name}.")
    for hook in module._state_dict_hooks.values():
        replacement = hook(module, state, prefix, metadata)
        if replacement is not None and replacement is not state and not prefix:  # As in torch, only the root's counts.
            entries = dict(replacement)
            state.clear()
            state.update(entries)
