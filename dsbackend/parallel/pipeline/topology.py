"""Each rank's coordinates in a grid of pipeline, data and tensor parallelism, and its process groups."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any, cast

import torch.distributed as dist

from dsbackend.device.current import select_device
from dsbackend.distributed.mesh import Mesh
from dsbackend.distributed.startup import init_distributed
from dsbackend.errors import ConfigError
from dsbackend.parallel.tensor.grid import with_current_grid
from dsbackend.sharding.dims import ParallelDims

_AXES = {"pipe": "pp", "data": "dp_shard", "model": "tp"}  # The mesh's names for DeepSpeed's axes.


class ProcessTopology:
    """Ranks laid out on named axes. Ranks that differ only on the last axis are neighbours.

    Args:
        axes: The names of the axes. A pipeline knows "pipe", "data" and "model".
        dims: The size of each axis.
    """

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        if len(axes) != len(dims) or not all(isinstance(size, int) and size > 0 for size in dims):
            raise ConfigError(f"A topology needs one positive whole number for each of {list(axes)}, and got {dims}.")
        self.axes = list(axes)
        self.dims = list(dims)
        self.ProcessCoord = cast(Any, namedtuple)("ProcessCoord", self.axes)  # mypy wants fields that it can see.
        self._grid = ParallelDims(dict(zip(axes, dims, strict=True)))
        self._coords = [self.ProcessCoord(**self._grid.coordinates(rank)) for rank in range(self._grid.world_size)]
        self.mapping = {coord: rank for rank, coord in enumerate(self._coords)}

    def world_size(self) -> int:
        """Return the number of ranks."""
        return len(self._coords)

    def get_axis_names(self) -> list[str]:
        """Return the names of the axes, in order."""
        return self.axes

    def get_dim(self, axis: str) -> int:
        """Look up the size of an axis.

        Args:
            axis: Its name.

        Returns:
            Its size, or 0 if the topology has no such axis.
        """
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def get_coord(self, rank: int) -> Any:
        """Look up a rank's coordinates.

        Args:
            rank: A global rank.

        Returns:
            A named tuple with a field for each axis.
        """
        if not 0 <= rank < len(self._coords):
            raise ConfigError(f"The topology has no rank {rank}. It has {len(self._coords)} ranks.")
        return self._coords[rank]

    def get_rank(self, **coord: int) -> int:
        """Look up the rank at some coordinates.

        Args:
            **coord: An index for every axis.

        Returns:
            The global rank.
        """
        rank = self.mapping.get(self.ProcessCoord(**coord)) if set(coord) == set(self.axes) else None
        if rank is None:
            raise ConfigError(f"{coord} is not one place on the axes {self.axes} of sizes {self.dims}.")
        return rank

    def get_rank_repr(
        self, rank: int, omit_axes: Sequence[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        """Write a rank's coordinates for use in a file name.

        Args:
            rank: A global rank.
            omit_axes: The axes to leave out.
            inner_sep: Goes between an axis and its index.
            outer_sep: Goes between two axes.

        Returns:
            Text such as "model_01".
        """
        indices = zip(self.axes, self.get_coord(rank), strict=True)
        return outer_sep.join(f"{axis}{inner_sep}{index:02d}" for axis, index in indices if axis not in omit_axes)

    def filter_match(self, **wanted: int) -> list[int]:
        """Find the ranks that have some coordinates.

        Args:
            **wanted: An index for each of some axes.

        Returns:
            The global ranks, in order.
        """
        return [
            rank
            for coord, rank in self.mapping.items()
            if all(getattr(coord, axis) == index for axis, index in wanted.items())
        ]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """Find the ranks that have one coordinate.

        Args:
            axis: The name of an axis.
            idx: An index on it.

        Returns:
            The global ranks, in order.
        """
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """List the groups of ranks that differ only on one axis.

        Args:
            axis: Its name.

        Returns:
            The global ranks of each group. There are none if the topology has no such axis.
        """
        return self._grid.groups(axis) if axis in self.axes else []

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessTopology, (self.axes, self.dims)

    def __str__(self) -> str:
        return str(self.mapping)


class PipeDataParallelTopology(ProcessTopology):
    """Pipeline and data parallelism. The replicas of a stage are neighbours.

    Args:
        num_pp: The number of stages.
        num_dp: The number of replicas.
    """

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """Pipeline, data and tensor parallelism. Tensor-parallel ranks are neighbours.

    Args:
        num_pp: The number of stages.
        num_mp: The tensor-parallel size.
        num_dp: The number of replicas.
    """

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


class PipelineParallelGrid:
    """This rank's process groups in a topology, as a model-parallel unit (`mpu`). Every rank makes it.

    In DeepSpeed's words a "slice" is tensor parallelism, and the "model" group is all ranks of one replica.

    Args:
        topology: The layout of the ranks. The default divides them about evenly between stages and replicas.
        process_group: None, or a group of all ranks.
    """

    def __init__(self, topology: ProcessTopology | None = None, process_group: dist.ProcessGroup | None = None) -> None:
        init_distributed()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._topo = topology = topology or _near_square(self.world_size)
        if process_group is not None and process_group.size() != self.world_size:
            raise ConfigError(f"A grid spans all {self.world_size} ranks; process_group has {process_group.size()}.")
        if topology.world_size() != self.world_size:
            raise ConfigError(
                f"The topology has {topology.world_size()} ranks ({topology.axes} of sizes {topology.dims}), but the "
                f"world size is {self.world_size}. Make the product of its sizes {self.world_size}."
            )
        sizes = dict(zip(topology.axes, topology.dims, strict=True))
        if any(size > 1 and axis not in _AXES for axis, size in sizes.items()):
            raise ConfigError(f'A pipeline\'s axes are "pipe", "data" and "model", but the topology has {sizes}.')

        self.topology_dims = with_current_grid(
            ParallelDims({_AXES[axis]: size for axis, size in sizes.items() if axis in _AXES})
        )
        self.use_dims(self.topology_dims)

    def use_dims(self, dims: ParallelDims) -> None:
        """Make the groups. `initialize` calls it again if the config adds tensor or sequence parallelism.

        Args:
            dims: The layout of the ranks, in which each has the stage that the topology gives it.
        """
        self.mesh = mesh = Mesh(dims, select_device())
        # The getters below give out process groups, so even an axis of one rank needs one.
        self.pipeline, self.data, self.tensor = (mesh.make_group(axis) for axis in ("pp", "dp", "tp"))
        self._replica = mesh.make_group(("pp", "sp", "tp"))
        self.stage_id = self.pipeline.rank
        self.data_parallel_id = self.data.rank
        self.pipe_parallel_size = self.pipeline.size
        self.data_parallel_size = self.data.size
        self.model_parallel_size = self.slice_parallel_size = self.tensor.size
        self.is_first_stage, self.is_last_stage = self.stage_id == 0, self.stage_id == self.pipe_parallel_size - 1
        self.pipe_groups, self.dp_groups = dims.groups("pp"), dims.groups("dp")
        self.pp_group, self.dp_group = self.pipeline.global_ranks, self.data.global_ranks
        self.slice_group = self.tensor.global_ranks

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipelineParallelGrid":
        return self

    def topology(self) -> ProcessTopology:
        """Return the layout of the ranks."""
        return self._topo

    def stage_to_global(self, stage_id: int, **coord: int) -> int:
        """Find the rank of another stage.

        Args:
            stage_id: The stage.
            **coord: Coordinates to use in place of this rank's own.

        Returns:
            The global rank.
        """
        own = self._topo.get_coord(self.global_rank)._asdict()
        return self._topo.get_rank(**{**own, **coord, "pipe": stage_id})

    def get_global_rank(self) -> int:
        """Return this rank's number in the job."""
        return self.global_rank

    def get_pipe_parallel_rank(self) -> int:
        """Return this rank's stage."""
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        """Return the number of stages."""
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> dist.ProcessGroup:
        """Return the group of the stages of this rank's pipeline."""
        return self.pipeline.process_group

    def get_data_parallel_rank(self) -> int:
        """Return the number of this rank's replica."""
        return self.data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        """Return the number of replicas."""
        return self.data_parallel_size

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        """Return the group of the ranks that hold the same part of the model."""
        return self.data.process_group

    def get_data_parallel_group_ranks(self) -> list[int]:
        """Return the global ranks of the data-parallel group."""
        return self.dp_group

    def get_slice_parallel_rank(self) -> int:
        """Return this rank's number in its tensor-parallel group."""
        return self.tensor.rank

    def get_slice_parallel_world_size(self) -> int:
        """Return the tensor-parallel size."""
        return self.slice_parallel_size

    def get_slice_parallel_group(self) -> dist.ProcessGroup:
        """Return the tensor-parallel group."""
        return self.tensor.process_group

    def get_model_parallel_rank(self) -> int:
        """Return this rank's number within its replica."""
        return self._replica.rank

    def get_model_parallel_world_size(self) -> int:
        """Return the number of ranks in one replica."""
        return self._replica.size

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        """Return the group of all ranks of this replica."""
        return self._replica.process_group

    get_stage_id = get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_data_parallel_id = get_data_parallel_rank
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size
    get_tensor_model_parallel_group = get_slice_parallel_group


def _near_square(world_size: int) -> ProcessTopology:
    """Deal the prime factors of the world size, smallest first, to the two axes in turn."""
    sizes = [1, 1]
    left = world_size
    factor = 2
    turn = 0
    while left > 1:
        if left % factor:
            factor += 1
        else:
            sizes[turn] *= factor
            left = left // factor
            turn = 1 - turn
    return PipeDataParallelTopology(*sizes)
