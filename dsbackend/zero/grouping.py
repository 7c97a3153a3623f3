"""Which parameters share a bucket. It reads only shapes and flags, so it also works on the meta device."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import torch
from torch.nn import Parameter

from dsbackend.device.targets import Tier
from dsbackend.sharding.runs import bounded_runs
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.attributes import full_numel, full_shape
from dsbackend.zero.policy import Policy
from dsbackend.zero.registry import format_of
from dsbackend.zero.units import LARGE_NUMEL, Block
from dsbackend.zero.weight_formats import PLAIN, WeightFormat

# State on disk comes into memory a bucket's shard at a time, so that shard is kept small.
_MAX_DISK_SHARD_NUMEL = 16_000_000
# A block's persistent parameters are worth a reduction of their own from here on. Its norms and biases alone are not.
_MIN_OWN_BUCKET_NUMEL = 100_000


class Role(Enum):
    TRAINED = auto()
    REDUCED = auto()  # At stage 0, in no optimizer of ours: the gradient is averaged for user code.
    FROZEN = auto()


class BucketPlan(NamedTuple):
    params: list[Parameter]  # In the order of their optimizer groups.
    dtype: torch.dtype
    role: Role
    is_sharded: bool
    label: str
    format: WeightFormat
    is_persistent: bool

    @property
    def numel(self) -> int:
        return sum(map(full_numel, self.params))


def plan_buckets(
    blocks: Sequence[Block],
    groups: Mapping[Parameter, int],
    dtype_of: Callable[[Parameter], torch.dtype],
    policy: Policy,
    num_ranks: int,
    persistent: Collection[Parameter] | None = None,
) -> list[list[BucketPlan]]:
    """The buckets of each unit; the root's come first. `groups` gives each trained parameter's optimizer group.

    Below stage 3 frozen parameters are in no bucket, and small blocks are joined, since nothing gathers them. Stage
    3's `persistent` parameters are chosen by their sizes, unless they are given.
    """
    in_model = {param for block in blocks for param in block.params}
    outside = [param for param in groups if param not in in_model]  # Such as a loss's own temperature.
    if persistent is None:
        persistent = _persistent(blocks, policy) if policy.stage == 3 else {}
    in_blocks = _kept_in_blocks(blocks[1:], {param for param in persistent if param in groups}, policy)
    in_root = dict.fromkeys(param for param in persistent if param not in in_blocks)
    root = Block(blocks[0].name, None, list(dict.fromkeys([*blocks[0].params, *in_root, *outside])))
    uses_disk = Tier.DISK in (policy.weight_target.tier, policy.state_target.tier)
    max_numel = _MAX_DISK_SHARD_NUMEL * num_ranks if uses_disk else None

    def role_of(param: Parameter) -> Role:
        if param in groups:
            return Role.TRAINED
        # As in DeepSpeed, stage 0 clips and clears all of the model's gradients, unless they have a loss scale.
        is_reduced = groups and policy.stage == 0 and param.requires_grad and dtype_of(param) != torch.float16
        return Role.REDUCED if is_reduced else Role.FROZEN

    def is_bucketed(param: Parameter) -> bool:
        return format_of(param, policy.config) is not None and (policy.stage == 3 or role_of(param) is not Role.FROZEN)

    def plan(block: Block) -> Iterator[BucketPlan]:
        kinds = defaultdict(list)
        for param in sorted(filter(is_bucketed, block.params), key=lambda param: groups.get(param, 0)):
            # Alone in its bucket, a large embedding or stack of experts has its gradient sent without a copy.
            is_separable = block is root or bool(spec_of(param).expert_axis and spec_of(param).shards)
            alone = id(param) if is_separable and full_numel(param) >= LARGE_NUMEL else None
            is_sharded = policy.stage == 3 and param in in_model and param not in persistent
            weight_format = format_of(param, policy.config) or PLAIN
            dtype = weight_format.storage_dtype(param, dtype_of(param))
            kinds[
                dtype, role_of(param), is_sharded, weight_format, param in persistent, spec_of(param).bucket_key, alone
            ].append(param)
        for (dtype, role, is_sharded, weight_format, is_persistent, *_), params in kinds.items():
            for run in bounded_runs(params, full_numel, max_numel):
                yield BucketPlan(run, dtype, role, is_sharded, block.name, weight_format, is_persistent)

    if policy.stage == 3:
        others = [replace(block, params=[p for p in block.params if p not in in_root]) for block in blocks[1:]]
    else:
        others = _join(blocks[1:], is_bucketed, min(LARGE_NUMEL, policy.reduce_numel))
    return [list(plan(block)) for block in (root, *others)]


def _persistent(blocks: Sequence[Block], policy: Policy) -> dict[Parameter, None]:
    """The parameters that stage 3 never partitions, in order."""
    persistent: dict[Parameter, None] = {}
    room = policy.config.stage3_model_persistence_threshold
    for param in (param for block in blocks for param in block.params):
        if param in blocks[0].never_partitioned:
            persistent[param] = None
        elif (numel := _even_numel(param)) <= min(policy.config.stage3_param_persistence_threshold, room):
            persistent[param] = None
            room -= numel
    return persistent


def _kept_in_blocks(blocks: Sequence[Block], trained: Collection[Parameter], policy: Policy) -> set[Parameter]:
    """Which of the trained persistent parameters are reduced with their blocks, beside the rest of backward.

    As a rule they all join the root, and share one reduction at its end. But LoRA's may be too many for one bucket.
    """
    if sum(map(_even_numel, trained)) <= policy.reduce_numel:
        return set()
    own = ([param for param in block.params if param in trained] for block in blocks)
    return {param for params in own if sum(map(_even_numel, params)) >= _MIN_OWN_BUCKET_NUMEL for param in params}


def _join(blocks: Sequence[Block], counts: Callable[[Parameter], bool], numel: int) -> list[Block]:
    """Join neighbours for as long as they stay within `numel`."""
    runs = bounded_runs(blocks, lambda block: sum(map(_even_numel, filter(counts, block.params))), numel)
    names = [run[0].name if len(run) == 1 else f"{run[0].name} to {run[-1].name}" for run in runs]
    return [
        Block(name, None, [p for block in run for p in block.params]) for name, run in zip(names, runs, strict=True)
    ]


def _even_numel(param: Parameter) -> int:
    """A size on which the tensor-parallel ranks agree. Their shards may differ by a row; their buckets must not."""
    return prod(spec_of(param).global_shape or full_shape(param))
