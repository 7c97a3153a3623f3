"""The gate: which experts each token goes to, and with what weight. Its memory is tokens x experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.errors import ConfigError

_JITTER = 1e-2


class Routing(NamedTuple):
    experts: Tensor  # (tokens, k)
    is_kept: Tensor  # (tokens, k); false where the expert is full or the token is unused.
    weights: Tensor  # (tokens, k)
    balance_loss: Tensor
    counts: Tensor  # (experts,), before any token is dropped.


class TopKGate(nn.Module):
    """As in DeepSpeed, a `k` of 1, of 2 and of more differ in which tokens are dropped and whether weights sum to 1."""

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        k: int,
        capacity_factor: float,
        eval_capacity_factor: float,
        min_capacity: int,
        noisy_gate_policy: str | None,
        drop_tokens: bool,
        use_rts: bool,
        top2_2nd_expert_sampling: bool,
    ) -> None:
        super().__init__()
        if not isinstance(k, int) or not 1 <= k <= num_experts:
            raise ConfigError(f"k is {k!r}. It should be a whole number from 1 to num_experts, {num_experts}.")
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ConfigError(f'noisy_gate_policy is {noisy_gate_policy!r}. It should be "Jitter", "RSample" or None.')
        if not (capacity_factor >= 0 and eval_capacity_factor >= 0 and min_capacity >= 0):
            raise ConfigError(
                f"capacity_factor is {capacity_factor}, eval_capacity_factor {eval_capacity_factor} and min_capacity "
                f"{min_capacity}. None of them can be negative; for no limit, pass drop_tokens=False."
            )
        self.wg = nn.Linear(model_dim, num_experts, bias=False)
        self.k = k
        self.noisy_gate_policy = noisy_gate_policy
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.min_capacity = min_capacity
        self.drop_tokens = drop_tokens
        self.use_rts = use_rts
        self.top2_2nd_expert_sampling = top2_2nd_expert_sampling

    def forward(self, tokens: Tensor, used_token: Tensor | None = None) -> Routing:
        tokens = tokens.float()
        if self.noisy_gate_policy == "Jitter" and self.training:
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - _JITTER, 1 + _JITTER)
        logits = F.linear(tokens, self.wg.weight.float())
        probabilities = logits.softmax(1)
        is_noisy = self.noisy_gate_policy == "RSample" and self.training
        scores = logits.detach() + _gumbel_like(logits) if is_noisy else probabilities.detach()
        is_used = None if used_token is None else used_token.reshape(-1, 1) != 0
        if self.k == 2:
            return self._top_2(logits, probabilities, scores, is_used)
        return (self._top_1 if self.k == 1 else self._top_k)(probabilities, scores, is_used)

    def _top_1(self, probabilities: Tensor, scores: Tensor, is_used: Tensor | None) -> Routing:
        experts = scores.argmax(1, keepdim=True)
        kept = chosen = _one_hot(experts, scores, is_used)
        if self.drop_tokens:
            priorities = chosen * torch.rand(chosen.shape, device=chosen.device) if self.use_rts else chosen
            kept = chosen * self._best_for_each_expert(priorities)
        is_kept = kept.gather(1, experts).bool()
        weights = probabilities.gather(1, experts)
        return Routing(experts, is_kept, weights, _balance_loss(probabilities, chosen), chosen.sum(0))

    def _top_2(self, logits: Tensor, probabilities: Tensor, scores: Tensor, is_used: Tensor | None) -> Routing:
        first = scores.argmax(1, keepdim=True)
        scores = logits.detach() + _gumbel_like(logits) if self.top2_2nd_expert_sampling else logits.detach()
        second = scores.scatter(1, first, -torch.inf).argmax(1, keepdim=True)
        experts = torch.cat([first, second], 1)
        # All first choices queue before any second choice.
        in_turn = experts.T.reshape(-1, 1)
        chosen = _one_hot(in_turn, logits, None if is_used is None else is_used.repeat(2, 1))
        is_kept = torch.ones_like(experts, dtype=torch.bool)
        if self.drop_tokens:
            is_kept = self._capacity(logits) >= chosen.cumsum(0).gather(1, in_turn).view(2, len(logits)).T
        if is_used is not None:
            is_kept = is_kept & is_used
        loss = _balance_loss(probabilities, chosen[: len(logits)])
        return Routing(experts, is_kept, _normalised(probabilities, experts, is_kept), loss, chosen.sum(0))

    def _top_k(self, probabilities: Tensor, scores: Tensor, is_used: Tensor | None) -> Routing:
        experts = scores.topk(self.k, 1).indices
        kept = chosen = _one_hot(experts, scores, is_used)
        if self.drop_tokens:
            kept = chosen * self._best_for_each_expert(probabilities.detach() * chosen)
        is_kept = kept.gather(1, experts).bool()
        loss = _balance_loss(probabilities, chosen) / self.k
        return Routing(experts, is_kept, _normalised(probabilities, experts, is_kept), loss, chosen.sum(0))

    def _capacity(self, scores: Tensor) -> int:
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        num_tokens, num_experts = scores.shape
        # In fp32, which decides the rounding when the product is very near an integer.
        share = num_tokens / num_experts * torch.tensor(factor * self.k, dtype=torch.float32, device="cpu")
        return max(int(share.ceil().clamp(max=self.k * num_tokens)), self.min_capacity)

    def _best_for_each_expert(self, priorities: Tensor) -> Tensor:
        best = priorities.topk(min(self._capacity(priorities), len(priorities)), 0, sorted=False).indices
        return torch.zeros_like(priorities, dtype=torch.bool).scatter_(0, best, True)


def _one_hot(experts: Tensor, scores: Tensor, is_used: Tensor | None) -> Tensor:
    """An unused token chooses no expert, so it takes no capacity and adds to no expert's load."""
    chosen = experts.new_zeros(len(experts), scores.shape[1]).scatter_(1, experts, 1)
    return chosen if is_used is None else chosen * is_used


def _gumbel_like(logits: Tensor) -> Tensor:
    zero = torch.zeros((), device=logits.device)
    return torch.distributions.Gumbel(zero, zero + 1, validate_args=False).sample(logits.shape)


def _normalised(probabilities: Tensor, experts: Tensor, is_kept: Tensor) -> Tensor:
    weights = probabilities.gather(1, experts) * is_kept
    return weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)


def _balance_loss(probabilities: Tensor, chosen: Tensor) -> Tensor:
    """The number of experts times the sum over them of (mean probability x share of the tokens)."""
    num_tokens, num_experts = probabilities.shape
    return (probabilities.sum(0, dtype=torch.float32) * chosen.sum(0)).sum() * (num_experts / max(num_tokens, 1) ** 2)
