"""The forward of transformers' stacked experts, on the experts that this rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from dsbackend._torch_private import compiler_disabled
from dsbackend.parallel.linear import deferral_of, product_of
from dsbackend.parallel.moe.batch import Batch
from dsbackend.parallel.moe.dispatch import Dispatcher, Routes
from dsbackend.parallel.moe.grouped import GroupedLinear
from dsbackend.patching.experts import Projection, activate, has_output_norm, normalize_output, projections
from dsbackend.sharding.dims import divisors

_Layer = Callable[[Tensor, Batch, int], Tensor]

_MAX_CHUNKS = 4  # The first dispatch and the last combine overlap with nothing, and each chunk costs a dozen launches.


def count_chunks(num_local: int) -> int:
    """Into how many equal runs a rank cuts its experts."""
    options = divisors(num_local)
    return max(options[:2] + [count for count in options if count <= _MAX_CHUNKS])


@dataclass(frozen=True)
class StackedForward:
    """Replaces the forward of a module with the experts interface."""

    dispatcher: Dispatcher
    num_chunks: int
    use_grouped_mm: bool

    @compiler_disabled
    def __call__(self, experts: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens, choices, weights = _arguments(*args, **kwargs)
        up, down = (self._layer(experts, projection) for projection in projections(experts))
        num_local = self.dispatcher.num_experts // self.dispatcher.num_ranks
        starts = range(0, num_local, num_local // self.num_chunks)
        chunks = [partial(self._run_chunk, experts, up, down, first) for first in starts]
        choices = choices.flatten(0, -2)
        # An index past the last expert stands for none.
        routes = Routes(choices, choices < self.dispatcher.num_experts, weights.flatten(0, -2))
        output = self.dispatcher(tokens.flatten(0, -2), routes, chunks, experts.training)
        return output.to(tokens.dtype).view_as(tokens)

    def _layer(self, experts: nn.Module, projection: Projection) -> _Layer:
        linear = GroupedLinear(
            projection.weight, projection.is_transposed, self.use_grouped_mm, product_of(experts), deferral_of(experts)
        )
        return linear if projection.bias is None else partial(_with_bias, linear, projection.bias)

    def _run_chunk(
        self, experts: nn.Module, up: _Layer, down: _Layer, first: int, rows: Tensor, batch: Batch
    ) -> Tensor:
        output = down(activate(experts, up(rows, batch, first)), batch, first)
        if not has_output_norm(experts):
            return output
        group = self.dispatcher.group
        before = self.dispatcher.num_experts // group.size * group.rank if group else 0  # The norm has all experts.
        return normalize_output(experts, output, batch.expert_ids + before + first)


def _with_bias(linear: GroupedLinear, bias: Tensor, rows: Tensor, batch: Batch, first: int) -> Tensor:
    output = linear(rows, batch, first)
    # In fp32, because its gradient is a sum over many rows.
    return output + bias.float()[batch.expert_ids + first].to(output.dtype)


def _arguments(
    hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None, **named: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A few families have other names for the last two."""
    return hidden_states, named.get("router_indices", top_k_index), named.get("routing_weights", top_k_weights)
