"""Putting a model under ZeRO: buckets for its parameters, and the runtime of its stage."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import nn
from torch.nn import Parameter

from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, Tier
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.sharding.spec import spec_of
from dsbackend.zero import packed
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.bucket import Bucket, slot_of
from dsbackend.zero.gather_queue import finish_queued_gathers
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.grouping import BucketPlan, Role, plan_buckets
from dsbackend.zero.memory_layouts import MemoryLayout
from dsbackend.zero.packed_buckets import sharded_weights, with_packed
from dsbackend.zero.param_gather import ParamGathers
from dsbackend.zero.policy import Policy
from dsbackend.zero.quantized_frozen import keep_quantized
from dsbackend.zero.regroup import adopt_packed, regroup, replicate
from dsbackend.zero.replicated_runtime import ReplicatedRuntime
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.shard_groups import ShardGroups
from dsbackend.zero.stage3.hooks import ModelHooks
from dsbackend.zero.stage3.leaves import z3_leaf_module
from dsbackend.zero.stage3.residency import Unit
from dsbackend.zero.stage3.runtime import ShardedRuntime
from dsbackend.zero.stored_weights import is_stored
from dsbackend.zero.units import Block, find_blocks
from dsbackend.zero.weight_formats import is_plain, is_wrapper_subclass
from dsbackend_kernels.quantization import BLOCK

_SMALL_BUCKETS_BYTES = 32 << 20  # Many of those are in flight at once.


def retire_earlier_engines(model: nn.Module, only_if_sharded: bool) -> None:
    """A parameter is in one bucket at most. An engine that needs none can share unsharded weights with another."""
    finish_queued_gathers()
    for param in model.parameters():
        slot = slot_of(param)
        if slot and (slot.bucket.is_sharded or not only_if_sharded) and (runtime := slot.bucket.runtime()):
            runtime.close("its model has been given to `initialize` again, and belongs to the newer engine")


class RuntimeBuilder:
    """Puts a model's parameters into buckets: all of them at first, and later those that start training late.

    Note [Parameters that join late]: giving every frozen parameter a master and a gradient in advance would cost most
    of what freezing saves. So one that is unfrozen or added gets a new bucket then. If it had a bucket, the rest of
    that one moves too. The buckets that were being trained stay as they are, with their gradients, masters and state.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype_of: Callable[[Parameter], torch.dtype],
        policy: Policy,
        mesh: Mesh,
        memory: Memory,
    ) -> None:
        self.model = model
        self.policy = policy
        self._dtype_of = dtype_of
        self._mesh = mesh
        self._memory = memory
        self._tags = count(2, step=2)  # A bucket's gathers have its tag, and its reductions the next.
        self._unit_names: list[str] = []
        self._shard_groups = ShardGroups(model.parameters(), policy, mesh)

    def build(
        self, groups: Mapping[Parameter, int], accumulation: Accumulation, layouts: Sequence[MemoryLayout]
    ) -> Runtime:
        """Every rank calls it. `groups` gives each trained parameter's optimizer group.

        Parameters move one bucket at a time, so no rank ever holds all of a sharded model.
        """
        policy = self.policy
        mesh = self._mesh
        blocks = find_blocks(self.model, z3_leaf_module if policy.stage == 3 else lambda _: False)
        blocks[0].never_partitioned |= {param for layout in layouts if layout.is_shared for param in layout.strides}
        self._unit_names = [block.name for block in blocks]
        packed.prepare(self.model, mesh.device)
        for weight in (weight for block in blocks for weight in sharded_weights(block, policy)):
            packed.make_parts_parameters(weight)
        plans = plan_buckets(blocks, groups, self._dtype_of, policy, mesh.data.size)
        units = self._make_units(with_packed(plans, blocks, policy))
        buckets, gradients = _contents(units)
        bucketed = {param for bucket in buckets for param in bucket.params}
        for name, param in self.model.named_parameters():
            if packed.is_packed(param):
                adopt_packed(param, packed.parts_of(param)[0] in bucketed, mesh[spec_of(param).zero_axis], name)
            elif param not in bucketed:
                dtype = self._dtype_of(param) if is_plain(param) else param.dtype
                replicate(param, dtype, mesh[spec_of(param).zero_axis], name)

        self._size_pool(buckets, gradients)
        if policy.stage < 3:
            gathers = ParamGathers(self.model) if policy.overlaps_param_gather else None
            return ReplicatedRuntime(buckets, gradients, mesh, self._memory, accumulation, policy, gathers)
        runtime = ShardedRuntime(units, mesh, self._memory, accumulation, policy)
        runtime.attach_hooks(ModelHooks(self.model, blocks, runtime))
        return runtime

    def start_training(self, runtime: Runtime, groups: Mapping[Parameter, int]) -> list[Gradient]:
        """Every rank calls it, between passes. Returns the new gradients. See Note [Parameters that join late]."""
        self._check_joining(runtime, groups)
        joined = {slot.bucket for param in groups if (slot := slot_of(param))}
        old = [bucket for bucket in runtime.buckets if bucket in joined]
        moving = dict.fromkeys([*groups, *(param for bucket in old for param in bucket.params)])
        # What is in `grad` outside an accumulation window is left over from the time before, when no step cleared it.
        has_backward = runtime.accumulation.num_backwards > 0
        grads = {param: param.grad.clone() for param in moving if has_backward and param.grad is not None}
        runtime.prepare_to_regroup(old)

        if isinstance(runtime, ShardedRuntime):
            homes = ([p for bucket in unit.buckets if bucket in old for p in bucket.params] for unit in runtime.units)
            blocks = [Block(name, None, params) for name, params in zip(self._unit_names, homes, strict=True)]
        else:
            blocks = [replace(b, params=[p for p in b.params if p in moving]) for b in find_blocks(self.model)]
        persistent = dict.fromkeys(param for bucket in old if bucket.sharding.is_persistent for param in bucket.params)
        plans = plan_buckets(blocks, groups, self._dtype_of, self.policy, self._mesh.data.size, persistent)
        units = self._make_units(plans)
        if isinstance(runtime, ShardedRuntime):
            for unit, new in zip(runtime.units, units, strict=True):
                unit.replace_buckets(old, new)

        buckets, gradients = _contents(units)
        for param in (param for gradient in gradients for param in gradient.bucket.params if param in grads):
            param.grad = grads[param].to(param)
        runtime.replace_buckets(old, buckets, gradients)
        self._size_pool(runtime.buckets, runtime.gradients)
        return [gradient for gradient in gradients if gradient.is_trained]

    def _check_joining(self, runtime: Runtime, groups: Mapping[Parameter, int]) -> None:
        names = {param: name for name, param in self.model.named_parameters()}
        joining = [(names.get(param), group) for param, group in groups.items()]
        key = zlib.crc32(repr(joining).encode())
        call = runtime.qualified(f"the start of training for {len(groups)} more parameters (checksum {key})")
        control.checked_barrier(self._mesh.data, call, "Every rank must unfreeze and add the same parameters.")
        check_parameters(self.model, groups)
        dropped = {p for unit in runtime.units for p in unit.untrained} if isinstance(runtime, ShardedRuntime) else ()
        for param in groups:
            name = repr(names[param]) if param in names else "outside the model"
            owner = slot.bucket.runtime() if (slot := slot_of(param)) else None
            if owner is not None and owner is not runtime and not owner.is_closed:
                raise UsageError(f"Parameter {name} belongs to another engine. Destroy that one first.")
            if param in dropped and runtime.accumulation.num_backwards:
                raise UsageError(
                    f"Parameter {name} was added to the optimizer after a backward, whose gradient for it ZeRO stage 3 "
                    "has not kept. Add it after a step that updates the weights."
                )

    def _make_units(self, plans: Sequence[Sequence[BucketPlan]]) -> list[Unit]:
        policy = self.policy
        offloaded = offloaded_plans([plan for unit in plans for plan in unit], policy.offloaded_share)
        units = []
        for index, unit_plans in enumerate(plans):
            buckets, gradients, untrained = [], [], []
            for plan in unit_plans:
                bucket = self._make_bucket(plan)
                buckets.append(bucket)
                if plan.role is Role.FROZEN:
                    untrained += [param for param in plan.params if param.requires_grad]
                elif plan.role is Role.REDUCED:  # The user's own optimizer expects gradients in the parameters' dtype.
                    in_own_dtype = replace(policy, accumulation_dtype=plan.dtype)
                    gradients.append(Gradient(bucket, in_own_dtype, DEVICE, is_trained=False))
                else:
                    gradients.append(Gradient(bucket, policy, policy.state_target if id(plan) in offloaded else DEVICE))
            units.append(Unit(index, buckets, gradients, untrained))
        return units

    def _make_bucket(self, plan: BucketPlan) -> Bucket:
        sharding = self._shard_groups.sharding_of(plan)
        config = self.policy.config
        place = (sharding, self._memory, self.policy.weight_target)
        # A block with a scale of its own then holds values of one tensor only, and lies within one shard.
        alignment = BLOCK if config.zero_quantized_gradients or config.zero_quantized_nontrainable_weights else 1
        bucket = regroup(plan.params, plan.dtype, *place, plan.label, next(self._tags), plan.format, alignment)
        if config.zero_quantized_nontrainable_weights and plan.role is Role.FROZEN:
            keep_quantized(bucket)
        return bucket

    def _size_pool(self, buckets: Sequence[Bucket], gradients: Sequence[Gradient]) -> None:
        if self._memory.host_is_device:  # On a GPU, torch's caching allocator is the pool.
            self._memory.pool.limit = _working_bytes(buckets, gradients, self.policy)


def _contents(units: Sequence[Unit]) -> tuple[list[Bucket], list[Gradient]]:
    return [bucket for unit in units for bucket in unit.buckets], [each for unit in units for each in unit.gradients]


def _working_bytes(buckets: Sequence[Bucket], gradients: Sequence[Gradient], policy: Policy) -> int:
    """About what a step takes and gives back: gradient shards, cached weights, and buckets on their way."""
    shards = sum(gradient.most_shard_bytes for gradient in gradients if gradient.target.tier is Tier.DEVICE)
    sharded = [bucket.flat for bucket in buckets if bucket.is_sharded]
    cached = min(
        sum(flat.nbytes for flat in sharded), policy.cache_numel * max((f.itemsize for f in sharded), default=0)
    )
    return shards + cached + 4 * max((bucket.flat.nbytes for bucket in buckets), default=0) + _SMALL_BUCKETS_BYTES


def offloaded_plans(plans: Sequence[BucketPlan], share: float) -> set[int]:
    """The ids of the last buckets, as near to `share` of the state as whole buckets come.

    Their gradients arrive first, so their copies have all of backward to hide behind.
    """
    sizes = {id(plan): plan.numel for plan in reversed(plans) if plan.role is Role.TRAINED}
    chosen = set()
    left = share * sum(sizes.values())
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
        if param.is_meta and not is_stored(param):
            raise UsageError(
                f"Parameter {name} is on the meta device, so it has no values. To build a model that does not fit, "
                "use deepspeed.zero.Init. For a transformers model, set dsbackend.pretrained_path to its folder."
            )
        if groups and param.requires_grad and is_wrapper_subclass(param):
            raise UnsupportedError(
                f"Parameter {name} is a {type(param).__name__}, a tensor subclass that dsbackend cannot train. Freeze "
                "it, or give the layer a plain weight."
            )
        if param in groups and not is_plain(param):
            raise UnsupportedError(f"Parameter {name} is {param.dtype} or quantized, and cannot be trained.")
