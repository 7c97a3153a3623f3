"""The forwards that split layers get. A layer keeps its class, its parameters' identity and its hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.tensor.auto.regions import is_transposed
from dsbackend.parallel.tensor.layers import own_rows
from dsbackend.parallel.tensor.losses import token_losses
from dsbackend.parallel.tensor.randomness import independent_randomness

Forward = Callable[..., Tensor]


class RegionPass:
    """One call of a region's module, from its first column to its row.

    Columns that read one tensor share one sum of its gradient: a Llama layer's backward has two all-reduces, not five.
    If there is dropout on the way, it differs by rank.
    """

    def __init__(self, group: Group, has_dropout: bool = False) -> None:
        self.group, self._has_dropout = group, has_dropout
        self._is_called = self._wants_randomness = self._is_independent = False
        self._inputs: list[tuple[Tensor, int, Tensor]] = []
        self._randomness = ExitStack()

    def follow(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._begin)
        module.register_forward_hook(self._end, always_call=True)

    @torch.compiler.disable
    def enter(self, x: Tensor) -> Tensor:
        if self._wants_randomness:
            self._wants_randomness = False
            self._set_independent(True)
        if not (self._is_called and x.requires_grad and torch.is_grad_enabled()):
            return collectives.copy_to(x, self.group)
        for source, version, copied in self._inputs:
            if source is x and version == x._version:
                return copied
        self._inputs.append((x, x._version, collectives.copy_to(x, self.group)))
        return self._inputs[-1][2]

    @torch.compiler.disable
    def leave(self) -> None:
        self._inputs.clear()
        self._set_independent(False)

    @torch.compiler.disable
    def drop_out(self, inner: Forward, is_split: bool, x: Tensor) -> Tensor:
        """An adapter's dropout, which acts on its layer's input. The mask differs by rank just if that is split."""
        before = self._is_independent
        self._set_independent(is_split)
        try:
            return inner(x)
        finally:
            self._set_independent(before)

    def _set_independent(self, is_independent: bool) -> None:
        if not is_independent:
            self._randomness.close()
        elif not self._is_independent:
            self._randomness.enter_context(independent_randomness(self.group))
        self._is_independent = is_independent

    def _begin(self, module: nn.Module, _args: Any) -> None:
        self._is_called, self._wants_randomness = True, self._has_dropout and module.training

    def _end(self, *_: Any) -> None:
        self._is_called = self._wants_randomness = False
        self.leave()


def column(
    inner: Forward, call: RegionPass, sizes: Sequence[int] | None, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """With `sizes`, the ranks' outputs are gathered."""
    output = inner(call.enter(x), *args, **kwargs)
    return collectives.gather_along(output, -1, call.group, sizes) if sizes else output


def row(linear: Any, call: RegionPass, sizes: Sequence[int] | None, x: Tensor) -> Tensor:
    """With `sizes`, the input is whole."""
    if sizes:
        x = collectives.split_along(x, -1, call.group, sizes)
    call.leave()
    terms = x @ linear.weight if is_transposed(linear) else F.linear(x, linear.weight)
    output = collectives.sum_over(terms, call.group, in_place=True)
    return output if linear.bias is None else output + linear.bias.to(output.dtype)


def embedding(inner: Forward, group: Group, vocabulary_size: int, ids: Tensor) -> Tensor:
    return collectives.sum_over(own_rows(inner, ids, vocabulary_size, group), group, in_place=True)


def head(inner: Forward, group: Group, sizes: Sequence[int], gathers: bool, x: Tensor) -> Tensor:
    own = inner(collectives.copy_to(x, group))
    if not gathers:
        return own
    logits = collectives.gather_along(own, -1, group, sizes)
    if logits.requires_grad:
        logits._ds_own_logits = (own, logits._version)  # type: ignore[attr-defined]
    return logits


def causal_loss(
    original: Callable[..., Tensor],
    group: Group,
    sizes: Sequence[int],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' causal loss, of which each rank computes only its own classes if the logits are the head's."""
    own, version = getattr(logits, "_ds_own_logits", (None, None))
    if logits.shape[-1] < sum(sizes):
        own = logits
    elif own is None or version != logits._version:
        options = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, "shift_labels": shift_labels}
        return original(logits, labels, vocab_size, **options, **kwargs)
    else:
        del logits._ds_own_logits  # type: ignore[attr-defined]
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    shift_labels = shift_labels.to(own.device).reshape(own.shape[:-1])
    count = (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    total = token_losses(own, shift_labels, group, sizes, ignore_index).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
