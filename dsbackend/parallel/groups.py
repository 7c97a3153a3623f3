"""Where parallel layers find their groups while they are built, and integrations find those of the experts."""

from dsbackend.device.current import select_device
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh, current_mesh, set_current_mesh
from dsbackend.distributed.mpu_adapter import mesh_of
from dsbackend.distributed.startup import init_distributed

# By a name such as "ep_size_2": the ranks that share a layer's experts, and those with the same experts.
expert_groups: dict[str, tuple[Group, Group]] = {}


def use_mpu(mpu: object) -> None:
    """Have the parallel layers that are built from now on use the groups of your own model-parallel unit.

    Every rank calls it.

    Args:
        mpu: An object with Megatron's getters, such as `get_tensor_model_parallel_group`, or a `DeviceMesh`. None makes
            plain layers.
    """
    set_current_mesh(None if mpu is None else mesh_of(mpu, select_device()))


def job_mesh() -> Mesh:
    """The current mesh. Without one, all ranks are data parallel."""
    init_distributed()
    return current_mesh() or Mesh.data_parallel(select_device())


def tensor_group() -> Group | None:
    """The ranks that share each layer, or None if this rank has its layers to itself."""
    from dsbackend.parallel.traceable import make_traceable  # It registers operators, which most jobs do not need.

    mesh = current_mesh()
    return make_traceable(mesh["tp"]) if mesh and mesh["tp"].size > 1 else None
