"""Reading an integration's model-parallel unit (`mpu`), which has Megatron's getters for its groups, as a mesh."""

from math import prod
from typing import Any

import torch

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.sharding.dims import DATA, Axis, ParallelDims

# The first getter that an mpu has counts.
_GETTERS: dict[Axis, tuple[str, ...]] = {
    "pp": ("get_pipe_parallel_group", "get_pipeline_model_parallel_group"),
    "dp": ("get_data_parallel_group",),
    "sp": ("get_sequence_parallel_group",),
    "tp": ("get_tensor_model_parallel_group", "get_slice_parallel_group", "get_model_parallel_group"),
}


def groups_of(mpu: Any, device: torch.device) -> dict[Axis, Group]:
    """The groups that `mpu` has, and always that of `DATA`. It needs no other rank."""
    if isinstance(mesh := getattr(mpu, "mesh", None), Mesh):
        return {axis: mesh[axis] for axis in (DATA, *_GETTERS)}
    world = Group.world(device)

    def ask(*getters: str) -> Group | None:
        getter = next((getattr(mpu, name) for name in getters if hasattr(mpu, name)), None)
        process_group = getter() if getter else None
        return None if process_group is None else Group(process_group, device)

    groups = {axis: group for axis, getters in _GETTERS.items() if (group := ask(*getters))}
    splits_sequences = "sp" in groups and groups["sp"].size > 1
    groups[DATA] = (ask("get_sequence_data_parallel_group") if splits_sequences else groups.get("dp")) or world
    if "dp" in groups and splits_sequences and groups["dp"].size * groups["sp"].size != groups[DATA].size:
        del groups["dp"]  # Some count the ranks that share a sequence among the data-parallel ones.
    return groups


def mesh_of(mpu: Any, device: torch.device) -> Mesh:
    """Every rank calls it. Without an mpu, all ranks are data parallel."""
    if isinstance(mesh := getattr(mpu, "mesh", None), Mesh):
        return mesh
    if mpu is None:
        return Mesh.data_parallel(device)
    groups = groups_of(mpu, device)
    world = Group.world(device)
    data = groups[DATA]
    pp, sp, tp = (groups.get(axis) or Group(None, device) for axis in ("pp", "sp", "tp"))
    sizes = {"pp": pp.size, "dp_shard": data.size // sp.size, "ulysses": sp.size, "tp": tp.size}
    replica = groups["dp"].rank if "dp" in groups else data.rank // sp.size
    points = control.all_gather_json(world, [pp.rank, replica, sp.rank, tp.rank], "the reading of the mpu")
    if prod(sizes.values()) != world.size or len(set(map(tuple, points))) != world.size:
        raise ConfigError(
            f"The mpu's groups have {data.size} data x {tp.size} tensor x {pp.size} pipeline ranks, but the job "
            f"has {world.size}, and each must have its own place among them. It needs get_data_parallel_group and "
            "get_tensor_model_parallel_group."
        )
    return Mesh(ParallelDims(sizes, ranks=sorted(range(world.size), key=points.__getitem__)), device, groups)
