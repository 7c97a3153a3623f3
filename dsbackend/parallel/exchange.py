"""The collectives before and after a parallel layer's product, and their overlap with it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.collectives import Pending
from dsbackend.sharding.layout import part_sizes

Multiply = Callable[..., list[Tensor]]  # It treats each token by itself, so it may be given any of them.


class Exchange(NamedTuple):
    """Ranks that each use all of a tensor in a product, or each compute a term of all of it.

    Outside the product they hold shards of it along `dim`, or copies if that is None. So `gather` is an all-gather or
    nothing, `reduce` is a reduce-scatter or an all-reduce, and each is the other's backward.
    """

    group: Group
    dim: int | None = None
    sizes: Sequence[int] | None = None  # Of the shards, if they may differ.

    def gather(self, tensor: Tensor) -> Tensor:
        if self.dim is None:
            return collectives.copy_to(tensor, self.group)
        return collectives.gather_for_own_use(tensor, self.dim, self.group, self.sizes)

    def reduce(self, terms: Tensor) -> Tensor:
        """It may overwrite `terms`."""
        if self.dim is None:
            return collectives.sum_over(terms, self.group, in_place=True)
        return collectives.sum_and_split(terms, self.dim, self.group, self.sizes)


def start_gather(tensor: Tensor, exchange: Exchange | None) -> Pending:
    """For use within an autograd function. With create_graph, backward's collectives must be part of the graph."""
    if exchange is None or torch.is_grad_enabled():
        return Pending.done(exchange.gather(tensor) if exchange else tensor)
    if exchange.dim is None:
        return Pending.done(tensor)
    return collectives.start_all_gather(tensor, exchange.dim, exchange.group, exchange.sizes)


def start_reduce(terms: Tensor, exchange: Exchange | None) -> Pending:
    """The counterpart of `start_gather`. It may overwrite `terms`."""
    if exchange is None or torch.is_grad_enabled():
        return Pending.done(exchange.reduce(terms) if exchange else terms)
    if exchange.dim is None:
        return collectives.start_all_reduce(terms, exchange.group)
    return collectives.start_reduce_scatter(terms, exchange.dim, exchange.group, exchange.sizes)


def gather_and_multiply(
    shard: Tensor, exchange: Exchange | None, multiply: Multiply, num_chunks: int
) -> tuple[Tensor, list[Tensor]]:
    """The gathered tensor and its products. Each chunk of tokens is multiplied while the later ones travel."""
    chunks = []
    if exchange and exchange.dim is not None:
        dim, rank = exchange.dim, exchange.group.rank
        chunks = _chunks(exchange, [shard.shape[dim]] * exchange.group.size, num_chunks)
    if not chunks:
        full = start_gather(shard, exchange).wait()
        return full, multiply(full)
    parts = shard.split([sizes[rank] for sizes in chunks], dim)
    assert exchange is not None
    pending = [start_gather(part, exchange._replace(sizes=sizes)) for part, sizes in zip(parts, chunks, strict=True)]
    results = [(part, *multiply(part)) for part in map(Pending.wait, pending)]
    full, *products = (_in_rank_order(of_chunks, chunks, dim) for of_chunks in zip(*results, strict=True))
    return full, products


def multiply_and_reduce(
    fulls: Sequence[Tensor], exchange: Exchange | None, multiply: Multiply, num_chunks: int
) -> Tensor:
    """The sum of the ranks' products. Each chunk of the tensors' tokens travels while the later ones are multiplied."""
    tokens = fulls[0].shape[:-1]
    if exchange and exchange.dim is None and 1 < num_chunks <= tokens.numel():
        by_chunk = zip(*(full.flatten(0, -2).tensor_split(num_chunks) for full in fulls), strict=True)
        pending = [start_reduce(multiply(*parts)[0], exchange) for parts in by_chunk]
        return torch.cat([each.wait() for each in pending]).unflatten(0, tokens)
    chunks = []
    if exchange and exchange.dim is not None and num_chunks > 1:
        dim, size = exchange.dim, exchange.group.size
        if exchange.sizes or not fulls[0].shape[dim] % size:
            chunks = _chunks(exchange, part_sizes(fulls[0].shape[dim], size), num_chunks)
    if not chunks:
        return start_reduce(multiply(*fulls)[0], exchange).wait()
    assert exchange is not None
    cut = [full.split([size for of_rank in zip(*chunks, strict=True) for size in of_rank], dim) for full in fulls]
    pending = []
    for index, sizes in enumerate(chunks):
        (terms,) = multiply(*(torch.cat(parts[index :: len(chunks)], dim) for parts in cut))
        pending.append(start_reduce(terms, exchange._replace(sizes=sizes)))
    return torch.cat([each.wait() for each in pending], dim)


def gather_multiply_and_reduce(
    shard: Tensor, inputs: Exchange | None, multiply: Multiply, outputs: Exchange, num_chunks: int
) -> Tensor:
    """On a grid, each chunk of tokens is multiplied while the later ones arrive and the earlier ones leave."""
    if inputs is None:
        return multiply_and_reduce([shard], outputs, multiply, num_chunks)
    assert inputs.dim is not None
    assert outputs.dim is not None
    # The longest dimension of tokens becomes two: the ranks' shards, which the collectives join or part, and the tokens
    # within a shard, which can be cut anywhere.
    dim = max(range(shard.dim() - 1), key=shard.size, default=0)
    num_shards = outputs.group.size if outputs.dim == dim != inputs.dim else 1
    length, remainder = divmod(shard.shape[dim], num_shards)
    if min(num_chunks, length) < 2 or remainder:
        return start_reduce(multiply(start_gather(shard, inputs).wait())[0], outputs).wait()
    inputs = inputs._replace(dim=inputs.dim + (inputs.dim > dim))
    outputs = outputs._replace(dim=outputs.dim + (outputs.dim > dim))
    parts = shard.unflatten(dim, (num_shards, length)).tensor_split(min(num_chunks, length), dim + 1)
    arriving = [start_gather(part, inputs) for part in parts]
    leaving = [start_reduce(multiply(each.wait())[0], outputs) for each in arriving]
    return torch.cat([each.wait() for each in leaving], dim + 1).flatten(dim, dim + 1)


def _chunks(exchange: Exchange, equal_sizes: Sequence[int], num_chunks: int) -> list[tuple[int, ...]]:
    """For each chunk, the size of every rank's part of it. It is empty if the shards are not to be cut."""
    sizes = exchange.sizes or equal_sizes
    count = min(num_chunks, *sizes)
    return list(zip(*(part_sizes(size, count) for size in sizes), strict=True)) if count > 1 else []


def _in_rank_order(tensors: Sequence[Tensor], chunks: Sequence[Sequence[int]], dim: int) -> Tensor:
    by_chunk = [tensor.split(list(sizes), dim) for tensor, sizes in zip(tensors, chunks, strict=True)]
    return torch.cat([part for of_rank in zip(*by_chunk, strict=True) for part in of_rank], dim)
