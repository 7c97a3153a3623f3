"""Reading the user's `mpu` as a mesh. It is an object with Megatron's getters for its groups, or a `DeviceMesh`."""

from math import prod

import torch
from torch.distributed.device_mesh import DeviceMesh

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.sharding.dims import DATA, Axis, ParallelDims, family_of

# The first getter that an mpu has counts.
_GETTERS: dict[Axis, tuple[str, ...]] = {
    "pp": ("get_pipe_parallel_group", "get_pipeline_model_parallel_group"),
    "dp": ("get_data_parallel_group",),
    "sp": ("get_sequence_parallel_group",),
    "tp": ("get_tensor_model_parallel_group", "get_slice_parallel_group", "get_model_parallel_group"),
}
# The axis that each name of a `DeviceMesh` dimension stands for. Any tp_something stands for itself.
_DIMENSIONS = {"pp": "pp", "dp": "dp_shard", "dp_shard": "dp_shard", "sp": "ulysses", "ulysses": "ulysses", "tp": "tp"}


def groups_of(mpu: object, device: torch.device) -> dict[Axis, Group]:
    """The groups that `mpu` has, and always that of `DATA`. Only a `DeviceMesh` needs every rank to call it."""
    if mesh := _stated_mesh(mpu, device):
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


def mesh_of(mpu: object, device: torch.device) -> Mesh:
    """Every rank calls it. Without an mpu, all ranks are data parallel."""
    if mesh := _stated_mesh(mpu, device):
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


def _stated_mesh(mpu: object, device: torch.device) -> Mesh | None:
    """The mesh of an mpu that states its layout, so that the ranks need not compare their groups."""
    if isinstance(mpu, DeviceMesh):
        return _from_device_mesh(mpu, device)
    mesh = getattr(mpu, "mesh", None)
    return mesh if isinstance(mesh, Mesh) else None


def _from_device_mesh(device_mesh: DeviceMesh, device: torch.device) -> Mesh:
    world = Group.world(device)
    if device_mesh.size() != world.size:
        raise ConfigError(
            f"The DeviceMesh has {device_mesh.size()} of the job's {world.size} ranks. Pass the full mesh, not a slice."
        )
    sizes: dict[str, int] = {}
    groups: dict[str, Group] = {}
    for dim, name in enumerate(device_mesh.mesh_dim_names or [""] * device_mesh.ndim):
        axis = name if family_of(name) == "tp" else _DIMENSIONS.get(name)
        if axis and axis not in sizes:
            sizes[axis] = device_mesh.size(dim)
            groups[axis] = Group(device_mesh.get_group(dim), device)
        elif device_mesh.size(dim) > 1:
            raise ConfigError(
                f"The DeviceMesh has a dimension {name!r} of size {device_mesh.size(dim)}, which is no axis of ours or "
                'repeats one. Give it mesh_dim_names from "pp", "dp", "sp" and "tp", each once. For replicas of a '
                'shard group, give all their ranks to "dp" and set mics_shard_size.'
            )
    dims = ParallelDims(sizes or {"dp_shard": 1}, ranks=device_mesh.mesh.flatten().tolist())
    members = {axis: dims.resolve(axis) if sizes else [] for axis in (DATA, *_GETTERS, *sizes)}
    return Mesh(dims, device, {axis: groups[names[0]] for axis, names in members.items() if len(names) == 1})
