"""Norms for hand-written tensor-parallel models. Where ranks share a token's features, they exchange its statistics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.linear import as_matrix
from dsbackend.parallel.tensor.layers import ParallelLayer
from dsbackend.sharding.layout import part_sizes
from dsbackend_kernels.operators import widened


class ParallelLayerNorm(ParallelLayer):
    """`nn.LayerNorm` over the features of the hidden states, in whatever layout the other layers leave them.

    Args:
        num_features: The size of the full hidden states.
        eps: As in torch.
        bias: Whether the layer has a bias.
        sequence_dim: The dimension along which the hidden states are sharded, as given to the other layers.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self, num_features: int, eps: float = 1e-5, bias: bool = True, *, sequence_dim: int | None = None
    ) -> None:
        super().__init__(sequence_dim)
        self.num_features, self.eps = num_features, eps
        spec = self.grid.hidden_spec(num_features, sequence_dim)
        self._register_shard("weight", torch.ones(num_features), spec)
        self._register_shard("bias", torch.zeros(num_features) if bias else None, spec)

    def forward(self, x: Tensor) -> Tensor:
        if (group := self.grid.columns.group) is None:
            return F.layer_norm(x, (self.num_features,), self.weight, self.bias, self.eps)
        return _sharded_norm(x, self.weight, self.bias, group, self.num_features, self.eps, True)


class ParallelRMSNorm(ParallelLayer):
    """`nn.RMSNorm` over the features of the hidden states, in whatever layout the other layers leave them.

    Args:
        num_features: The size of the full hidden states.
        eps: What is added to the mean square.
        sequence_dim: The dimension along which the hidden states are sharded, as given to the other layers.
    """

    weight: nn.Parameter

    def __init__(self, num_features: int, eps: float = 1e-6, *, sequence_dim: int | None = None) -> None:
        super().__init__(sequence_dim)
        self.num_features, self.eps = num_features, eps
        self._register_shard("weight", torch.ones(num_features), self.grid.hidden_spec(num_features, sequence_dim))

    def forward(self, x: Tensor) -> Tensor:
        if (group := self.grid.columns.group) is None:
            return F.rms_norm(x, (self.num_features,), self.weight, self.eps)
        return _sharded_norm(x, self.weight, None, group, self.num_features, self.eps, False)


@compiler_disabled
def _sharded_norm(*args: Any) -> Tensor:
    """The compiler would trace into the group's own code. See Note [Compiling collectives]."""
    return _ShardedNorm.apply(*args)


class _ShardedNorm(torch.autograd.Function):
    """It computes in fp32, saves only its input and two numbers a token, and has one collective in each direction."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, width: int, eps: float, centers: bool
    ) -> Tensor:
        wide = widened(x)
        # The ranks' variances are combined, because a mean of squares less a squared mean would lose digits.
        own = torch.stack(torch.var_mean(wide, -1, correction=0, keepdim=True))
        by_rank = zip(part_sizes(width, group.size), collectives.all_gather(own[None], 0, group), strict=True)
        parts = [(size / width, variance, mean) for size, (variance, mean) in by_rank]
        center = sum(share * mean for share, _, mean in parts) if centers else torch.zeros_like(own[0])
        spread = sum(share * (variance + (mean - center).square()) for share, variance, mean in parts)
        scale = torch.rsqrt(torch.as_tensor(spread) + eps)
        ctx.save_for_backward(x, weight, center, scale)
        ctx.settings = (group, width, centers)
        output = (wide - center) * scale * weight
        return (output if bias is None else output + bias).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, center, scale = ctx.saved_tensors
        group, width, centers = ctx.settings
        grad = grad.to(scale.dtype)
        normal = (x - center) * scale
        grad_normal = grad * weight
        sums = torch.stack([grad_normal.sum(-1, keepdim=True), (grad_normal * normal).sum(-1, keepdim=True)])
        pending = collectives.start_all_reduce(sums, group)
        grad_weight = as_matrix(grad * normal).sum(0) if ctx.needs_input_grad[1] else None
        grad_bias = as_matrix(grad).sum(0) if ctx.needs_input_grad[2] else None
        mean, projection = pending.wait() / width
        grad_x = (grad_normal - normal * projection - (mean if centers else 0)) * scale
        return grad_x, grad_weight, grad_bias, None, None, None, None
