"""Attention within blocks, by torch's fused kernels. Each gives its log-sum-exp, by which the ring joins the blocks.

Tensors are (tokens, heads, size), and a log-sum-exp is (tokens, heads). Backward is given the output and the
log-sum-exp over all keys, and so returns these blocks' terms of the true gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsbackend import _torch_private as private
from dsbackend.device.cuda import has_varlen_flash_attention, is_cuda
from dsbackend.parallel.sequence.blocks import Block
from dsbackend_kernels.operators import widened

Tokens = slice | Tensor
_MASKED_QUERIES = 256  # A call that needs a mask takes this many queries, so that the mask stays small.


class Scores(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    softcap: float = 0.0
    dropout: float = 0.0
    seed: int = 0  # Of the dropout.


class Kernel(ABC):
    """One call of an attention kernel, on the tokens `queries` and `keys`."""

    queries: Tokens
    keys: Tokens

    @classmethod
    @abstractmethod
    def cover(cls, blocks: Iterable[Block], device: torch.device) -> Iterator["Kernel"]:
        """Calls that compute each score of `blocks` once."""

    @abstractmethod
    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, scores: Scores
    ) -> Sequence[Tensor]:
        """The gradients of the query, the key and the value."""


def pick_kernel(query: Tensor, scores: Scores) -> type[Kernel]:
    if scores.dropout or scores.softcap:
        return Unfused
    if query.is_cpu:
        return CpuFlash
    if not is_cuda(query.device) or query.dtype == torch.float64:
        return Unfused
    return CudaFlash if has_varlen_flash_attention(query) else CudaEfficient


class CudaFlash(Kernel):
    """One call takes all blocks with the same edges, however many documents there are, and needs no mask."""

    def __init__(self, blocks: list[Block], window: tuple[int, int], device: torch.device) -> None:
        queries, keys = [block.queries for block in blocks], [block.keys for block in blocks]
        self.queries, self.keys = _joined(queries, device), _joined(keys, device)
        starts = [[0, *accumulate(map(len, ranges))] for ranges in (queries, keys)]
        # If no block has a second query, the kernel takes a path for decoding, with another layout of its results.
        longest = max(2, *map(len, queries)), max(map(len, keys))
        self._arguments = (*(torch.tensor(each, dtype=torch.int32, device=device) for each in starts), *longest)
        self._window = window

    @classmethod
    def cover(cls, blocks: Iterable[Block], device: torch.device) -> Iterator[Kernel]:
        calls: list[tuple[list[Block], tuple[int, int]]] = []
        latest: dict[tuple[int, int], list[Block]] = {}
        for part in (part for block in blocks for part in cls._parts(block)):
            # The kernel counts from the diagonal that ends in the last query and the last key. -1 is no limit.
            left = part.keys[-1] - part.queries[-1] + part.left if part.has_left_edge else -1
            window = (left, 0 if part.has_right_edge else -1)
            last = latest[window][-1] if window in latest else None
            if last is None or last.queries.stop > part.queries.start or last.keys.stop > part.keys.start:
                latest[window] = []  # A call's results are added by index, so no token may be in it twice.
                calls.append((latest[window], window))
            latest[window].append(part)
        return (cls(parts, window, device) for parts, window in calls)

    @staticmethod
    def _parts(block: Block) -> Iterator[Block]:
        """The kernel caps a window at the number of keys, which is harmless only if the queries are no more."""
        for part in block.cut_at_corner():
            yield from part.cut([part.keys.start + part.left] if len(part.queries) > len(part.keys) else [])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse = private.varlen_flash_attention(query, key, value, self._arguments, self._window, scores.scale)
        return out, lse.T

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, scores: Scores
    ) -> Sequence[Tensor]:
        tensors = (grad, query, key, value, out, lse.T.contiguous())
        return private.varlen_flash_attention_backward(tensors, self._arguments, self._window, scores.scale)


class _OneBlock(Kernel):
    """A kernel that takes one block, as (1, heads, tokens, size), with a mask for any edge but a causal square's."""

    takes_grouped_heads = False

    def __init__(self, block: Block) -> None:
        self.block = block
        self.queries, self.keys = (slice(tokens.start, tokens.stop) for tokens in (block.queries, block.keys))

    @classmethod
    def cover(cls, blocks: Iterable[Block], device: torch.device) -> Iterator[Kernel]:
        for part in (part for block in blocks for part in block.cut_at_corner()):
            yield from map(cls, part.cut_every(_MASKED_QUERIES) if part.has_left_edge else [part])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        query, key, value = self._by_head(query, key, value)
        out, lse = self._forward(query, key, value, scores)
        return out[0].transpose(0, 1), lse[0].T

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, scores: Scores
    ) -> Sequence[Tensor]:
        found = self._backward(self._by_head(grad, query, key, value, out, lse), scores)
        of_query, *others = (each[0].transpose(0, 1) for each in found[:3])
        if others[0].shape != key.shape:
            others = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in others]
        return of_query, *others

    @abstractmethod
    def _forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]: ...

    @abstractmethod
    def _backward(self, tensors: Sequence[Tensor], scores: Scores) -> Sequence[Tensor]: ...

    def _by_head(self, *tensors: Tensor) -> list[Tensor]:
        heads = tensors[0].shape[1]
        if not self.takes_grouped_heads:
            tensors = tuple(x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in tensors)
        return [tensor.transpose(0, 1)[None] for tensor in tensors]

    def _masking(self, query: Tensor) -> tuple[Tensor | None, bool]:
        """The mask, and whether the kernel is to be causal."""
        block = self.block
        if not block.has_left_edge and (not block.has_right_edge or len(block.queries) == len(block.keys)):
            return None, block.has_right_edge
        return self._mask(query), False

    def _mask(self, query: Tensor) -> Tensor:
        """It is added to the scores. CUDA's kernel needs each row to start at a multiple of 16."""
        queries, keys, left, right = self.block
        lead = queries.start - keys.start
        width = len(keys) + -len(keys) % 16
        is_seen = query.new_ones(len(queries), width, dtype=torch.bool)
        is_seen.tril_(min(lead + right, width)).triu_(max(lead - left, -len(queries)))
        mask = query.new_full(is_seen.shape, -torch.inf).masked_fill_(is_seen, 0)
        return mask[:, : len(keys)].expand(1, query.shape[1], -1, -1)


class CpuFlash(_OneBlock):
    takes_grouped_heads = private.CPU_FLASH_TAKES_GROUPED_HEADS

    def _forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        mask, is_causal = self._masking(query)
        return private.cpu_flash_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scores.scale)

    def _backward(self, tensors: Sequence[Tensor], scores: Scores) -> Sequence[Tensor]:
        mask, is_causal = self._masking(tensors[1])
        return private.cpu_flash_attention_backward(*tensors, 0.0, is_causal, attn_mask=mask, scale=scores.scale)


class CudaEfficient(_OneBlock):
    """For fp32, for large heads and for GPUs before Ampere."""

    def _forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        return private.efficient_attention(query, key, value, *self._masking(query), scores.scale)

    def _backward(self, tensors: Sequence[Tensor], scores: Scores) -> Sequence[Tensor]:
        return private.efficient_attention_backward(tensors, *self._masking(tensors[1]), scores.scale)


class Unfused(_OneBlock):
    """Matrix products for a few queries at a time. No fused kernel has a soft cap, and the CPU's has no dropout."""

    @classmethod
    def cover(cls, blocks: Iterable[Block], device: torch.device) -> Iterator[Kernel]:
        return (cls(part) for block in blocks for part in block.cut_every(_MASKED_QUERIES))

    def _forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        query, key, value = map(widened, (query, key, value))
        logits = self._logits(query, key, scores) + self._mask(query)
        return (logits.softmax(-1) * self._kept(logits, scores)) @ value, logits.logsumexp(-1)

    def _backward(self, tensors: Sequence[Tensor], scores: Scores) -> Sequence[Tensor]:
        grad, query, key, value, out, lse = map(widened, tensors)
        logits = self._logits(query, key, scores)
        weights, kept = (logits + self._mask(query) - lse[..., None]).exp_(), self._kept(logits, scores)
        of_products = weights * (grad @ value.mT * kept - (grad * out).sum(-1, keepdim=True)) * scores.scale
        if scores.softcap:
            of_products *= 1 - (logits / scores.softcap).square()
        return of_products @ key, of_products.mT @ query, (weights * kept).mT @ grad

    @staticmethod
    def _logits(query: Tensor, key: Tensor, scores: Scores) -> Tensor:
        products = query @ key.mT * scores.scale
        return (products / scores.softcap).tanh_() * scores.softcap if scores.softcap else products

    def _kept(self, logits: Tensor, scores: Scores) -> Tensor | float:
        """Dropout's factors, which backward draws again."""
        if not scores.dropout:
            return 1.0
        seed = hash((scores.seed, self.block.queries.start, self.block.keys.start)) % (1 << 63)
        generator = torch.Generator(logits.device).manual_seed(seed)
        kept = torch.empty_like(logits).bernoulli_(1 - scores.dropout, generator=generator)
        return kept.div_(1 - scores.dropout) if scores.dropout < 1 else kept


def with_common_head_size(*tensors: Tensor) -> list[Tensor]:
    """The kernels want one size for queries, keys and values, and a multiple of 8. Zeros change no product."""
    size = max(tensor.shape[-1] + -tensor.shape[-1] % 8 for tensor in tensors)
    return [tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1])) for tensor in tensors]


def _joined(ranges: list[range], device: torch.device) -> Tokens:
    """The ranges are in order and do not overlap."""
    if sum(map(len, ranges)) == ranges[-1].stop - ranges[0].start:
        return slice(ranges[0].start, ranges[-1].stop)
    return torch.cat([torch.arange(each.start, each.stop, device="cpu") for each in ranges]).to(device)
