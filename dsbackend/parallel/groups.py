"""The process's current mesh: where parallel layers find their groups while they are built.

A layer keeps the group that it found, so a later mesh does not disturb it.
"""

from typing import Any

import torch.distributed as dist

from dsbackend.comm.device import select_device
from dsbackend.comm.mesh import Mesh
from dsbackend.comm.startup import init_distributed
from dsbackend.comm.transport import Group

_current: Mesh | None = None
# By a name such as "ep_size_2": the ranks that share a layer's experts, and those with the same experts.
expert_groups: dict[str, tuple[Group, Group]] = {}


def use_mpu(mpu: Any) -> None:
    """Have the layers that are built from now on use the groups of `mpu`, or none. Every rank calls it."""
    use_mesh(None if mpu is None else Mesh.of(mpu, select_device()))


def use_mesh(mesh: Mesh | None) -> None:
    global _current
    _current = mesh


def current_mesh() -> Mesh:
    """The mesh of the latest `use_mpu` or engine. Without one, all ranks are data parallel."""
    init_distributed()
    return _live_mesh() or Mesh.of(None, select_device())


def tensor_group() -> Group | None:
    """The ranks that share each layer, or None if this rank has its layers to itself."""
    mesh = _live_mesh()
    return mesh.tensor if mesh else None


def _live_mesh() -> Mesh | None:
    is_live = _current is not None and _current.world.process_group is dist.group.WORLD
    return _current if is_live else None
