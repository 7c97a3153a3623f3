"""The model's full state dict on the first rank, however ZeRO and the parallel axes have divided it."""

import weakref
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from dsbackend.checkpoint.job.names import names_in_model, state_dict_of_modules
from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.full_tensors import full_tensors


class LocalState:
    """This rank's state dict, and the names that its tensors have in the full model."""

    def __init__(self, module: nn.Module, exclude_frozen: bool) -> None:
        self.state = {
            name: value
            for name, value in state_dict_of_modules(module).items()
            if not (exclude_frozen and isinstance(value, nn.Parameter) and not value.requires_grad)
        }
        local_names = defaultdict(list)
        for name, value in self.state.items():
            if isinstance(value, Tensor):
                local_names[value].append(name)
        self.names = {tensor: names_in_model(tensor, local) for tensor, local in local_names.items()}

    def filled_with(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The full state dict, given all of the model's tensors. This rank's names keep their order."""
        kept = {name: value for name, value in self.state.items() if name in tensors or not isinstance(value, Tensor)}
        return kept | tensors


def full_state_dict(module: nn.Module, mesh: Mesh, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
    """On rank 0's host; None on the other ranks. Every rank calls it. The devices hold one tensor more at a time."""
    local = LocalState(module, exclude_frozen_parameters)
    tensors: dict[str, Tensor] = {}
    for aliases, values in full_tensors(local.names, mesh, "the gather of the full state dict"):
        if mesh.world.rank == 0:
            tensors |= dict.fromkeys(aliases, values.cpu())
    if mesh.world.rank:
        return None
    for tensor, aliases in local.names.items():
        if (slot := sharded_slot_of(tensor)) and not spec_of(tensor).shards:
            slot.bucket.consolidated[slot.position] = weakref.ref(tensors[aliases[0]])
    return local.filled_with(tensors)
