"""What a rank's tensors are called in the whole model, and a state dict that no wrapper can leave weights out of."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from dsbackend.parallel.slices import amend
from dsbackend.zero.policy import distribution_of


def set_names(tensor: Tensor, names: Sequence[str]) -> None:
    """Give a tensor its names in the whole model. A tied one has several, and this rank may not use them all."""
    amend(tensor, full_name=names[0])
    vars(tensor)["ds_names"] = list(names)


def names_in_model(tensor: Tensor, local_names: Iterable[str]) -> list[str]:
    """The first is the one under which the tensor is stored."""
    full_name = distribution_of(tensor).full_name
    if full_name is None:
        return list(local_names)
    names = vars(tensor).get("ds_names", ())
    return list(names) if full_name in names else [full_name]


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
