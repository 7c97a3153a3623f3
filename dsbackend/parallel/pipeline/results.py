"""A batch's losses or outputs: their mean over micro-batches and replicas, and a copy for every stage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import tree_map, tree_map_only
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.parallel.pipeline.packing import Description, flatten_value, pack, unflatten_value, unpack


def average(results: Sequence[Any]) -> Any:
    """The mean in fp32 over micro-batches of each tensor in a result."""
    return tree_map(lambda *values: _mean(values), *results)


def over_replicas(result: Any, mesh: Mesh) -> Any:
    def reduce(tensor: Tensor) -> Tensor:
        tensor = tensor.to(mesh.device, copy=True, memory_format=torch.contiguous_format)
        mesh.data.all_reduce(tensor, "the loss", scale=1 / mesh.data.size).wait()
        return tensor

    return tree_map_only(Tensor, reduce, result) if mesh.data.size > 1 else result


def from_stage(result: Any, source: int, pipeline: Group) -> Any:
    """The `result` of one stage, on all stages."""
    if pipeline.size == 1:
        return result
    description, tensors = flatten_value(result)
    text = control.all_gather_json(
        pipeline, description.to_bytes().decode() if pipeline.rank == source else None, "the loss"
    )[source]
    structure, specs = Description.from_bytes(text.encode())
    buffer = pack(tensors if pipeline.rank == source else [None] * len(specs), specs, pipeline.device)
    pipeline.broadcast(buffer, "the loss", source).wait()
    return unflatten_value(structure, [view.clone() for view in unpack(buffer, specs)])


def _mean(values: Sequence[Any]) -> Any:
    if not isinstance(values[0], Tensor):
        return values[0]
    if any(value.shape != values[0].shape for value in values):
        raise UsageError("The outputs have different shapes, so they have no mean. Pass reduce_output=None.")
    return torch.stack(list(values)).mean(0, dtype=torch.promote_types(values[0].dtype, torch.float32))
