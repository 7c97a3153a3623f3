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


def full_state_dict(module: nn.Module, mesh: Mesh, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
    """On rank 0's host; None on the other ranks. Every rank calls it. The devices hold one tensor more at a time."""
    state = state_dict_of_modules(module)
    for name, value in list(state.items()):
        if exclude_frozen_parameters and isinstance(value, nn.Parameter) and not value.requires_grad:
            del state[name]
    local_names = defaultdict(list)
    for name, value in state.items():
        if isinstance(value, Tensor):
            local_names[value].append(name)
    names = {tensor: names_in_model(tensor, local) for tensor, local in local_names.items()}

    tensors: dict[str, Tensor] = {}
    for aliases, values in full_tensors(names, mesh, "the gather of the full state dict"):
        if mesh.world.rank == 0:
            tensors |= dict.fromkeys(aliases, values.cpu())
    if mesh.world.rank:
        return None
    for tensor, aliases in names.items():
        if (slot := sharded_slot_of(tensor)) and not spec_of(tensor).shards:
            slot.bucket.consolidated[slot.position] = weakref.ref(tensors[aliases[0]])
    # Rank 0's names keep their order.
    return {name: value for name, value in state.items() if name in tensors or not isinstance(value, Tensor)} | tensors
