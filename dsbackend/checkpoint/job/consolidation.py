"""The model's full state dict on the first rank, however ZeRO and the parallel axes have divided it."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.checkpoint.job.names import names_in_model, state_dict_of_modules
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.layout import Box, TensorShard
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.gathered import GatheredParameters

_LABEL = "the full state dict"


@torch.no_grad()
def full_state_dict(module: nn.Module, mesh: Mesh, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
    """On rank 0's host; None on the other ranks. Every rank calls it. The devices hold one bucket more at a time."""
    state = state_dict_of_modules(module)
    for name, value in list(state.items()):
        if exclude_frozen_parameters and isinstance(value, nn.Parameter) and not value.requires_grad:
            del state[name]
    local_names = defaultdict(list)
    for name, value in state.items():
        if isinstance(value, Tensor):
            local_names[value].append(name)
    names = {tensor: names_in_model(tensor, local) for tensor, local in local_names.items()}

    copies = dict(_host_copies(list(names), mesh))
    listings = control.all_gather_json(
        mesh.world, [_describe(tensor, copy, names[tensor], mesh) for tensor, copy in copies.items()], _LABEL
    )
    if mesh.world.rank:
        for copy in copies.values():
            mesh.world.send_and_receive([(copy.to(mesh.device).contiguous(), 0)], [], _LABEL).wait()
        return None

    # Rank 0's names keep their order.
    full = {
        name: value
        for name, value in state.items()
        if not isinstance(value, Tensor) or (value in copies and name in names[value])
    }
    own = iter(copies.values())
    started: dict[str, Tensor] = {}  # The full tensors into which tensor-parallel shards are being put.
    for rank, listing in enumerate(listings):
        for aliases, shape, dtype, cut in listing:
            values = _receive(shape, getattr(torch, dtype), rank, mesh) if rank else next(own)
            if cut:
                cut = TensorShard(tuple(cut[0]), tuple(tuple(map(tuple, ranges)) for ranges in cut[1]))
                if aliases[0] not in started:
                    started[aliases[0]] = values.new_empty(cut.full_shape)
                for local, in_full in cut.locate(Box.whole(cut.local_shape)):
                    started[aliases[0]][in_full.slices()] = values[local.slices()]
                values = started[aliases[0]]
            full |= dict.fromkeys(aliases, values)
    for tensor, copy in copies.items():
        if slot := sharded_slot_of(tensor):
            slot.bucket.consolidated[slot.position] = weakref.ref(copy)
    return full


def _host_copies(tensors: list[Tensor], mesh: Mesh) -> Iterator[tuple[Tensor, Tensor]]:
    """Of the tensors for which this rank is the first of those that hold the same values."""
    by_bucket = defaultdict(list)
    for tensor in tensors:
        slot = sharded_slot_of(tensor)
        by_bucket[slot and slot.bucket].append(tensor)
    for together in by_bucket.values():
        with GatheredParameters(together):
            for tensor in together:
                spec = spec_of(tensor)
                if mesh[spec.zero_axis].rank == 0 and mesh.is_first_copy(spec):
                    yield tensor, tensor.detach().to("cpu", copy=True)


def _describe(tensor: Tensor, copy: Tensor, names: list[str], mesh: Mesh) -> list[Any]:
    cut = mesh.shard_of(spec_of(tensor))
    return [
        names,
        list(copy.shape),
        str(copy.dtype).removeprefix("torch."),
        cut and [cut.full_shape, cut.ranges],
    ]


def _receive(shape: list[int], dtype: torch.dtype, rank: int, mesh: Mesh) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device=mesh.device)
    mesh.world.send_and_receive([], [(values, rank)], _LABEL).wait()
    return values.cpu()
