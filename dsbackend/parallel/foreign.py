"""The slices of a model that does its own tensor parallelism, with the groups of its own mpu."""

import torch
from torch import Tensor, nn

from dsbackend.comm.mesh import Mesh
from dsbackend.log import logger
from dsbackend.parallel.slices import amend, slice_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.policy import distribution_of

_LABEL = "the search for tensor-parallel slices"


def describe_foreign_slices(model: nn.Module, mesh: Mesh, known: set[Tensor]) -> None:
    """Make sure that the norm counts, and a checkpoint keeps, every rank's slice.

    Megatron's attributes say how a slice was cut. One that says less is saved under a name of its own for each rank,
    and resumes at the same degree only.
    """
    group = mesh.tensor
    assert group is not None
    params = {name: param for name, param in model.named_parameters() if param not in known}
    is_marked = any(distribution_of(param).differs_across_tensor_ranks for param in model.parameters())
    # In a model with no marks, equal values prove nothing: slices may start as zeros, or from one seed.
    has_marks = mesh.world.vote(is_marked, 1, _LABEL)
    unmarked = _differing({name: param for name, param in params.items() if _may_be_unmarked(param, mesh)}, mesh)
    if unmarked and group.rank == 0 and mesh.data.rank == 0:
        logger.warning(
            f"{len(unmarked)} parameters, such as {unmarked[0]}, differ across the tensor-parallel ranks and so are "
            "taken for slices. If they are, set `tensor_model_parallel` and `partition_dim` on every slice. If they "
            "are not, give those ranks one seed."
        )
    for name in unmarked:
        amend(params[name], differs_across_tensor_ranks=True)

    for name, param in params.items():
        distribution, dim = distribution_of(param), getattr(param, "partition_dim", -1)
        if (has_marks and not distribution.differs_across_tensor_ranks) or distribution.slice:
            continue
        if dim < 0:
            suffix = f".tensor_rank_{group.rank}_of_{group.size}"
            amend(param, full_name=(distribution.full_name or name).removesuffix(suffix) + suffix)
            continue
        shape, stride = list(full_shape(param)), getattr(param, "partition_stride", 1)
        shape[dim] *= group.size
        amend(param, slice=slice_of(shape, dim, group.rank, group.size, [shape[dim] // stride] * stride))


def _may_be_unmarked(param: Tensor, mesh: Mesh) -> bool:
    # What `zero.Init` has sharded over more than the data-parallel ranks has one value for all of them.
    slot = sharded_slot_of(param)
    has_one_value = slot is not None and slot.bucket.sharding.num_shards > mesh.data.size
    return not (has_one_value or distribution_of(param).differs_across_tensor_ranks)


@torch.no_grad()
def _differing(params: dict[str, nn.Parameter], mesh: Mesh) -> list[str]:
    assert mesh.tensor is not None
    held = [getattr(param, "ds_tensor", param) for param in params.values()]
    sums = [0.0 if values.is_meta else values.sum(dtype=torch.float32).item() for values in held]
    shared = mesh.tensor.share(list(map(repr, sums)), _LABEL)
    ours = sum(1 << index for index, of_ranks in enumerate(zip(*shared, strict=True)) if len(set(of_ranks)) > 1)
    differing = mesh.data.vote(ours, len(params), _LABEL)
    return [name for index, name in enumerate(params) if differing >> index & 1]
