"""The buckets of a frozen 4-bit base at stage 3. See Note [Parts of a 4-bit weight]."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter

from dsbackend.sharding.spec import spec_of
from dsbackend.zero.grouping import BucketPlan, Role
from dsbackend.zero.packed import is_packed, num_weights, parts_of
from dsbackend.zero.policy import Policy
from dsbackend.zero.units import Block
from dsbackend.zero.weight_formats import WeightFormat

PACKED = WeightFormat()  # Gathered as they are stored. It is not PLAIN, so that nothing takes them for numbers.


def sharded_weights(block: Block, policy: Policy) -> list[Parameter]:
    """The 4-bit weights of a block that are sharded.

    The default persistence threshold is for norms and biases, which programs use between steps. So only one that the
    config gives keeps packed weights whole.
    """
    if policy.stage < 3:
        return []
    is_given = "stage3_param_persistence_threshold" in policy.config.model_fields_set
    threshold = policy.config.stage3_param_persistence_threshold if is_given else 0
    return [param for param in block.params if is_packed(param) and num_weights(param) > threshold]


def with_packed(plans: Sequence[list[BucketPlan]], blocks: Sequence[Block], policy: Policy) -> list[list[BucketPlan]]:
    """What `plan_buckets` made of these blocks, and for each block a bucket for each dtype among the parts."""
    if policy.stage < 3:
        return list(plans)
    return [[*own, *_plan(block, policy)] for own, block in zip(plans, blocks, strict=True)]


def _plan(block: Block, policy: Policy) -> list[BucketPlan]:
    kinds: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)
    for param in sharded_weights(block, policy):
        for part in parts_of(param):
            kinds[part.dtype, spec_of(param).bucket_key].append(part)
    return [
        BucketPlan(parts, parts[0].dtype, Role.FROZEN, True, block.name, PACKED, False)  # type: ignore[arg-type]
        for parts in kinds.values()
    ]
