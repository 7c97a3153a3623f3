"""ZeRO's settings, and which groups of ranks shard which state at each stage."""

from dataclasses import dataclass, field
from math import prod

import torch

from dsbackend.config.root import Config
from dsbackend.config.zero import ZeroOptimization
from dsbackend.device.targets import DEVICE, OffloadTarget, target_of
from dsbackend.distributed.group import Group
from dsbackend.sharding.degrees import check_node_size, count_shard_groups


@dataclass(frozen=True)
class Sharding:
    """The groups over which one bucket is sharded and replicated.

    stage 0        `replicas` only
    stages 1, 2    `replicas`, which split the state
    stage 3        `weights` only
    hpZ            `weights` within a node, and `replicas`, which split the state, across nodes

    With `mics_shard_size` those groups lie within one shard group, and `copies` joins the shard groups.
    """

    weights: Group | None = None  # Each of these ranks holds one part of the weights.
    replicas: Group | None = None  # These ranks hold the same part of them.
    splits_state: bool = True  # Whether the replicas shard that part's reduced gradient and optimizer state.
    is_persistent: bool = False  # Whether these are stage 3's small parameters, which are stored as at stage 2.
    copies: Group | None = None  # These ranks hold the same shards of everything. See Note [Shard groups].

    @property
    def groups(self) -> list[Group]:
        """Together they span the ranks that hold the bucket. The innermost comes first."""
        return [group for group in (self.weights, self.replicas, self.copies) if group]

    @property
    def num_copies(self) -> int:
        return self.copies.size if self.copies else 1

    @property
    def state_parts(self) -> int:
        """How many shards of the state lie in one part of the weights."""
        return self.replicas.size if self.replicas and self.splits_state else 1

    @property
    def num_ranks(self) -> int:
        """How many ranks add to a gradient in one reduction."""
        return prod(group.size for group in (self.weights, self.replicas) if group)

    @property
    def num_shards(self) -> int:
        return self.state_parts * (self.weights.size if self.weights else 1)

    @property
    def shard_index(self) -> int:
        within = self.replicas.rank if self.replicas and self.splits_state else 0
        return within + self.state_parts * (self.weights.rank if self.weights else 0)


@dataclass(frozen=True)
class Policy:
    """The config's choices, as ZeRO needs them."""

    stage: int
    gradient_scale: float  # What the sum of the ranks' gradients is multiplied by.
    communication_dtype: torch.dtype | None = None  # If None, `reduce_dtype` chooses.
    accumulation_dtype: torch.dtype | None = None  # If None, `sum_dtype` chooses.
    weight_target: OffloadTarget = DEVICE
    state_target: OffloadTarget = DEVICE
    offloaded_share: float = 1.0  # The share of the optimizer state that goes to `state_target`.
    num_shard_groups: int = 1  # Each of them holds all of the state.
    node_size: int = 1  # Above 1, weights are sharded within runs of this many ranks.
    reduce_numel: int = 500_000_000  # It bounds what is being reduced, and how many small units go together.
    prefetch_numel: int = 50_000_000
    cache_numel: int = 0  # Units stay gathered after their use, up to this total.
    overlaps_param_gather: bool = False  # It counts only below stage 3.
    overlaps_host_update: bool = False
    config: ZeroOptimization = field(default_factory=ZeroOptimization)  # Formats and reducers read their keys here.

    def reduce_dtype(self, param_dtype: torch.dtype, num_ranks: int) -> torch.dtype:
        """The dtype in which gradients travel.

        A ring rounds the sum at every hop, so its error grows with the ranks. The parameter's dtype keeps it under 1%
        on up to 16 ranks in bf16, and 128 in fp16. More ranks reduce in fp32.
        """
        if self.communication_dtype:
            return self.communication_dtype
        is_accurate = num_ranks * torch.finfo(param_dtype).eps <= 1 / 8
        return param_dtype if is_accurate else torch.promote_types(param_dtype, torch.float32)

    def sum_dtype(self, param_dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the gradients of several micro-batches are added up."""
        return self.accumulation_dtype or torch.promote_types(param_dtype, torch.float32)


@dataclass(frozen=True)
class OptimizerDtypes:
    """None stands for fp32, or the parameter's dtype if that is wider."""

    master: torch.dtype | None = None
    state: torch.dtype | None = None
    quantizes_state: bool = False  # Whether Adam's moments are kept in 8 bits, whatever `state` says.


def zero_policy(config: Config, num_data_ranks: int, gradient_divisor: int | None = None) -> Policy:
    """Gradients are averaged over the data-parallel ranks, unless some of those share samples and so add up."""
    zero = config.zero_optimization
    return Policy(
        stage=zero.stage,
        gradient_scale=1.0 if config.gradient_allreduce_op == "sum" else 1 / (gradient_divisor or num_data_ranks),
        communication_dtype=dtype_named(config.communication_data_type),
        accumulation_dtype=dtype_named(config.data_types.grad_accum_dtype) or optimizer_dtypes(config).master,
        weight_target=target_of(zero.offload_param, "offload_param", config) if zero.stage == 3 else DEVICE,
        state_target=target_of(zero.offload_optimizer, "offload_optimizer", config),
        offloaded_share=zero.offload_optimizer.ratio,
        num_shard_groups=count_shard_groups(config, num_data_ranks),
        node_size=check_node_size(config, num_data_ranks),
        reduce_numel=zero.reduce_bucket_size,
        prefetch_numel=zero.stage3_prefetch_bucket_size,
        # Between a unit's forward and its backward, the units after it run twice.
        cache_numel=min(zero.stage3_max_live_parameters, zero.stage3_max_reuse_distance // 2),
        overlaps_param_gather=config.dsbackend.overlap_param_gather or config.dsbackend.overlap_host_update,
        overlaps_host_update=config.dsbackend.overlap_host_update,
        config=zero,
    )


def optimizer_dtypes(config: Config) -> OptimizerDtypes:
    master = state = None
    if config.fp16.enabled and config.fp16.fp16_master_weights_and_grads:
        master = torch.float16
    elif config.bf16.enabled and config.bf16.bf16_master_weights_and_grads:
        master = torch.bfloat16
        state = torch.bfloat16 if config.bf16.bf16_optimizer_states else None
    return OptimizerDtypes(master, state, quantizes_state=config.dsbackend.optimizer_state == "8bit")


def dtype_named(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None
