"""A model's full tensors, one after another, however ZeRO and the parallel axes have divided them.

Each tensor takes up to two steps. The ranks that shard it with ZeRO gather their local tensor. Then, if that is only a
part or only some ranks have it, the first holder of each part broadcasts that to the job.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.layout import Box, Shape, TensorShard
from dsbackend.sharding.spec import Partial, spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.own_copies import start_copy

Wait = Callable[[], Tensor]


class _Part(NamedTuple):
    source: int
    shard: TensorShard | None  # None if the source has the full tensor.


@dataclass
class FullTensor:
    """What one full tensor is made of. Every rank has the same list of these."""

    names: list[str]
    shape: Shape
    dtype: torch.dtype
    parts: list[_Part] = field(default_factory=list)  # Empty if every rank's local tensor is the full one.


@torch.no_grad()
def full_tensors(
    names: Mapping[Tensor, list[str]],
    mesh: Mesh,
    call: str,
    prefetch_numel: int = 0,
    start_local: Callable[[Tensor], Wait] = start_copy,
) -> Iterator[tuple[list[str], Tensor]]:
    """Yield the names and a copy of every full tensor of the job. Every rank iterates, and gets the same.

    Args:
        names: This rank's tensors, each with its names in the full model.
        mesh: The job's mesh.
        call: What the user has called, for the ranks to compare.
        prefetch_numel: How many elements may be on their way beyond the tensor that is yielded.
        start_local: Starts making the local tensor that stands for one of `names`.
    """
    control.checked_barrier(mesh.world, call)
    local = {aliases[0]: tensor for tensor, aliases in names.items()}
    waiting = deque(list_full_tensors(names, mesh, call))
    started: deque[tuple[FullTensor, Wait]] = deque()
    started_numel = 0
    try:
        while waiting or started:
            while waiting and (
                not started or started_numel - prod(started[0][0].shape) + prod(waiting[0].shape) <= prefetch_numel
            ):
                entry = waiting.popleft()
                tensor = local.get(entry.names[0])
                started.append((entry, _start(entry, None if tensor is None else start_local(tensor), mesh)))
                started_numel += prod(entry.shape)
            started_numel -= prod(started[0][0].shape)
            yield started[0][0].names, started.popleft()[1]()
    except GeneratorExit:
        for _, wait in started:  # See Note [Buffers in flight].
            wait()
        raise


def list_full_tensors(names: Mapping[Tensor, list[str]], mesh: Mesh, call: str) -> list[FullTensor]:
    """What `full_tensors` yields for these arguments, without the values. Every rank calls it."""
    own = [_describe(tensor, aliases, mesh) for tensor, aliases in names.items() if _is_source(tensor, mesh)]
    entries: dict[str, FullTensor] = {}
    for rank, listing in enumerate(control.all_gather_json(mesh.world, own, call)):
        for aliases, shape, dtype, ranges, is_everywhere in listing:
            entry = entries.setdefault(aliases[0], FullTensor(aliases, tuple(shape), getattr(torch, dtype)))
            if not is_everywhere:
                shard = TensorShard(entry.shape, tuple(tuple(map(tuple, each)) for each in ranges)) if ranges else None
                entry.parts.append(_Part(rank, shard))
    return list(entries.values())


def _is_source(tensor: Tensor, mesh: Mesh) -> bool:
    """Whether this rank is the first of those that hold the same values."""
    spec = spec_of(tensor)
    return mesh[spec.zero_axis].rank == 0 and mesh.is_first_copy(spec)


def _describe(tensor: Tensor, names: list[str], mesh: Mesh) -> list[Any]:
    spec = spec_of(tensor)
    shard = mesh.shard_of(spec)
    is_divided = any(mesh[axis].size > 1 for axis, kind in spec.placements.items() if not isinstance(kind, Partial))
    return [
        names,
        shard.full_shape if shard else full_shape(tensor),
        str(tensor.dtype).removeprefix("torch."),
        shard and shard.ranges,
        mesh["pp"].size == 1 and not is_divided,
    ]


def _start(entry: FullTensor, wait_for_local: Wait | None, mesh: Mesh) -> Wait:
    if not entry.parts:
        assert wait_for_local is not None
        return wait_for_local
    local = wait_for_local() if wait_for_local else None
    transfers = []
    for source, shard in entry.parts:
        if source == mesh.world.rank:
            assert local is not None
            values = local.to(mesh.device).contiguous()
        else:
            values = torch.empty(shard.local_shape if shard else entry.shape, dtype=entry.dtype, device=mesh.device)
        transfers.append((shard, values, mesh.world.broadcast(values, entry.names[0], source)))

    def assemble() -> Tensor:
        full = None
        for shard, values, work in transfers:
            work.wait()
            if shard is None:
                full = values
                continue
            if full is None:
                full = values.new_empty(entry.shape)
            for in_local, in_full in shard.locate(Box.full(shard.local_shape)):
                full[in_full.slices()] = values[in_local.slices()]
        assert full is not None
        return full

    return assemble
