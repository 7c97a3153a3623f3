"""Taking tokens to their experts and back: by index, unpadded, and each expert's transfers beside the others' work.

A rank's j-th expert has an all-to-all of its own, whose result is that expert's input as it stands. Every rank runs
every expert, even on no tokens, so all ranks issue the same collectives, forward and backward.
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
    num_local, num_ranks = len(experts), group.size if group else 1
    num_experts = num_local * num_ranks
    # Routes are sorted by the expert's place on its rank, then by that rank. Dropped ones come last.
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
        arriving = [_send(*trip, group) for trip in zip(batches, sent, received, strict=True)]
        returning = [
            _send(expert(arrival()), came, went, group)
            for expert, arrival, came, went in zip(experts, arriving, received, sent, strict=True)
        ]
        results = [arrival() for arrival in returning]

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
    """By local expert and rank, how many tokens go out and how many come in. The layer's one wait for the device."""
    going = coming = counts.T.contiguous()
    if group:
        coming = torch.empty_like(going)
        group.all_to_all(coming, going, "the token counts of an MoE layer").wait()
    sent, received = torch.stack([going.T, coming.T]).tolist()
    return sent, received


def _send(rows: Tensor, sizes: list[int], sizes_in: list[int], group: Group) -> Callable[[], Tensor]:
    """Start an all-to-all. Returns what waits for it; in backward the two change roles."""
    trip = _Trip(sizes, sizes_in, group)
    ticket = _Depart.apply(rows, trip)
    return lambda: _Arrive.apply(ticket, trip)


class _Trip:
    """It keeps the buffers from autograd while they are in flight."""

    def __init__(self, sizes: list[int], sizes_in: list[int], group: Group) -> None:
        self._sizes, self._group = (sizes, sizes_in), group
        self._in_flight: tuple[Work, Tensor] | None = None

    def start(self, rows: Tensor, is_return: bool) -> Tensor:
        sizes, sizes_in = reversed(self._sizes) if is_return else self._sizes
        arrived = rows.new_empty(sum(sizes_in), rows.shape[1])
        transfer = self._group.all_to_all(arrived, rows.detach().contiguous(), _LABEL, sizes_in, sizes)
        self._in_flight = (transfer, arrived)
        return rows.new_empty(0)

    def finish(self) -> Tensor:
        assert self._in_flight is not None
        (transfer, arrived), self._in_flight = self._in_flight, None
        transfer.wait()
        return arrived


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.start(rows, is_return=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _ticket: Tensor) -> Any:
        return ctx.trip.finish(), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _ticket: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.trip.start(grad, is_return=True), None
