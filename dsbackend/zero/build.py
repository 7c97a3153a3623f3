"""Putting a model under ZeRO: buckets for its parameters, and the runtime of its stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import nn
from torch.nn import Parameter

from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, Tier
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.sharding.dims import DATA, SubAxis
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.bucket import Bucket, slot_of
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.grouping import BucketPlan, Role, plan_buckets
from dsbackend.zero.memory_layouts import MemoryLayout
from dsbackend.zero.policy import Policy, Sharding
from dsbackend.zero.regroup import regroup, replicate
from dsbackend.zero.replicated_runtime import ReplicatedRuntime
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.stage3.hooks import ModelHooks
from dsbackend.zero.stage3.leaves import z3_leaf_module
from dsbackend.zero.stage3.residency import Unit
from dsbackend.zero.stage3.runtime import ShardedRuntime
from dsbackend.zero.units import find_blocks
from dsbackend.zero.weight_formats import is_plain, is_wrapper_subclass

_SMALL_BUCKETS_BYTES = 32 << 20  # Many of those are in flight at once.


def retire_earlier_engines(model: nn.Module, only_if_sharded: bool) -> None:
    """A parameter has one home. An engine that needs no buckets can share whole weights with an earlier one."""
    for param in model.parameters():
        slot = slot_of(param)
        if slot and (slot.bucket.is_sharded or not only_if_sharded) and (runtime := slot.bucket.runtime()):
            runtime.close("its model has been given to `initialize` again, and belongs to the newer engine")


def build_runtime(
    model: nn.Module,
    groups: Mapping[Parameter, int],
    dtype_of: Callable[[Parameter], torch.dtype],
    policy: Policy,
    mesh: Mesh,
    memory: Memory,
    accumulation: Accumulation,
    layouts: Sequence[MemoryLayout],
) -> Runtime:
    """Every rank calls it. `groups` gives each trained parameter's optimizer group.

    Parameters move one bucket at a time, so a model that is sharded is never whole.
    """
    blocks = find_blocks(model, z3_leaf_module if policy.stage == 3 else lambda _: False)
    blocks[0].never_partitioned |= {param for layout in layouts if layout.is_shared for param in layout.strides}
    plans = plan_buckets(blocks, groups, dtype_of, policy, mesh.data.size)
    node = SubAxis(DATA, policy.node_size)
    node_groups = (mesh[node], mesh[node.outer]) if 1 < policy.node_size < mesh.data.size else None
    offloaded = offloaded_plans([plan for unit in plans for plan in unit], policy.offloaded_share)
    tags = count(2, step=2)  # A bucket's gathers have its tag, and its reductions the next.

    units = []
    for index, unit_plans in enumerate(plans):
        buckets, gradients, untrained = [], [], []
        for plan in unit_plans:
            sharding = _sharding(plan, policy, mesh, node_groups)
            bucket = regroup(
                plan.params, plan.dtype, sharding, memory, policy.weight_target, plan.label, next(tags), plan.format
            )
            buckets.append(bucket)
            if plan.role is Role.FROZEN:
                untrained += [param for param in plan.params if param.requires_grad]
            elif plan.role is Role.REDUCED:  # The program's own optimizer expects gradients in the parameters' dtype.
                gradients.append(Gradient(bucket, replace(policy, accumulation_dtype=plan.dtype), DEVICE, False))
            else:
                gradients.append(Gradient(bucket, policy, policy.state_target if id(plan) in offloaded else DEVICE))
        units.append(Unit(index, buckets, gradients, untrained))

    all_buckets: list[Bucket] = [bucket for unit in units for bucket in unit.buckets]
    bucketed = {param for bucket in all_buckets for param in bucket.params}
    for name, param in model.named_parameters():
        if param not in bucketed:
            dtype = dtype_of(param) if is_plain(param) else param.dtype
            replicate(param, dtype, mesh[spec_of(param).zero_axis], name)

    all_gradients = [gradient for unit in units for gradient in unit.gradients]
    if memory.host_is_device:  # On a GPU, torch's caching allocator is the pool.
        memory.pool.limit = _working_bytes(all_buckets, all_gradients, policy)
    if policy.stage < 3:
        return ReplicatedRuntime(all_buckets, all_gradients, mesh, memory, accumulation, policy.stage)
    runtime = ShardedRuntime(units, mesh, memory, accumulation, policy)
    runtime.attach_hooks(ModelHooks(model, blocks, runtime))
    return runtime


def _working_bytes(buckets: Sequence[Bucket], gradients: Sequence[Gradient], policy: Policy) -> int:
    """About what a step takes and gives back: gradient shards, cached weights, and buckets on their way."""
    shards = sum(gradient.most_shard_bytes for gradient in gradients if gradient.target.tier is Tier.DEVICE)
    sharded = [bucket.flat for bucket in buckets if bucket.is_sharded]
    cached = min(
        sum(flat.nbytes for flat in sharded), policy.cache_numel * max((f.itemsize for f in sharded), default=0)
    )
    return shards + cached + 4 * max((bucket.flat.nbytes for bucket in buckets), default=0) + _SMALL_BUCKETS_BYTES


def _sharding(plan: BucketPlan, policy: Policy, mesh: Mesh, node_groups: tuple[Group, Group] | None) -> Sharding:
    holders = mesh[spec_of(plan.params[0]).zero_axis]
    if not plan.is_sharded:
        return Sharding(replicas=holders, splits_state=policy.stage > 0, is_persistent=plan.is_persistent)
    if node_groups and holders.global_ranks == mesh.data.global_ranks:
        return Sharding(*node_groups)
    return Sharding(weights=holders)


def offloaded_plans(plans: Sequence[BucketPlan], share: float) -> set[int]:
    """The ids of the last buckets, as near to `share` of the state as whole buckets come.

    Their gradients arrive first, so their copies have all of backward to hide behind.
    """
    sizes = {id(plan): plan.numel for plan in reversed(plans) if plan.role is Role.TRAINED}
    chosen, left = set(), share * sum(sizes.values())
    for key, size in sizes.items():
        if share == 1 or size <= 2 * left:
            chosen.add(key)
            left -= size
    return chosen


def check_parameters(model: nn.Module, groups: Mapping[Parameter, int]) -> None:
    """Refuse parameters that have no values, or that are to be trained and cannot be."""
    names: dict[Parameter, str] = dict.fromkeys(groups, "outside the model")
    names |= {param: repr(name) for name, param in model.named_parameters()}
    for param, name in names.items():
        if isinstance(param, nn.UninitializedParameter):
            raise UsageError(f"Parameter {name} belongs to a lazy module. Run the model once before `initialize`.")
        if param.is_meta:
            raise UsageError(
                f"Parameter {name} is on the meta device, so it has no values. To build a model that does not fit, "
                "use deepspeed.zero.Init."
            )
        if groups and param.requires_grad and is_wrapper_subclass(param):
            raise UnsupportedError(
                f"Parameter {name} is a {type(param).__name__}, a tensor subclass that dsbackend cannot train. Freeze "
                "it, or give the layer a plain weight: with torchao's FP8, turn enable_fsdp_float8_all_gather off."
            )
        if param in groups and not is_plain(param):
            raise UnsupportedError(f"Parameter {name} is {param.dtype} or quantized, and cannot be trained.")
