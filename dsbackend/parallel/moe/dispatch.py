"""Dispatching tokens to their experts and combining the results. Tokens go by index, with no padding to a capacity.

A rank's experts run in chunks. Each chunk has an all-to-all of its own in each direction, which overlaps with the other
chunks' work. Every rank runs every chunk, even on no tokens, so that all ranks issue the same collectives in forward
and in backward.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import CommunicationError
from dsbackend.observe.expert_load import ExpertLoad
from dsbackend.parallel import collectives
from dsbackend.parallel.moe.batch import Batch
from dsbackend.zero.stage3.backward_hooks import BackwardHook
from dsbackend.zero.stage3.order import SAME_EXPERTS_ADVICE
from dsbackend.zero.stage3.runtime import ShardedRuntime

_LABEL = "the tokens of an MoE layer"
_COUNT_BITS = 32


class Routes(NamedTuple):
    """Where each token goes. All three have the shape (tokens, k)."""

    experts: Tensor  # Numbered over all ranks.
    is_kept: Tensor
    weights: Tensor


Chunk = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Dispatcher:
    """Takes the tokens of one MoE layer to their experts and back.

    Attributes:
        num_experts: On all ranks together.
        group: The ranks that share the experts, each with a run of them. None if this rank has them all.
        token_sharers: Tensor-parallel ranks, which hold the same tokens and each send a part of them.
        num_waves: The tokens go in this many parts, so that the all-to-alls of a single chunk overlap with work too.
        row_multiple: Each expert's rows are padded with zeros to a multiple of this.
        load: Counts the tokens that each expert is sent.
        name: The layer's, which is the same on all ranks.
    """

    num_experts: int
    group: Group | None = None
    token_sharers: Group | None = None
    num_waves: int = 1
    row_multiple: int = 1
    load: ExpertLoad | None = None
    name: str = "an MoE layer"

    @property
    def num_ranks(self) -> int:
        return self.group.size if self.group else 1

    @compiler_disabled
    def __call__(self, tokens: Tensor, routes: Routes, chunks: Sequence[Chunk], is_training: bool = False) -> Tensor:
        """Each token's weighted sum of its experts' outputs. `chunks` run equal runs of this rank's experts."""
        if (sharers := self.token_sharers) is None:
            return self._run(tokens, routes, chunks, is_training)
        is_own = torch.arange(len(tokens), device=tokens.device).unsqueeze(1) % sharers.size == sharers.rank
        routes = Routes(routes.experts, routes.is_kept & is_own, collectives.copy_to(routes.weights, sharers))
        output = self._run(collectives.copy_to(tokens, sharers), routes, chunks, is_training)
        return collectives.sum_over(output, sharers, in_place=True)

    def _run(self, tokens: Tensor, routes: Routes, chunks: Sequence[Chunk], is_training: bool) -> Tensor:
        if self.group:
            ShardedRuntime.meet_ranks(self.name)
        keys, counts = self._sort_keys(routes, len(chunks))
        if self.load and is_training:
            self.load.add(counts.sum(1).transpose(0, 1).flatten())
        sent = counts.flatten(0, 1)  # By the all-to-all, the rank and the expert.
        received = self._exchange_counts(sent)
        by_key = keys.argsort(stable=True)
        num_kept = routes.is_kept.sum(1)
        sent_on_host, received_on_host = torch.stack([sent, received]).tolist()  # The layer's one wait for the device.
        send_sizes, receive_sizes = (
            [[*map(sum, each)] for each in table] for table in (sent_on_host, received_on_host)
        )

        if any(size >> _COUNT_BITS for sizes in receive_sizes for size in sizes):
            raise CommunicationError(
                f"The ranks have diverged: this one is at {self.name}, and another is not. {SAME_EXPERTS_ADVICE}"
            )

        kept = by_key[: sum(map(sum, send_sizes))]
        order = _Order(kept // routes.experts.shape[1], kept.argsort(), num_kept.cumsum(0) - num_kept)
        inputs = _Permute.apply(tokens, order).split([*map(sum, send_sizes)])
        batches = [Batch(*each, self.row_multiple) for each in zip(received, received_on_host, strict=True)]
        runs = [chunk for chunk in chunks for _ in range(self.num_waves)]
        if (group := self.group) is None:
            results = [
                batch.unsort(run(batch.sort(rows), batch))
                for run, rows, batch in zip(runs, inputs, batches, strict=True)
            ]
        else:
            sizes = list(zip(send_sizes, receive_sizes, strict=True))
            dispatches = [_start_all_to_all(rows, *each, group) for rows, each in zip(inputs, sizes, strict=True)]
            combines = [
                _start_all_to_all(batch.unsort(run(batch.sort(dispatch.wait()), batch)), back, forth, group)
                for run, dispatch, batch, (forth, back) in zip(runs, dispatches, batches, sizes, strict=True)
            ]
            results = [combine.wait() for combine in combines]

        outputs = torch.cat(results) if len(results) > 1 else results[0]
        weighted = outputs * routes.weights.reshape(-1, 1).index_select(0, kept).to(outputs.dtype)
        output = _Unpermute.apply(weighted, order)
        if self.group and output.requires_grad:
            output = BackwardHook.apply(output, partial(ShardedRuntime.meet_ranks, f"the backward of {self.name}"))
        return output

    def _sort_keys(self, routes: Routes, num_chunks: int) -> tuple[Tensor, Tensor]:
        """A key for each route, and the count of each key by the chunk, the wave, the rank and the expert there.

        Routes that are dropped get a key after all others.
        """
        experts = routes.experts.long()
        num_local = self.num_experts // self.num_ranks
        width = num_local // num_chunks
        transfer = experts % num_local // width
        if self.num_waves > 1:
            positions = torch.arange(len(experts), device=experts.device).unsqueeze(1)
            transfer = transfer * self.num_waves + positions * self.num_waves // len(experts)
        keys = (transfer * self.num_ranks + experts // num_local) * width + experts % width
        num_keys = self.num_experts * self.num_waves
        keys = keys.masked_fill(~routes.is_kept, num_keys).reshape(-1)
        counts = keys.new_zeros(num_keys + 1).scatter_add_(0, keys, torch.ones_like(keys))
        return keys, counts[:-1].view(num_chunks, self.num_waves, self.num_ranks, width)

    def _exchange_counts(self, sent: Tensor) -> Tensor:
        """The upper bits name the layer, so the counts from a rank that is at another one come out of range."""
        if self.group is None:
            return sent
        layer = zlib.crc32(self.name.encode()) % (1 << 20) << _COUNT_BITS
        by_rank = (sent.transpose(0, 1) + layer).contiguous()
        received = torch.empty_like(by_rank)
        self.group.all_to_all(received, by_rank, "the token counts of an MoE layer").wait()
        return received.transpose(0, 1) - layer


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
