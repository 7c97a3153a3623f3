"""The mesh: a plain record of this rank's process groups, one per kind of parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dsbackend.comm.transport import Group, job_timeout
from dsbackend.config.degrees import divisors
from dsbackend.errors import ConfigError

_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Any, ...], dist.ProcessGroup]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Mesh:
    """A dimension that the job does not use is None."""

    world: Group
    data: Group  # The ranks with this rank's part of the model, over which ZeRO shards. It spans `sequence`.
    tensor: Group | None = None
    pipeline: Group | None = None
    sequence: Group | None = None
    across_sequences: Group | None = None  # With `sequence`: the ranks that hold the same part of other sequences.

    @classmethod
    def of(cls, mpu: Any, device: torch.device) -> "Mesh":
        """Read the groups of a client's model-parallel unit. Without one, all ranks are data parallel."""
        if isinstance(own := getattr(mpu, "mesh", None), cls):
            return own
        world = Group.world(device)

        def ask(*getters: str) -> Group | None:
            getter = next((getattr(mpu, name) for name in getters if hasattr(mpu, name)), None)
            process_group = getter() if getter else None
            return None if process_group is None else Group(process_group, device)

        def if_used(group: Group | None) -> Group | None:
            return group if group and group.size > 1 else None

        sequence = if_used(ask("get_sequence_parallel_group"))
        data = ask("get_sequence_data_parallel_group") if sequence else ask("get_data_parallel_group")
        across = ask("get_data_parallel_group") if sequence else None
        tensor = ask("get_tensor_model_parallel_group", "get_slice_parallel_group", "get_model_parallel_group")
        pipeline = ask("get_pipe_parallel_group", "get_pipeline_model_parallel_group")
        return cls(world, data or world, if_used(tensor), if_used(pipeline), sequence, across)

    @classmethod
    def with_degrees(cls, device: torch.device, tensor_size: int = 1, sequence_size: int = 1) -> "Mesh":
        """Lay all ranks out as data x sequence x tensor, so that those that talk most are neighbours."""
        world = Group.world(device)
        check_degree("The tensor-parallel degree", tensor_size, world.size, "ranks")
        check_degree("The sequence-parallel degree", sequence_size, world.size // tensor_size, "data-parallel ranks")
        flat = cls(world, world)
        tensor, data = flat.split(world, tensor_size) if tensor_size > 1 else (None, world)
        sequence, across = flat.split(data, sequence_size) if sequence_size > 1 else (None, None)
        return cls(world, data, tensor, None, sequence, across)

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def num_replicas(self) -> int:
        """How many ranks take different samples."""
        return self.data.size // self._sequence_size

    @property
    def replica(self) -> int:
        return self.data.rank // self._sequence_size

    @property
    def _sequence_size(self) -> int:
        return self.sequence.size if self.sequence else 1

    def connect(self) -> None:
        """See `Group.connect`. Every rank calls it."""
        groups = (self.world, self.data, self.tensor, self.pipeline, self.sequence)
        for group in {group.process_group: group for group in groups if group}.values():
            group.connect()

    def split(self, group: Group, size: int) -> tuple[Group, Group]:
        """Cut `group` into runs of `size` ranks: this rank's run, and the ranks at its place in all the runs.

        Every rank of the job calls it, each with its own group of the same dimension.
        """
        # Only each group's first rank lists it, or the lists would grow with the square of the ranks.
        groups = list(filter(None, self.world.share(None if group.rank else group.global_ranks, "making groups")))
        runs = [ranks[start : start + size] for ranks in groups for start in range(0, len(ranks), size)]
        across = [ranks[start::size] for ranks in groups for start in range(size)]
        return make_group(runs, self.device), make_group(across, self.device)


def check_degree(subject: str, degree: int, count: int, things: str) -> None:
    """Refuse a degree of parallelism that does not divide `count`, and list those that do."""
    if not isinstance(degree, int) or degree < 1 or count % degree:
        raise ConfigError(
            f"{subject} is {degree!r}, which does not divide the {count} {things}. Use one of {divisors(count)}."
        )


def make_group(partition: Sequence[Sequence[int]], device: torch.device) -> Group:
    """This rank's part of a partition of the job's ranks. Every rank calls it with the same partition.

    Communicators are costly and never freed, so equal partitions share theirs.
    """
    world = Group.world(device)
    if len(partition) == 1 and len(partition[0]) == world.size:
        return world
    made, key = _made.setdefault(world.process_group, {}), tuple(sorted(tuple(ranks) for ranks in partition))
    if key not in made:
        made[key], _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in key], timeout=job_timeout())
        Group(made[key], device).connect()
    return Group(made[key], device)
