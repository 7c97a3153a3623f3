"""The MoE layer. Its submodules have DeepSpeed's names, so state dicts and checkpoints carry over."""

import copy
from contextlib import nullcontext
from functools import partial

from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel.moe.batch import Batch
from dsbackend.parallel.moe.dispatch import Dispatcher, Routes
from dsbackend.parallel.moe.gate import TopKGate
from dsbackend.parallel.tensor.randomness import independent_randomness
from dsbackend.patching.megatron import SHARD_ATTRIBUTES
from dsbackend.sharding.dims import check_degree
from dsbackend.zero.gathered import GatheredParameters


class MoE(nn.Module):
    """A mixture of experts that sends each token to `k` of them. `initialize` gives the layer its groups.

    `forward` returns the output, the auxiliary loss to add to the job's own, and how many tokens chose each expert.

    Args:
        hidden_size: The size of a token's input and output.
        expert: The module of which every expert starts as a copy.
        num_experts: The number of experts on all ranks together.
        ep_size: The number of ranks over which they are spread.
        k: The number of experts for each token.
        capacity_factor: An expert takes at most this many times its even share of the tokens, in training.
        eval_capacity_factor: The same in eval mode.
        min_capacity: An expert's capacity is never lower.
        use_residual: Whether every token also passes through a dense copy of `expert`.
        noisy_gate_policy: "Jitter" scales the gate's input at random, and "RSample" samples the choice of experts.
        drop_tokens: If False, capacity is unlimited.
        use_rts: With `k` of 1, whether a full expert drops tokens at random.
        use_tutel: Not needed, because there is one way to dispatch.
        enable_expert_tensor_parallelism: Whether `expert` does tensor parallelism of its own.
        top2_2nd_expert_sampling: With `k` of 2, whether the second expert is sampled.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(num_experts, int) or num_experts < 1:
            raise ConfigError(f"num_experts is {num_experts!r}. It should be a whole number, 1 or more.")
        check_degree("ep_size", ep_size, num_experts, "experts")
        self.num_experts = num_experts
        self.ep_size = ep_size
        self.num_local_experts = num_experts // ep_size
        self.use_residual = use_residual
        self.enable_expert_tensor_parallelism = enable_expert_tensor_parallelism
        self.expert_group_name = f"ep_size_{ep_size}"
        capacity = (capacity_factor, eval_capacity_factor, min_capacity)
        gate = TopKGate(
            hidden_size, num_experts, k, *capacity, noisy_gate_policy, drop_tokens, use_rts, top2_2nd_expert_sampling
        )
        experts = Experts(expert, self.num_local_experts, self.expert_group_name)
        self.deepspeed_moe = MOELayer(gate, experts, ep_size)
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        output, balance_loss, counts = self.deepspeed_moe(hidden_states, used_token)
        if self.use_residual:
            mix = self.coefficient(hidden_states).softmax(-1)
            output = output * mix[..., :1] + _without_bias_term(self.mlp(hidden_states)) * mix[..., 1:]
        return output, balance_loss, counts


class Experts(nn.Module):
    """This rank's experts. They start as equal copies."""

    def __init__(self, expert: nn.Module, num_local_experts: int, expert_group_name: str) -> None:
        super().__init__()
        with GatheredParameters(expert.parameters()):  # Under zero.Init each rank needs full copies of its own.
            self.deepspeed_experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(num_local_experts))
        self.num_local_experts = num_local_experts
        for replica in self.deepspeed_experts:
            for param, original in zip(replica.parameters(), expert.parameters(), strict=True):
                # A deep copy of a parameter drops its attributes.
                kept = {name: value for name, value in vars(original).items() if name in SHARD_ATTRIBUTES}
                vars(param).update(kept, allreduce=False, group_name=expert_group_name)


class MOELayer(nn.Module):
    """The gate and the experts. `l_aux` and `exp_counts` hold the last call's results."""

    def __init__(self, gate: TopKGate, experts: Experts, ep_size: int) -> None:
        super().__init__()
        self.gate = gate
        self.experts = experts
        self.ep_size = ep_size
        self.dispatcher = Dispatcher(experts.num_local_experts * ep_size)
        self.unlike_ranks: Group | None = None  # Tensor-parallel ranks whose experts get different tokens.

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        if self.dispatcher.num_ranks != self.ep_size:
            raise UsageError(f"This MoE layer has ep_size {self.ep_size}, so it runs only after `initialize`.")
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        routing = self.gate(tokens, used_token)
        routes = Routes(routing.experts, routing.is_kept, routing.weights)
        experts = [partial(_run, expert) for expert in self.experts.deepspeed_experts]
        # An expert's dropout draws by its number of tokens, which must not move the stream that those ranks share.
        with independent_randomness(self.unlike_ranks) if self.unlike_ranks else nullcontext():
            output = self.dispatcher(tokens, routes, experts, self.training)
        self.l_aux = routing.balance_loss
        self.exp_counts = routing.counts
        return output.view(*hidden_states.shape[:-1], output.shape[1]), routing.balance_loss, routing.counts


def _run(expert: nn.Module, rows: Tensor, _batch: Batch) -> Tensor:
    # Experts that were written for DeepSpeed may count on its four dimensions.
    return _without_bias_term(expert(rows[None, None])).flatten(0, -2)


def _without_bias_term(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Megatron's MLP returns its bias apart, and DeepSpeed leaves that out."""
    return output[0] if isinstance(output, tuple) else output
