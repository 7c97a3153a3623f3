"""The shards of a model that does its own tensor parallelism, with the groups of its own mpu."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.log import logger
from dsbackend.parallel.tensor.shards import ranks_sharded_over
from dsbackend.patching import megatron
from dsbackend.sharding.dims import SubAxis, names_in
from dsbackend.sharding.spec import Owned, set_global_name, set_spec, spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import sharded_slot_of

_LABEL = "the search for tensor-parallel shards"


def describe_foreign_shards(model: nn.Module, mesh: Mesh) -> None:
    """Make sure that the norm counts, and a checkpoint keeps, every rank's shard.

    Megatron's attributes say how a shard was cut. A shard without them is saved under a separate name for each rank,
    and resumes at the same degree only.
    """
    group = mesh["tp"]
    params = {name: param for name, param in model.named_parameters() if not _is_placed_expert(param)}
    is_marked = any(spec_of(param).is_tensor_parallel for param in model.parameters())
    is_marked |= ranks_sharded_over(model) is not None
    # In a model with no marks, equal values prove nothing: shards may start as zeros, or from one seed.
    has_marks = control.all_reduce_flags(mesh.world, is_marked, 1, _LABEL)
    unmarked = _differing({name: param for name, param in params.items() if _may_be_unmarked(param, mesh)}, mesh)
    if unmarked and group.rank == 0 and mesh.data.rank == 0:
        logger.warning(
            f"{len(unmarked)} parameters, such as {unmarked[0]}, differ across the tensor-parallel ranks and so are "
            "taken for slices. If they are, set `tensor_model_parallel` and `partition_dim` on every slice. If they "
            "are not, give those ranks one seed."
        )
    for name in unmarked:
        set_spec(params[name], spec_of(params[name]).placed("tp", Owned()))

    for name, param in params.items():
        spec = spec_of(param)
        if (has_marks and not spec.is_tensor_parallel) or spec.shards:
            continue
        shape = list(full_shape(param))
        shard = megatron.placement_of(param, tuple(shape), group.size)
        if shard is None:
            suffix = f".tensor_rank_{group.rank}_of_{group.size}"
            set_global_name(param, (spec.global_name or name).removesuffix(suffix) + suffix)
            continue
        shape[shard.dim] *= group.size
        set_spec(param, replace(spec.placed("tp", shard), global_shape=tuple(shape)))


def _is_placed_expert(param: Tensor) -> bool:
    """Whether expert parallelism has already said what each tensor-parallel rank holds."""
    placements = spec_of(param).placements.items()
    return any(
        isinstance(axis, SubAxis) and "tp" in names_in(axis) and isinstance(how, Owned) for axis, how in placements
    )


def _may_be_unmarked(param: Tensor, mesh: Mesh) -> bool:
    # What `zero.Init` has sharded over more than the data-parallel ranks has one value for all of them.
    slot = sharded_slot_of(param)
    has_one_value = slot is not None and slot.bucket.sharding.num_shards > mesh.data.size
    return not (has_one_value or spec_of(param).is_tensor_parallel)


@torch.no_grad()
def _differing(params: dict[str, nn.Parameter], mesh: Mesh) -> list[str]:
    held = [getattr(param, "ds_tensor", param) for param in params.values()]
    sums = [0.0 if values.is_meta else values.sum(dtype=torch.float32).item() for values in held]
    shared = control.all_gather_json(mesh["tp"], list(map(repr, sums)), _LABEL)
    ours = sum(1 << index for index, of_ranks in enumerate(zip(*shared, strict=True)) if len(set(of_ranks)) > 1)
    differing = control.all_reduce_flags(mesh.data, ours, len(params), _LABEL)
    return [name for index, name in enumerate(params) if differing >> index & 1]
