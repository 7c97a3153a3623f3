"""Putting MoE layers on the mesh: their groups, and their experts' sharding specs."""

import re

from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError
from dsbackend.observe.expert_load import ExpertLoad
from dsbackend.parallel.groups import expert_groups
from dsbackend.parallel.moe.dispatch import Dispatcher
from dsbackend.parallel.moe.layer import MoE
from dsbackend.patching.peft import merged_name
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.sharding.dims import DATA, SubAxis, check_degree
from dsbackend.sharding.spec import Owned, ShardingSpec, set_spec, spec_of

_LABEL = "the placing of experts"
_EXPERT_NUMBER = re.compile(r"(?<=deepspeed_experts\.)\d+(?!.*deepspeed_experts\.)")


class ExpertParallel(Transform[dict[str, MoE]]):
    """Shards the experts of each MoE layer over `ep_size` ranks.

    Experts that are themselves tensor parallel are spread over the data-parallel ranks. Any others are spread over the
    tensor-parallel ranks too.
    """

    name = "expert parallelism"

    def plan(self, model: nn.Module, job: JobDescription) -> dict[str, MoE]:
        # Never None: a pipeline stage without MoE layers must still take part in making the other stages' groups.
        return {name: module for name, module in model.named_modules() if isinstance(module, MoE)}

    def apply(self, model: nn.Module, plan: dict[str, MoE], mesh: Mesh, optimizer: Optimizer | None) -> None:
        ours = [(layer.ep_size, _has_split_experts(layer, mesh)) for layer in plan.values()]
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
        for (name, layer), (ep_size, is_split) in zip(plan.items(), ours, strict=True):
            _place(name, layer, mesh, is_split, axes[ep_size, is_split])


def _place(name: str, layer: MoE, mesh: Mesh, is_split: bool, axis: SubAxis) -> None:
    inner = layer.deepspeed_moe
    group = mesh[axis]
    has_own_tokens = bool(spec_of(inner.gate.wg.weight).partial_axes)  # Its sequence is sharded.
    if is_split and has_own_tokens:
        raise UnsupportedError(
            f"The experts of {name} are tensor parallel, so every rank needs all tokens, but it is marked as sequence "
            "sharded. Call gather_sequence before it."
        )
    inner.unlike_ranks = mesh["tp"] if mesh["tp"].size > 1 and not is_split else None
    full_name = global_name_of(name, layer, inner.gate.wg.weight)
    inner.dispatcher = Dispatcher(
        layer.num_experts,
        group if group.size > 1 else None,
        token_sharers=None if has_own_tokens else inner.unlike_ranks,
        load=ExpertLoad(inner, full_name, layer.num_experts),
        name=full_name,
    )
    expert_groups[layer.expert_group_name] = (group, mesh[axis.outer])

    first = layer.num_local_experts * group.rank
    for number, expert in enumerate(inner.experts.deepspeed_experts):
        prefix = f"{name}.deepspeed_moe.experts.deepspeed_experts.{number}".lstrip(".")
        for own_name, tensor in (*expert.named_parameters(prefix), *expert.named_buffers(prefix)):
            spec = spec_of(tensor)
            global_name = _EXPERT_NUMBER.sub(str(first + number), spec.global_name or own_name)
            # The tensor-parallel ranks that hold an unsharded expert are among its replicas, which reduce its gradient.
            kept = spec.placements if is_split else {}
            set_spec(tensor, ShardingSpec(global_name, spec.global_shape, {**kept, axis: Owned()}))


def _has_split_experts(layer: MoE, mesh: Mesh) -> bool:
    has_shards = any(spec_of(param).shards for param in layer.deepspeed_moe.experts.parameters())
    return mesh["tp"].size > 1 and (layer.enable_expert_tensor_parallelism or has_shards)


def global_name_of(name: str, layer: nn.Module, param: Tensor) -> str:
    """A layer's name in the full model, from that of one of its parameters. A pipeline stage has names of its own."""
    within = next(own_name for own_name, each in layer.named_parameters() if each is param)
    full_name = merged_name(spec_of(param).global_name or f"{name}.{within}")
    return full_name.removesuffix(merged_name(within)).strip(".") or type(layer).__name__
