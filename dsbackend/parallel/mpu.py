"""A mesh under Megatron's names: the "model-parallel unit" that integrations ask for process groups."""

import torch.distributed as dist
from torch.distributed import ProcessGroup

from dsbackend.device.current import select_device
from dsbackend.distributed.mesh import Mesh, set_current_mesh
from dsbackend.distributed.startup import init_distributed
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.groups import job_mesh
from dsbackend.parallel.tensor.grid import current_grid, grid_degrees
from dsbackend.sharding.dims import ParallelDims, check_degree


def initialize_model_parallel(
    tensor_parallel_size: int = 1, sequence_parallel_size: int = 1, *, mode: str = "1d", depth: int | None = None
) -> "ModelParallelUnit":
    """Make the groups on which parallel layers are then built. Every rank calls it.

    Args:
        tensor_parallel_size: The number of ranks that shard each parallel layer.
        sequence_parallel_size: The number of ranks that share each sequence, for Ulysses attention.
        mode: The grid that the tensor-parallel ranks form: "1d" (a row), "2d" (q x q), "2.5d" (depth x q x q) or "3d"
            (q x q x q).
        depth: That of a "2.5d" grid.

    Returns:
        The mpu to pass to `initialize`. The ranks that the two degrees leave are data parallel.
    """
    init_distributed()
    world_size = dist.get_world_size()
    check_degree("The tensor-parallel degree", tensor_parallel_size, world_size, "ranks")
    num_data_ranks = world_size // tensor_parallel_size
    check_degree("The sequence-parallel degree", sequence_parallel_size, num_data_ranks, "data-parallel ranks")
    degrees = grid_degrees(tensor_parallel_size, mode, depth)
    if mode != "1d" and sequence_parallel_size > 1:
        raise UnsupportedError(f"The mode {mode!r} does not combine with sequence_parallel_size. Use the mode '1d'.")
    dims = ParallelDims.of(world_size, ulysses=sequence_parallel_size, **degrees)
    mesh = Mesh(dims, select_device())
    set_current_mesh(mesh)
    current_grid()  # Compiled code can read the grid, but not make it.
    return ModelParallelUnit(mesh)


class ModelParallelUnit:
    """Megatron's getters for a mesh, or for the current mesh if none is given."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh

    @property
    def mesh(self) -> Mesh:
        return self._mesh or job_mesh()

    def get_data_parallel_group(self) -> ProcessGroup:
        return self.mesh["dp"].process_group

    def get_data_parallel_world_size(self) -> int:
        return self.mesh["dp"].size

    def get_data_parallel_rank(self) -> int:
        return self.mesh["dp"].rank

    def get_tensor_model_parallel_group(self) -> ProcessGroup:
        return self.mesh["tp"].process_group

    def get_tensor_model_parallel_world_size(self) -> int:
        return self.mesh["tp"].size

    def get_tensor_model_parallel_rank(self) -> int:
        return self.mesh["tp"].rank

    def get_tensor_model_parallel_src_rank(self) -> int:
        return self.mesh["tp"].global_ranks[0]

    get_model_parallel_group = get_tensor_model_parallel_group
    get_model_parallel_world_size = get_tensor_model_parallel_world_size
    get_model_parallel_rank = get_tensor_model_parallel_rank

    def get_sequence_parallel_group(self) -> ProcessGroup:
        return self.mesh["sp"].process_group

    def get_sequence_parallel_world_size(self) -> int:
        return self.mesh["sp"].size

    def get_sequence_parallel_rank(self) -> int:
        return self.mesh["sp"].rank

    def get_sequence_data_parallel_group(self) -> ProcessGroup:
        return self.mesh.data.process_group

    def get_sequence_data_parallel_world_size(self) -> int:
        return self.mesh.data.size

    def get_sequence_data_parallel_rank(self) -> int:
        return self.mesh.data.rank
