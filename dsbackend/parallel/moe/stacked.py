"""The forward of transformers' stacked experts, on the experts that this rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.device.cuda import has_grouped_mm
from dsbackend.parallel.moe.dispatch import Batch, Dispatcher, Routes
from dsbackend.patching.experts import Projection, activate, has_output_norm, normalize_output, projections
from dsbackend.sharding.dims import divisors

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_MAX_CHUNKS = 4  # The first dispatch and the last combine overlap with nothing, and each chunk costs a dozen launches.
_ALIGNMENT_BYTES = 16  # Of the rows of a grouped product's operands.


def grouped_product(rows: Tensor, weight: Tensor, batch: Batch, use_grouped_mm: bool, linear: Linear | None) -> Tensor:
    """Multiply each expert's rows by its matrix in `weight`, whose shape is (experts, inputs, outputs).

    Neither way waits for the device: the grouped kernel reads the sizes there, and the loop has them on the host. If
    another transform has given a `linear` in place of `F.linear`, the loop calls that.
    """
    if torch.is_autocast_enabled(rows.device.type):  # It does not cover the grouped product.
        weight = weight.to(torch.get_autocast_dtype(rows.device.type))
    rows = rows.to(weight.dtype)
    is_aligned = not any(size * weight.itemsize % _ALIGNMENT_BYTES for size in weight.shape[1:])
    if use_grouped_mm and not linear and len(rows) and is_aligned and has_grouped_mm(weight.device, weight.dtype):
        return F.grouped_mm(rows.contiguous(), weight, offs=batch.offsets)
    # Taken apart as it is stored, so that its gradient is put together without a transposing copy.
    matrices = [matrix.T for matrix in weight.unbind()] if weight.is_contiguous() else weight.mT.unbind()
    pairs = zip(rows.split(batch.sizes), matrices, strict=True)
    return torch.cat([(linear or F.linear)(part, matrix, None) for part, matrix in pairs])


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

    @torch.compiler.disable
    def __call__(self, experts: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens, choices, weights = _arguments(*args, **kwargs)
        dispatcher = self.dispatcher
        ups, downs = (projection.chunks(self.num_chunks) for projection in projections(experts))
        width = len(ups[0].weight)
        first = (dispatcher.group.rank if dispatcher.group else 0) * width * self.num_chunks
        chunks = [
            partial(self._run_chunk, experts, up, down, first + index * width)
            for index, (up, down) in enumerate(zip(ups, downs, strict=True))
        ]
        choices = choices.flatten(0, -2)
        # An index past the last expert stands for none.
        routes = Routes(choices, choices < dispatcher.num_experts, weights.flatten(0, -2))
        output = dispatcher(tokens.flatten(0, -2), routes, chunks, experts.training)
        return output.to(tokens.dtype).view_as(tokens)

    def _run_chunk(
        self, experts: nn.Module, up: Projection, down: Projection, first: int, rows: Tensor, batch: Batch
    ) -> Tensor:
        hidden = activate(experts, self._project(experts, rows, up, batch))
        output = self._project(experts, hidden, down, batch)
        return normalize_output(experts, output, batch.expert_ids + first) if has_output_norm(experts) else output

    def _project(self, experts: nn.Module, rows: Tensor, projection: Projection, batch: Batch) -> Tensor:
        weight = projection.weight if projection.is_transposed else projection.weight.mT
        output = grouped_product(rows, weight, batch, self.use_grouped_mm, getattr(experts, "_ds_linear", None))
        return output if projection.bias is None else output + projection.bias[batch.expert_ids].to(output.dtype)


def _arguments(
    hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None, **named: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A few families have other names for the last two."""
    return hidden_states, named.get("router_indices", top_k_index), named.get("routing_weights", top_k_weights)
