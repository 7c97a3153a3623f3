"""Which groups of ranks shard each bucket, and which replicate it."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Parameter

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.degrees import shard_group_size
from dsbackend.sharding.dims import DATA, Axis, SubAxis, names_in, runs_of
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.grouping import BucketPlan
from dsbackend.zero.policy import Policy, Sharding


class ShardGroups:
    """Every rank makes it, which makes the process groups of hpZ and of `mics_shard_size`.

    Note [Shard groups]: with `mics_shard_size`, ZeRO runs within each group as if that were the job, and the groups'
    gradient shards are averaged once, before the step. Until then each holds an estimate of the full gradient from its
    own group's samples. Averaging twice changes nothing, so more may be added to a shard after an exchange.
    """

    def __init__(self, params: Iterable[Parameter], policy: Policy, mesh: Mesh) -> None:
        self._policy = policy
        self._mesh = mesh
        if policy.num_shard_groups > 1:
            # A pipeline stage without experts must take part in making their groups. See Note [Making groups].
            ours = [_to_json(axis) for axis in dict.fromkeys([DATA, *(spec_of(param).zero_axis for param in params)])]
            for listed in control.all_gather_json(mesh.world, ours, "the making of shard groups"):
                for axis in map(_from_json, listed):
                    self._sharding(axis, is_sharded=False, is_persistent=False)
        self._sharding(DATA, is_sharded=policy.stage == 3, is_persistent=False)

    def sharding_of(self, plan: BucketPlan) -> Sharding:
        return self._sharding(spec_of(plan.params[0]).zero_axis, plan.is_sharded, plan.is_persistent)

    def _sharding(self, holders: Axis, is_sharded: bool, is_persistent: bool) -> Sharding:
        mesh = self._mesh
        policy = self._policy
        num_holders = mesh.dims.size(holders)
        size = shard_group_size(num_holders, policy.num_shard_groups)
        shard_group = holders if size == num_holders else runs_of(holders, size)
        copies = None if size == num_holders else mesh[runs_of(holders, size).outer]
        if not is_sharded:
            return Sharding(None, mesh[shard_group], policy.stage > 0, is_persistent, copies)
        if 1 < policy.node_size < size and mesh[holders].global_ranks == mesh.data.global_ranks:
            node = runs_of(runs_of(DATA, size), policy.node_size)
            return Sharding(mesh[node], mesh[node.outer], copies=copies)
        return Sharding(mesh[shard_group], copies=copies)


def _to_json(axis: Axis) -> Any:
    if isinstance(axis, SubAxis):
        return {"parent": _to_json(axis.parent), "run": axis.run, "is_inner": axis.is_inner}
    return names_in(axis)


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return SubAxis(_from_json(value["parent"]), value["run"], value["is_inner"])
    return tuple(value)
