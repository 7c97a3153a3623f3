"""Leaving a rank only its own experts of a stacked weight, before ZeRO shards those."""

from dataclasses import replace
from functools import partial
from math import gcd

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from dsbackend.distributed import control, tags
from dsbackend.distributed.backends import post_on_gloo
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.sharding.dims import DATA, SubAxis, divisors
from dsbackend.sharding.spec import Shard, set_spec, spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.regroup import replace_values

DEGREE_KEY = "expert_parallel.autoep_size"
BY_EXPERT = Shard(0)
_POSITION = "_ds_expert_position"


def expert_axis(degree: int) -> SubAxis:
    """Experts are spread over all ranks of a pipeline stage, tensor-parallel ones included."""
    return SubAxis((*DATA, "tp"), degree)


def check_expert_degree(degree: int, num_experts: int, num_ranks: int) -> None:
    if num_experts % degree or num_ranks % degree:
        raise ConfigError(
            f"{DEGREE_KEY} is {degree}, but it must divide both the {num_experts} experts of a layer and the "
            f"{num_ranks} ranks that hold the layer. Use one of {divisors(gcd(num_experts, num_ranks))}."
        )


def record_position(experts: nn.Module, group: Group) -> None:
    vars(experts)[_POSITION] = group.rank


def own_position(experts: nn.Module) -> int | None:
    """Which run of its experts the module holds. None if they have not been spread."""
    return vars(experts).get(_POSITION)


def part_of(full: Tensor, shard: Shard, index: int, count: int) -> Tensor:
    """A copy of one of `count` equal parts."""
    sections = full.split(list(shard.sections), shard.dim) if shard.sections else [full]
    return torch.cat([section.chunk(count, shard.dim)[index] for section in sections], shard.dim).contiguous()


def mark_own_experts(param: nn.Parameter, shard: Shard, axis: SubAxis) -> None:
    """Record that the parameter is this rank's part already."""
    shape = list(full_shape(param))
    shape[shard.dim] *= axis.run
    set_spec(param, replace(spec_of(param), global_shape=tuple(shape), placements={axis: shard}))


@torch.no_grad()
def keep_own_experts(param: nn.Parameter, shard: Shard, axis: SubAxis, mesh: Mesh) -> None:
    """Cut the parameter where it lies, which for a model on the host is before anything reaches the device."""
    group = mesh[axis]
    own_part = partial(part_of, shard=shard, index=group.rank, count=group.size)
    # ZeRO later gives each holder of the same experts the values of the first.
    is_source = mesh[axis.outer].rank == 0 and not (sharded_slot_of(param) or param.is_meta)
    change = partial(_part_of_first_rank, shard=shard, axis=axis, mesh=mesh) if is_source else own_part
    replace_values(param, change, mesh[axis.outer])
    mark_own_experts(param, shard, axis)


def _part_of_first_rank(full: Tensor, shard: Shard, axis: SubAxis, mesh: Mesh) -> Tensor:
    """Like all weights, experts start with the first rank's values. Those that differ travel from host to host."""
    group = mesh[axis]
    own = part_of(full, shard, group.rank, group.size)
    if group.size == 1:
        return own

    def part_on_host(index: int) -> Tensor:
        return part_of(full, shard, index, group.size).cpu()

    digests = [_digest(own.cpu())] if group.rank else [_digest(part_on_host(index)) for index in range(group.size)]
    wanted, *others = control.all_gather_json(group, digests, "the first values of the experts")
    for index, (held,) in enumerate(others, start=1):
        if held != wanted[index] and group.rank == 0:
            post_on_gloo(group.host, [(_bytes(part_on_host(index)), group.global_ranks[index])], [], tags.TENSOR)()
        elif held != wanted[index] and group.rank == index:
            received = torch.empty_like(own, device="cpu")
            post_on_gloo(group.host, [], [(_bytes(received), group.global_ranks[0])], tags.TENSOR)()
            own.copy_(received)
    return own


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _digest(tensor: Tensor) -> str:
    return xxh3_64_hexdigest(_bytes(tensor).numpy().data)
