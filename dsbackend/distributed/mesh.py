"""The mesh: the process groups of a `ParallelDims`, by the names of their axes."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dsbackend.distributed.group import Group, job_timeout
from dsbackend.sharding.dims import DATA, Axis, ParallelDims
from dsbackend.sharding.layout import TensorShard
from dsbackend.sharding.spec import ShardingSpec

_process_groups: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Any, ...], dist.ProcessGroup]] = WeakKeyDictionary()


class Mesh:
    """`mesh["tp"]` or `mesh["dp_shard", "ulysses"]` is this rank's group. An axis that is not used has one rank.

    Note [Making groups]: torch needs every rank of the job to take part in making a group, members or not. So every
    rank makes the mesh, which makes the groups of its named axes. For a `SubAxis` or a `Subset`, every rank makes the
    first request at the same point. After that any rank may ask by itself, of any mesh with the same dims.
    """

    def __init__(self, dims: ParallelDims, device: torch.device, given: Mapping[Axis, Group] | None = None) -> None:
        """`given` has groups that an integration has made already."""
        self.dims = dims
        self.device = device
        self.world = Group.world(device)
        self._groups = dict(given or {})
        self._duplicates: list[Group] = []
        self.data = self[DATA]  # The ranks with this rank's part of the model, over which ZeRO shards.
        self._named = [self[name] for name in ("pp", "dp", "sp", "tp", *dims.resolve("tp"))]

    @classmethod
    def data_parallel(cls, device: torch.device) -> "Mesh":
        return cls(ParallelDims.of(dist.get_world_size()), device)

    def __getitem__(self, axis: Axis) -> Group:
        if axis not in self._groups:
            # A process group of one rank would cost every rank a call for each of the others.
            is_unused = isinstance(axis, str) and axis != "dp" and self.dims.size(axis) == 1
            self._groups[axis] = Group(None, self.device) if is_unused else self.make_group(axis)
        return self._groups[axis]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mesh":
        return self

    def make_group(self, axis: Axis) -> Group:
        """The group of `axis` with a process group of torch's, even for one rank. See Note [Making groups]."""
        if self.dims.size(axis) == self.world.size:
            return self.world
        return _group_of(self.dims.groups(axis), self.world)

    def make_duplicate(self, axis: Axis) -> Group:
        """The same ranks on a second communicator, with a queue of its own. See Note [Making groups]."""
        self._duplicates.append(_group_of(self.dims.groups(axis), self.world, is_duplicate=True))
        return self._duplicates[-1]

    def groups(self) -> list[Group]:
        """Each group of several ranks that this mesh has given out, once. Those of the named axes come first."""
        return _distinct(self.world, self.data, *self._named, *self._groups.values(), *self._duplicates)

    def connect(self) -> None:
        """Call `Group.connect` on the groups of the named axes, whoever made them. Every rank calls it."""
        for group in _distinct(self.world, self.data, *self._named):
            group.connect()

    def to_device_mesh(self) -> DeviceMesh:
        """The same layout as torch's `DeviceMesh`, for DTensor and other libraries. Every rank calls it.

        Returns:
            A mesh with one named dimension for each axis in `dims.sizes`. It shares this mesh's process groups.
        """
        sizes = self.dims.sizes
        groups = [self[name] if size > 1 else self.make_group(name) for name, size in sizes.items()]
        ranks = torch.tensor(self.dims.ranks or range(self.world.size), device="cpu").view(*sizes.values())
        process_groups = [group.process_group for group in groups]
        return DeviceMesh.from_group(process_groups, self.device.type, ranks, mesh_dim_names=tuple(sizes))

    @property
    def is_model_parallel(self) -> bool:
        return self["dp"].size < self.world.size

    def shard_of(self, spec: ShardingSpec) -> TensorShard | None:
        """The part of the global tensor that this rank holds; None if it holds all."""
        if spec.global_shape is None or not spec.shards:
            return None
        shard = TensorShard.full(spec.global_shape)
        for axis, placement in spec.shards.items():
            shard = shard.split(placement.dim, self[axis].rank, self[axis].size, placement.sections)
        return shard

    def is_first_copy(self, spec: ShardingSpec) -> bool:
        """Whether this rank is the first of the model-parallel ranks with these values. Only its copy is counted."""
        return not any(self[axis].rank for axis in spec.copy_axes(self.dims))


def _distinct(*groups: Group) -> list[Group]:
    return list({group.process_group: group for group in groups if group.size > 1}.values())


def _group_of(partition: Sequence[Sequence[int]], world: Group, is_duplicate: bool = False) -> Group:
    """Communicators are costly and never freed, so equal partitions of the ranks share theirs."""
    made = _process_groups.setdefault(world.process_group, {})
    parts = tuple(sorted(tuple(ranks) for ranks in partition))
    key = parts, is_duplicate
    if key not in made:
        made[key], _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in parts], timeout=job_timeout())
        Group(made[key], world.device).connect()
    return Group(made[key], world.device)


_current: Mesh | None = None


def set_current_mesh(mesh: Mesh | None) -> None:
    """Have parallel layers that are built from now on use `mesh`. A layer keeps the groups that it was built with."""
    global _current
    _current = mesh


def current_mesh() -> Mesh | None:
    """The mesh of the latest mpu or model-parallel engine, unless its process group has been destroyed."""
    is_live = _current is not None and _current.world.process_group is dist.group.WORLD
    return _current if is_live else None
