"""The bytes that one rank will hold, from the engine's own buckets and layouts. It reads shapes and makes no tensor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.config import Config
from dsbackend.device.targets import DEVICE, OffloadTarget, Tier
from dsbackend.optim.rules import rule_for
from dsbackend.optim.state_buffers import state_storage
from dsbackend.sharding.degrees import shard_group_size
from dsbackend.sharding.dims import DATA, ParallelDims
from dsbackend.sharding.layout import FlatLayout
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.attributes import full_numel, full_shape
from dsbackend.zero.build import offloaded_plans
from dsbackend.zero.grouping import BucketPlan, Role, plan_buckets
from dsbackend.zero.packed import is_packed, parts_of
from dsbackend.zero.packed_buckets import with_packed
from dsbackend.zero.policy import Policy, optimizer_dtypes
from dsbackend.zero.units import Block


class BucketBytes(NamedTuple):
    num_ranks: int  # That share it, or hold copies of it, within one shard group.
    num_holders: int  # In all shard groups.
    is_sharded: bool  # Whether its weights are.
    full: int  # All its weights.
    weights: int  # This rank's.
    weight_target: OffloadTarget
    reduced: int = 0  # All its gradients, as they are sent.
    unreduced: int = 0  # Gradients that wait on the device for the last micro-batch.
    updated: int = 0  # The weights that this rank's update writes.
    gradient: int = 0  # This rank's reduced shard.
    optimizer: int = 0  # The master and the state.
    state_target: OffloadTarget = DEVICE  # Of those two.


class Footprint(NamedTuple):
    units: list[list[BucketBytes]]  # The root comes first.
    loose: int  # Parameters that are in no bucket, and so unsharded on the device.

    @property
    def buckets(self) -> list[BucketBytes]:
        return [bucket for unit in self.units for bucket in unit]

    def by_target(self) -> Counter[OffloadTarget]:
        held = Counter({DEVICE: self.loose})
        for bucket in self.buckets:
            held[DEVICE] += bucket.unreduced
            held[bucket.weight_target] += bucket.weights
            held[bucket.state_target] += bucket.gradient + bucket.optimizer
        return held

    def on(self, tier: Tier) -> int:
        return sum(nbytes for place, nbytes in self.by_target().items() if place.tier is tier)


class Training(NamedTuple):
    """What the sizes depend on besides the model."""

    config: Config
    policy: Policy
    dims: ParallelDims
    num_states: int  # Of the optimizer, for each weight.
    accumulation_steps: int


def count_states(optimizer: Optimizer | None) -> int:
    """An optimizer that we have no kernel for is taken to keep as much as Adam."""
    if optimizer is None or (rule := rule_for(optimizer)) is None:
        return 2
    return max(len(rule.state_names(group)) for group in optimizer.param_groups)


def footprint_of(blocks: Sequence[Block], groups: Mapping[Parameter, int], training: Training) -> Footprint:
    """`blocks` are those of `find_blocks`, and `groups` gives each trained parameter's optimizer group."""
    model_dtype = getattr(torch, training.config.model_dtype)
    policy = training.policy

    def dtype_of(param: Parameter) -> torch.dtype:
        return model_dtype if param.is_floating_point() and model_dtype != torch.float32 else param.dtype

    plans = with_packed(plan_buckets(blocks, groups, dtype_of, policy, training.dims.size(DATA)), blocks, policy)
    offloaded = offloaded_plans([plan for unit in plans for plan in unit], policy.offloaded_share)
    units = [
        [_bucket_bytes(plan, training, policy.state_target if id(plan) in offloaded else DEVICE) for plan in unit]
        for unit in plans
    ]
    bucketed = {param for unit in plans for plan in unit for param in plan.params}
    loose = [
        full_numel(part) * (part.dtype if is_packed(param) else dtype_of(param)).itemsize
        for block in blocks
        for param in block.params
        for part in parts_of(param)
        if part not in bucketed
    ]
    return Footprint(units, sum(loose))


def _bucket_bytes(plan: BucketPlan, training: Training, state_target: OffloadTarget) -> BucketBytes:
    policy = training.policy
    num_holders = training.dims.size(spec_of(plan.params[0]).zero_axis)
    num_ranks = shard_group_size(num_holders, policy.num_shard_groups)
    layout = FlatLayout(
        [full_shape(param) for param in plan.params], num_ranks if policy.stage else 1, plan.format.alignment
    )
    full = layout.numel * plan.dtype.itemsize
    if plan.is_sharded:
        holders = policy.node_size if policy.node_size > 1 and num_holders == training.dims.size(DATA) else num_ranks
        sizes = BucketBytes(num_ranks, num_holders, True, full, full // holders, policy.weight_target)
    else:
        sizes = BucketBytes(num_ranks, num_holders, False, full, full, DEVICE)
    if plan.role is Role.FROZEN:
        return sizes

    sent = policy.reduce_dtype(plan.dtype, num_holders)
    summed = policy.sum_dtype(plan.dtype)
    accumulates = training.accumulation_steps > 1
    kept = summed if accumulates and policy.stage >= 2 else policy.communication_dtype or plan.dtype
    sizes = sizes._replace(reduced=layout.numel * sent.itemsize, gradient=layout.shard_numel * kept.itemsize)
    if accumulates and policy.stage < 2:
        # The last backward frees these as it fills the shard, so a shard on the device adds nothing to the peak.
        is_cast = training.accumulation_steps > 2 or sent != plan.dtype
        waiting = layout.numel * (summed if is_cast else plan.dtype).itemsize
        sizes = sizes._replace(unreduced=max(waiting - sizes.gradient, 0) if state_target == DEVICE else waiting)
    if plan.role is not Role.TRAINED:
        return sizes

    dtypes = optimizer_dtypes(training.config)
    wide = torch.promote_types(plan.dtype, torch.float32)
    master = plan.dtype if plan.dtype == dtypes.master else wide
    has_master = master != plan.dtype or state_target.tier is not sizes.weight_target.tier
    state_numel, state_dtype = state_storage(layout.shard_numel, master, dtypes)
    state = state_numel * state_dtype.itemsize
    optimizer = layout.shard_numel * master.itemsize * has_master + training.num_states * state
    updated = layout.shard_numel * plan.dtype.itemsize
    return sizes._replace(updated=updated, optimizer=optimizer, state_target=state_target)
