"""Dispatching tokens to their experts and combining the results. Tokens go by index, with no padding to a capacity.

Each local expert has an all-to-all of its own, which overlaps with the other experts' work and whose result is that
expert's input without a further copy. Every rank runs every expert, even on no tokens, so that all ranks issue the same
collectives in forward and in backward.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsbackend.distributed.group import Group, Work
from dsbackend.parallel.moe.gate import Routing

_LABEL = "the tokens of an MoE layer"


@torch.compiler.disable
def through_experts(
    tokens: Tensor, routing: Routing, experts: Sequence[Callable[[Tensor], Tensor]], group: Group | None
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. `experts` are this rank's, out of those of `group`."""
    num_local = len(experts)
    num_ranks = group.size if group else 1
    num_experts = num_local * num_ranks
    # Routes are sorted by the expert's index on its rank, then by that rank. Dropped ones come last.
    keys = routing.experts % num_local * num_ranks + routing.experts // num_local
    keys = keys.masked_fill(~routing.is_kept, num_experts).reshape(-1)
    counts = keys.new_zeros(num_experts + 1).scatter_add_(0, keys, torch.ones_like(keys))
    sent, received = _exchange_counts(counts[:-1].view(num_local, num_ranks), group)
    routes = keys.argsort(stable=True)[: sum(map(sum, sent))]
    num_kept = routing.is_kept.sum(1)
    order = _Order(routes // routing.experts.shape[1], routes.argsort(), num_kept.cumsum(0) - num_kept)
    batches = _Permute.apply(tokens, order).split([sum(sizes) for sizes in sent])

    if group is None:
        results = [expert(batch) for expert, batch in zip(experts, batches, strict=True)]
    else:
        dispatches = [_start_all_to_all(*each, group) for each in zip(batches, sent, received, strict=True)]
        combines = [
            _start_all_to_all(expert(dispatch.wait()), num_received, num_sent, group)
            for expert, dispatch, num_received, num_sent in zip(experts, dispatches, received, sent, strict=True)
        ]
        results = [combine.wait() for combine in combines]

    outputs = torch.cat(results)
    weighted = outputs * routing.weights.reshape(-1, 1).index_select(0, routes).to(outputs.dtype)
    return _Unpermute.apply(weighted, order)


class _Order(NamedTuple):
    """How the rows that the experts see, one for each route, belong to the tokens."""

    sources: Tensor  # Each row's token.
    rows: Tensor  # The rows of the first token, then those of the second, and so on.
    offsets: Tensor  # Where each token starts in `rows`.


class _Permute(torch.autograd.Function):
    """Copies each token to its rows."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: _Order) -> Tensor:
        ctx.order = order
        return tokens.index_select(0, order.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Unpermute.apply(grad, ctx.order), None


class _Unpermute(torch.autograd.Function):
    """Sums each token's rows, in a fixed order. On CUDA `index_add` would use atomics, whose order varies."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: _Order) -> Tensor:
        ctx.order = order
        if not len(rows):
            return rows.new_zeros(len(order.offsets), rows.shape[1])
        return F.embedding_bag(order.rows, rows.detach().contiguous(), order.offsets, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Permute.apply(grad, ctx.order), None


def _exchange_counts(counts: Tensor, group: Group | None) -> tuple[list[list[int]], list[list[int]]]:
    """The numbers of tokens sent and received, by local expert and rank. Only this waits for the device."""
    sent = received = counts.T.contiguous()
    if group:
        received = torch.empty_like(sent)
        group.all_to_all(received, sent, "the token counts of an MoE layer").wait()
    num_sent, num_received = torch.stack([sent.T, received.T]).tolist()
    return num_sent, num_received


class _AllToAll:
    """One all-to-all and its reverse. It holds the buffers while they are in flight, where autograd cannot see them."""

    def __init__(self, input_sizes: list[int], output_sizes: list[int], group: Group) -> None:
        self._sizes = (input_sizes, output_sizes)
        self._group = group
        self._in_flight: tuple[Work, Tensor] | None = None

    def start(self, rows: Tensor, is_backward: bool) -> Tensor:
        """Returns an empty tensor, which only links the start and the wait in the graph."""
        input_sizes, output_sizes = reversed(self._sizes) if is_backward else self._sizes
        output = rows.new_empty(sum(output_sizes), rows.shape[1])
        work = self._group.all_to_all(output, rows.detach().contiguous(), _LABEL, output_sizes, input_sizes)
        self._in_flight = (work, output)
        return rows.new_empty(0)

    def wait(self) -> Tensor:
        assert self._in_flight is not None
        work, output = self._in_flight
        self._in_flight = None
        work.wait()
        return output


class _PendingAllToAll(NamedTuple):
    link: Tensor
    all_to_all: _AllToAll

    def wait(self) -> Tensor:
        return _Wait.apply(self.link, self.all_to_all)


def _start_all_to_all(rows: Tensor, input_sizes: list[int], output_sizes: list[int], group: Group) -> _PendingAllToAll:
    """The start and the wait are separate autograd nodes that change roles in backward, so it overlaps there too."""
    all_to_all = _AllToAll(input_sizes, output_sizes, group)
    return _PendingAllToAll(_Start.apply(rows, all_to_all), all_to_all)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all.start(rows, is_backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _link: Tensor) -> Any:
        return ctx.all_to_all.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _link: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.all_to_all.start(grad, is_backward=True), None
