"""Putting MoE layers on the mesh: their groups, and how their experts' tensors lie."""

import re

from torch import Tensor, nn

from dsbackend.comm.mesh import Mesh, check_degree, make_group
from dsbackend.comm.transport import Group
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.groups import expert_groups
from dsbackend.parallel.moe.layer import MoE
from dsbackend.parallel.slices import amend
from dsbackend.zero.policy import distribution_of

_LABEL = "the placing of experts"
_EXPERT_NUMBER = re.compile(r"(?<=deepspeed_experts\.)\d+(?!.*deepspeed_experts\.)")


def place_experts(model: nn.Module, mesh: Mesh) -> set[Tensor]:
    """Every rank calls it, even one whose pipeline stage has no MoE layer: all ranks take part in making a group.

    Experts that are themselves tensor parallel are shared out over the data-parallel ranks. Any others are shared out
    over the tensor-parallel ranks too, and their parameters are returned.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    ours = [(layer.ep_size, _has_split_experts(layer, mesh)) for layer in layers.values()]
    kinds = sorted({tuple(kind) for of_rank in mesh.world.share(ours, _LABEL) for kind in of_rank or ()})
    groups = {}
    for ep_size, is_split in kinds:
        ranks = mesh.data if is_split else _stage(mesh)
        check_degree("ep_size", ep_size, ranks.size, "ranks that can hold experts")
        groups[ep_size, is_split] = mesh.split(ranks, ep_size)
    whole: set[Tensor] = set()
    for (name, layer), (ep_size, is_split) in zip(layers.items(), ours, strict=True):
        _place(name, layer, mesh, is_split, *groups[ep_size, is_split])
        whole.update(() if is_split else layer.deepspeed_moe.experts.parameters())
    return whole


def _place(name: str, layer: MoE, mesh: Mesh, is_split: bool, group: Group, replicas: Group) -> None:
    inner = layer.deepspeed_moe
    has_own_tokens = bool(distribution_of(inner.gate.wg.weight).summed_over)  # Its sequence is sharded.
    if is_split and has_own_tokens:
        raise UnsupportedError(
            f"The experts of {name} are tensor parallel, so every rank needs all tokens, but it is marked as sequence "
            "sharded. Call gather_sequence before it."
        )
    inner.expert_group = group if group.size > 1 else None
    inner.unlike_ranks = None if is_split else mesh.tensor
    inner.token_sharers = None if is_split or has_own_tokens else mesh.tensor
    expert_groups[layer.expert_group_name] = (group, replicas)

    first = layer.num_local_experts * group.rank
    for number, expert in enumerate(inner.experts.deepspeed_experts):
        prefix = f"{name}.deepspeed_moe.experts.deepspeed_experts.{number}".lstrip(".")
        for own_name, tensor in (*expert.named_parameters(prefix), *expert.named_buffers(prefix)):
            full_name = _EXPERT_NUMBER.sub(str(first + number), distribution_of(tensor).full_name or own_name)
            amend(tensor, full_name=full_name, replicas=replicas)
            if not is_split:  # The tensor-parallel ranks that hold it are among its replicas.
                amend(tensor, differs_across_tensor_ranks=mesh.tensor is not None, summed_over=())


def _has_split_experts(layer: MoE, mesh: Mesh) -> bool:
    inner = layer.deepspeed_moe
    has_slices = any(distribution_of(param).slice for param in inner.experts.parameters())
    return mesh.tensor is not None and (layer.enable_expert_tensor_parallelism or has_slices)


def _stage(mesh: Mesh) -> Group:
    """The ranks that hold any part of this rank's layers."""
    if mesh.tensor is None:
        return mesh.data
    ours = sorted(rank for ranks in mesh.tensor.share(mesh.data.global_ranks, _LABEL) for rank in ranks)
    return make_group(sorted({tuple(ranks) for ranks in mesh.world.share(ours, _LABEL)}), mesh.device)
