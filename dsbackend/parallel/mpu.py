"""A mesh under Megatron's names: the "model-parallel unit" that clients pass around and ask for groups."""

from torch.distributed import ProcessGroup

from dsbackend.comm.device import select_device
from dsbackend.comm.mesh import Mesh
from dsbackend.comm.startup import init_distributed
from dsbackend.comm.transport import Group
from dsbackend.errors import UsageError
from dsbackend.parallel.groups import current_mesh, use_mesh


def initialize_model_parallel(tensor_parallel_size: int = 1, sequence_parallel_size: int = 1) -> "ModelParallelUnit":
    """Make the groups on which parallel layers are then built. Every rank calls it, and gives `initialize` the mpu."""
    init_distributed()
    mesh = Mesh.with_degrees(select_device(), tensor_parallel_size, sequence_parallel_size)
    use_mesh(mesh)
    return ModelParallelUnit(mesh)


class ModelParallelUnit:
    """Without a mesh of its own it answers for the current one."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh

    @property
    def mesh(self) -> Mesh:
        return self._mesh or current_mesh()

    def get_data_parallel_group(self) -> ProcessGroup:
        mesh = self.mesh
        return _required(mesh.across_sequences if mesh.sequence else mesh.data, "data").process_group

    def get_data_parallel_world_size(self) -> int:
        return self.mesh.num_replicas

    def get_data_parallel_rank(self) -> int:
        return self.mesh.replica

    def get_tensor_model_parallel_group(self) -> ProcessGroup:
        return _required(self.mesh.tensor, "tensor").process_group

    def get_tensor_model_parallel_world_size(self) -> int:
        return group.size if (group := self.mesh.tensor) else 1

    def get_tensor_model_parallel_rank(self) -> int:
        return group.rank if (group := self.mesh.tensor) else 0

    def get_tensor_model_parallel_src_rank(self) -> int:
        return group.global_ranks[0] if (group := self.mesh.tensor) else self.mesh.world.rank

    get_model_parallel_group = get_tensor_model_parallel_group
    get_model_parallel_world_size = get_tensor_model_parallel_world_size
    get_model_parallel_rank = get_tensor_model_parallel_rank

    def get_sequence_parallel_group(self) -> ProcessGroup:
        return _required(self.mesh.sequence, "sequence").process_group

    def get_sequence_parallel_world_size(self) -> int:
        return group.size if (group := self.mesh.sequence) else 1

    def get_sequence_parallel_rank(self) -> int:
        return group.rank if (group := self.mesh.sequence) else 0

    def get_sequence_data_parallel_group(self) -> ProcessGroup:
        return self.mesh.data.process_group

    def get_sequence_data_parallel_world_size(self) -> int:
        return self.mesh.data.size

    def get_sequence_data_parallel_rank(self) -> int:
        return self.mesh.data.rank


def _required(group: Group | None, kind: str) -> Group:
    # Not None, which torch.distributed would take for all ranks.
    if group is None:
        raise UsageError(
            f"This job has no {kind}-parallel group. Ask after `initialize`, with a degree above 1 in the config."
        )
    return group
