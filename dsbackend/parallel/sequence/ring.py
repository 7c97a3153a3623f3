"""Ring attention over Ulysses: a rank attends with some of the heads and some of the tokens, and keys go round a ring.

Note [Stripes]: in a ring of R ranks, token t belongs to stripe t % R (Brandon et al., "Striped Attention"). Every pair
of stripes then has the same share of each document's causal triangle, so all ranks have equal work in every step,
whatever the documents, padding and window. It also costs no exchange of its own. With R neighbouring tokens taken for
one token of R times the heads, Ulysses' all-to-all gives rank r * U + u stripe r of head group u.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsbackend.distributed.group import Group, Work
from dsbackend.errors import ConfigError
from dsbackend.parallel.sequence.block_kernels import Kernel, Scores, pick_kernel, with_common_head_size
from dsbackend.parallel.sequence.blocks import UNBOUNDED, Block
from dsbackend.parallel.sequence.layer import HEADS, fits_heads, to_heads, to_sequence, with_key_heads_for
from dsbackend.parallel.traceable import group_named
from dsbackend.sharding.dims import divisors
from dsbackend_kernels.operators import widened

_KEYS_TAG, _GRADIENTS_TAG = 0, 1


class Visibility(NamedTuple):
    """Which tokens of the full sequence see which."""

    # On the host. Each line has a row of the batch, the start and stop of some queries, and those of their keys. If the
    # batch has more rows than these name, they repeat.
    spans: Tensor
    is_causal: bool
    window: int | None = None  # A token sees those that are less than this far away.


def choose_ring_size(degree: int, heads: int, key_heads: int, asked: int | None = None) -> int:
    """The part of the degree that the ring takes. Unless one is `asked` for, Ulysses takes all that it can."""
    possible = [size for size in divisors(degree) if fits_heads(degree // size, heads, key_heads)]
    if asked is not None and asked not in possible:
        raise ConfigError(
            f"dsbackend.ring_size is {asked}. It must divide the sequence-parallel degree, {degree}, and what it "
            f"leaves must divide a rank's {heads} attention heads and {key_heads} key-value heads. Use one of "
            f"{possible}, or leave it out."
        )
    return asked or possible[0]


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    group: Group,
    ring_size: int,
    scores: Scores,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention for this rank's contiguous part of each sequence, as (batch, tokens, heads, size).

    `group` must have been given to `make_traceable`. `sinks` has each head's logit of attending to nothing.
    """
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value))
    stripes = _Stripes(group, ring_size, query.shape[1])
    if sinks is not None:
        sinks = own_heads(sinks, group, ring_size)
    name = group.traced_name  # type: ignore[attr-defined]
    query, key, value = stripes.scatter(query, key, value)
    return stripes.gather(attend_in_blocks(query, key, value, visibility, scores, sinks, name, ring_size))


def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    scores: Scores,
    sinks: Tensor | None,
    group_name: str = "",
    ring_size: int = 1,
) -> Tensor:
    """Attention for this rank's stripe. Without a ring that is the full sequence, and no other rank takes part."""
    query, key, padded = with_common_head_size(query, key, value)
    seed = torch.randint(1 << 62, (), device="cpu") if scores.dropout else None
    reach = UNBOUNDED if visibility.window is None else visibility.window - 1
    settings = (reach, 0 if visibility.is_causal else reach, group_name, ring_size, *scores[:3])
    out, _ = _attend(query.contiguous(), torch.stack([key, padded]), sinks, visibility.spans, seed, *settings)
    return out[..., : value.shape[-1]]


def own_heads(per_head: Tensor, group: Group, ring_size: int) -> Tensor:
    ulysses_size = group.size // ring_size
    return per_head.chunk(ulysses_size)[group.rank % ulysses_size]


class _Stripes:
    """The way from contiguous parts of `length` tokens to stripes, and back. See Note [Stripes].

    If the ring's size does not divide the length, each part travels with zeros around it, so placed that every token
    still falls into its own stripe.
    """

    def __init__(self, group: Group, ring_size: int, length: int) -> None:
        self._group = group
        self._ring_size = ring_size
        self._length = length
        self._before = group.rank * length % ring_size
        self._rows = length // ring_size + 2 * (length % ring_size > 0)  # What a part sends to a stripe.

    def scatter(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        key, value = with_key_heads_for(self._group.size // self._ring_size, key, value)
        query, key, value = (self._folded(tensor) for tensor in (query, key, value))
        striped = to_heads(query, key, value, 1, self._group)
        if not self._length % self._ring_size:
            return list(striped)
        return [tensor.index_select(1, self._real_rows(tensor.device)) for tensor in striped]

    def gather(self, out: Tensor) -> Tensor:
        if self._length % self._ring_size:
            padded = out.new_zeros(len(out), self._rows * self._group.size, *out.shape[2:])
            out = padded.index_copy(1, self._real_rows(out.device), out)
        tokens = to_sequence(out, 1, self._group).unflatten(HEADS, (self._ring_size, -1)).flatten(1, HEADS)
        return tokens[:, self._before : self._before + self._length].contiguous()

    def _folded(self, tensor: Tensor) -> Tensor:
        if extra := self._rows * self._ring_size - self._length:
            tensor = F.pad(tensor, (0, 0, 0, 0, self._before, extra - self._before))
        return tensor.unflatten(1, (self._rows, self._ring_size)).flatten(HEADS, HEADS + 1)

    def _real_rows(self, device: torch.device) -> Tensor:
        size, length = self._ring_size, self._length
        tokens = torch.arange(
            self._group.rank * size // self._group.size, length * self._group.size, size, device=device
        )
        parts = tokens // length
        return parts * self._rows + tokens // size - parts * length // size


class _Ring:
    """The ranks with this rank's heads. Tensors are (tokens, heads, size), with the batch's rows one after another."""

    def __init__(self, query: Tensor, spans: Tensor, seed: Tensor | None, *settings: Any) -> None:
        left, right, self._group_name, self.size, *scores = settings
        group = group_named(self._group_name) if self._group_name else None
        self._rank = group.rank if group else 0
        self._stride: int = group.size // self.size if group else 1
        self.stripe = self._rank // self._stride
        self._scores = Scores(*scores, seed=0 if seed is None else int(seed))  # type: ignore[misc]
        blocks = _blocks(spans.tolist(), len(query), query.shape[1] * self.size, left, right)
        self._kernels = _cover(blocks, self.stripe, self.size, pick_kernel(query, self._scores), query.device)

    def steps(self, keys_values: Tensor) -> Iterator[tuple[Tensor, list[Kernel], Scores]]:
        """Each stripe's keys and values, this rank's first. The next are on their way while the caller computes."""
        for step in range(self.size):
            arriving = self.shift(keys_values, 1, "keys and values", _KEYS_TAG) if step + 1 < self.size else None
            seed = hash((self._scores.seed, self._rank, step))
            yield keys_values, self._kernels[self.stripe - step], self._scores._replace(seed=seed)
            if arriving:
                keys_values = arriving.wait()

    def shift(self, tensor: Tensor, distance: int, what: str, tag: int) -> "_Transfer":
        """Start sending `tensor` this far along the ring, and receiving its like from as far behind."""
        group, received = group_named(self._group_name), torch.empty_like(tensor)
        target, source = ((group.rank + way * distance * self._stride) % group.size for way in (1, -1))
        work = group.send_and_receive([(tensor, target)], [(received, source)], f"ring attention's {what}", tag)
        return _Transfer(work, tensor, received)


class _Transfer(NamedTuple):
    work: Work
    sent: Tensor  # See Note [Buffers in flight].
    received: Tensor

    def wait(self) -> Tensor:
        self.work.wait()
        return self.received


def _blocks(spans: list[list[int]], num_rows: int, length: int, left: int, right: int) -> tuple[Block, ...]:
    period = spans[-1][0] + 1
    return tuple(
        Block(range(at + first, at + stop), range(at + first_key, at + key_stop), left, right)
        for first_row in range(0, num_rows, period)
        for row, first, stop, first_key, key_stop in spans
        if (at := (first_row + row) * length) < num_rows * length
    )


@lru_cache(maxsize=16)
def _cover(
    blocks: tuple[Block, ...], stripe: int, size: int, kernel: type[Kernel], device: torch.device
) -> list[list[Kernel]]:
    """The calls for each stripe of keys. All layers of a batch ask the same, in forward and in backward."""
    return [
        list(kernel.cover((block.between_stripes(stripe, other, size) for block in blocks), device))
        for other in range(size)
    ]


# These are operators so that a compiled graph can hold them, although their calls depend on the spans' values.
_SETTINGS = (
    "Tensor spans, Tensor? seed, int left, int right, str group, int size, float scale, float softcap, float dropout"
)


@torch.library.custom_op(
    "dsbackend::ring_attention",
    mutates_args=(),
    schema=f"(Tensor query, Tensor keys_values, Tensor? sinks, {_SETTINGS}) -> (Tensor, Tensor)",
)
def _attend(query: Tensor, keys_values: Tensor, sinks: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    ring, queries = _Ring(query, *settings), query.flatten(0, 1)
    lse = widened(queries.new_full(queries.shape[:-1], -torch.inf))
    if sinks is not None:
        lse.copy_(sinks)  # A sink is one more key, whose value is zero.
    out = lse.new_zeros(queries.shape)
    with torch.autocast(query.device.type, enabled=False):
        for (key, value), kernels, scores in ring.steps(keys_values.flatten(1, 2)):
            for kernel in kernels:
                rows, columns = kernel.queries, kernel.keys
                part, part_lse = kernel.forward(queries[rows], key[columns], value[columns], scores)
                lse[rows] = total = torch.logaddexp(lse[rows], part_lse)
                share = (part_lse - total).exp_().unsqueeze(-1)
                out[rows] = out[rows].mul_(1 - share).addcmul_(part, share)
    return out.to(query.dtype).view_as(query), lse.view(query.shape[:-1])


@torch.library.custom_op(
    "dsbackend::ring_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor query, Tensor keys_values, Tensor out, Tensor lse, {_SETTINGS}) -> (Tensor, Tensor)",
)
def _attend_backward(
    grad: Tensor, query: Tensor, keys_values: Tensor, out: Tensor, lse: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    """The gradients of a stripe's keys go straight to its rank, during the next step.

    A sum that went round with the keys would have to travel in fp32, or be rounded in every step.
    """
    ring = _Ring(query, *settings)
    grad, queries, out, lse = (tensor.flatten(0, 1).contiguous() for tensor in (grad, query, out, lse))
    of_query, of_own = lse.new_zeros(queries.shape), lse.new_zeros(keys_values.shape).flatten(1, 2)
    returning = None
    with torch.autocast(query.device.type, enabled=False):
        for step, (held, kernels, scores) in enumerate(ring.steps(keys_values.flatten(1, 2))):
            # A single call's result needs no wider sum.
            of_held = torch.zeros_like(of_own if len(kernels) > 1 else held) if step else of_own
            for kernel in kernels:
                rows, columns = kernel.queries, kernel.keys
                key, value = held[:, columns]
                terms = kernel.backward(grad[rows], queries[rows], key, value, out[rows], lse[rows], scores)
                of_query[rows] += terms[0]
                of_held[0, columns] += terms[1]
                of_held[1, columns] += terms[2]
                del key, value, terms
            if returning:
                of_own += returning.wait()
                del returning
            returning = ring.shift(of_held.to(held.dtype), -step, "gradients", _GRADIENTS_TAG) if step else None
    of_query = of_query.to(query.dtype)
    if returning:
        of_own += returning.wait()
    return of_query.view_as(query), of_own.to(query.dtype).view_as(keys_values)


@_attend.register_fake
def _output_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), widened(query.new_empty(query.shape[:-1]))


@_attend_backward.register_fake
def _gradient_shapes(grad: Tensor, query: Tensor, keys_values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), keys_values.new_empty(keys_values.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor, _of_lse: Tensor) -> tuple[Tensor | None, ...]:
    query, keys_values, sinks, out, lse, *on_host = ctx.saved_tensors
    grads = _attend_backward(grad, query, keys_values, out, lse, *on_host, *ctx.settings)
    of_sinks = None
    if ctx.needs_input_grad[2]:
        of_sinks = -((sinks - lse).exp() * (widened(grad) * out).sum(-1)).sum((0, 1)).to(sinks.dtype)
    return *grads, of_sinks, *[None] * (len(on_host) + len(ctx.settings))


_attend.register_autograd(_backward, setup_context=_save)


@cache
def register_flop_formulas() -> None:
    from torch.utils.flop_counter import register_flop_formula  # It imports Triton, which few jobs need.

    register_flop_formula(torch.ops.dsbackend.ring_attention)(_forward_flops)
    register_flop_formula(torch.ops.dsbackend.ring_attention_backward)(_backward_flops)


def _forward_flops(query: torch.Size, *args: Any, **_: Any) -> int:
    """As torch counts its own attention: every score, masked or not."""
    ring_size = args[-4]
    return 4 * query.numel() * query[1] * ring_size


def _backward_flops(*args: Any, **_: Any) -> int:
    return _forward_flops(*args) * 5 // 2
