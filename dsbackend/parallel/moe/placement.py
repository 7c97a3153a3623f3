"""Putting MoE layers on the mesh: their groups, and how their experts' tensors lie."""

import re

from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.groups import expert_groups
from dsbackend.parallel.moe.layer import MoE
from dsbackend.sharding.dims import DATA, SubAxis, check_degree
from dsbackend.sharding.spec import Owned, ShardingSpec, set_spec, spec_of

_LABEL = "the placing of experts"
_EXPERT_NUMBER = re.compile(r"(?<=deepspeed_experts\.)\d+(?!.*deepspeed_experts\.)")


def place_experts(model: nn.Module, mesh: Mesh) -> set[Tensor]:
    """Every rank calls it, even one whose pipeline stage has no MoE layer: all ranks take part in making a group.

    Experts that are themselves tensor parallel are shared out over the data-parallel ranks. Any others are shared out
    over the tensor-parallel ranks too, and their parameters are returned.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    ours = [(layer.ep_size, _has_split_experts(layer, mesh)) for layer in layers.values()]
    kinds = sorted(
        {tuple(kind) for of_rank in control.all_gather_json(mesh.world, ours, _LABEL) for kind in of_rank or ()}
    )
    axes = {}
    for ep_size, is_split in kinds:
        over = DATA if is_split else (*DATA, "tp")
        check_degree("ep_size", ep_size, mesh.dims.size(over), "ranks that can hold experts")
        axes[ep_size, is_split] = axis = SubAxis(over, ep_size)
        mesh.make_group(axis)  # See Note [Making groups].
        mesh.make_group(axis.outer)
    whole: set[Tensor] = set()
    for (name, layer), (ep_size, is_split) in zip(layers.items(), ours, strict=True):
        _place(name, layer, mesh, is_split, axes[ep_size, is_split])
        whole.update(() if is_split else layer.deepspeed_moe.experts.parameters())
    return whole


def _place(name: str, layer: MoE, mesh: Mesh, is_split: bool, axis: SubAxis) -> None:
    inner, group = layer.deepspeed_moe, mesh[axis]
    has_own_tokens = bool(spec_of(inner.gate.wg.weight).partial_axes)  # Its sequence is sharded.
    if is_split and has_own_tokens:
        raise UnsupportedError(
            f"The experts of {name} are tensor parallel, so every rank needs all tokens, but it is marked as sequence "
            "sharded. Call gather_sequence before it."
        )
    inner.expert_group = group if group.size > 1 else None
    inner.unlike_ranks = mesh["tp"] if mesh["tp"].size > 1 and not is_split else None
    inner.token_sharers = None if has_own_tokens else inner.unlike_ranks
    expert_groups[layer.expert_group_name] = (group, mesh[axis.outer])

    first = layer.num_local_experts * group.rank
    for number, expert in enumerate(inner.experts.deepspeed_experts):
        prefix = f"{name}.deepspeed_moe.experts.deepspeed_experts.{number}".lstrip(".")
        for own_name, tensor in (*expert.named_parameters(prefix), *expert.named_buffers(prefix)):
            spec = spec_of(tensor)
            global_name = _EXPERT_NUMBER.sub(str(first + number), spec.global_name or own_name)
            # The tensor-parallel ranks that hold a whole expert are among its replicas, which reduce its gradient.
            kept = spec.placements if is_split else {}
            set_spec(tensor, ShardingSpec(global_name, spec.global_shape, {**kept, axis: Owned()}))


def _has_split_experts(layer: MoE, mesh: Mesh) -> bool:
    has_shards = any(spec_of(param).shards for param in layer.deepspeed_moe.experts.parameters())
    return mesh["tp"].size > 1 and (layer.enable_expert_tensor_parallelism or has_shards)
