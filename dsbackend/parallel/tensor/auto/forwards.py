"""The forwards of automatically sharded layers. A layer keeps its class, its parameters' identity and its hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import version_of
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.linear import reduce_terms, row_linear
from dsbackend.parallel.tensor.layers import local_rows
from dsbackend.parallel.tensor.losses import token_losses
from dsbackend.parallel.tensor.randomness import independent_randomness
from dsbackend.patching.forwards import Forward
from dsbackend.patching.transformers import next_tokens


class _SharedInput(NamedTuple):
    source: Tensor
    version: int
    copy: Tensor


class PairCall:
    """The state of one call of a column-row pair, from its first column layer to its row layer.

    Columns that read one tensor share one all-reduce of its gradient, so a Llama layer's backward has two and not five.
    Dropout between the layers acts on sharded activations, so it draws from a random stream that differs by rank.
    """

    def __init__(self, group: Group, has_dropout: bool, shares_inputs: bool) -> None:
        self.group = group
        self._has_dropout = has_dropout
        self._shares_inputs = shares_inputs
        self._is_called = False
        self._wants_randomness = False
        self._is_independent = False
        self._inputs: list[_SharedInput] = []
        self._randomness = ExitStack()

    def run(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The forward of the module that calls the pair."""
        self._is_called = True
        self._wants_randomness = self._has_dropout and module.training
        try:
            return inner(*args, **kwargs)
        finally:
            self._is_called = self._wants_randomness = False
            self.leave()

    def enter(self, x: Tensor) -> Tensor:
        """A column layer's input."""
        if self._wants_randomness:
            self._wants_randomness = False
            self._set_independent(True)
        if not (self._shares_inputs and self._is_called and x.requires_grad and torch.is_grad_enabled()):
            return collectives.copy_to(x, self.group)
        # A compiled graph cannot read the version, and relies on what the check at start-up has seen.
        version = 0 if torch.compiler.is_compiling() else version_of(x)
        for shared in self._inputs:
            if shared.source is x and shared.version == version:
                return shared.copy
        copy = collectives.copy_to(x, self.group)
        self._inputs = [*self._inputs, _SharedInput(x, version, copy)]
        return copy

    def leave(self) -> None:
        self._inputs = []
        if self._is_independent:
            self._set_independent(False)

    @torch.compiler.disable
    def drop_out(self, is_sharded: bool, inner: Forward, x: Tensor) -> Tensor:
        """An adapter's dropout, which acts on its layer's input. The mask differs by rank only if that is sharded."""
        before = self._is_independent
        self._set_independent(is_sharded)
        try:
            return inner(x)
        finally:
            self._set_independent(before)

    @torch.compiler.disable
    def _set_independent(self, is_independent: bool) -> None:
        if not is_independent:
            self._randomness.close()
        elif not self._is_independent:
            self._randomness.enter_context(independent_randomness(self.group))
        self._is_independent = is_independent


def column(call: PairCall, sizes: Sequence[int] | None, inner: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With `sizes`, the ranks' outputs are gathered."""
    output = inner(call.enter(x), *args, **kwargs)
    return collectives.gather_along(output, -1, call.group, sizes) if sizes else output


def row(call: PairCall, sizes: Sequence[int] | None, is_transposed: bool, layer: nn.Module, x: Tensor) -> Tensor:
    """With `sizes`, the input has all the features."""
    call.leave()
    return row_linear(layer, x, call.group, input_sizes=sizes, is_transposed=is_transposed)


def embedding(group: Group, vocabulary_size: int, inner: Forward, ids: Tensor) -> Tensor:
    return reduce_terms(local_rows(inner, ids, vocabulary_size, group), group, sequence_dim=None)


def head(group: Group, sizes: Sequence[int], gathers: bool, inner: Forward, x: Tensor) -> Tensor:
    own = inner(collectives.copy_to(x, group))
    if not gathers:
        return own
    logits = collectives.gather_along(own, -1, group, sizes)
    if logits.requires_grad and not torch.compiler.is_compiling():
        logits._ds_own_logits = (own, version_of(logits))  # type: ignore[attr-defined]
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
    elif own is None or version != version_of(logits):
        options = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, "shift_labels": shift_labels}
        return original(logits, labels, vocab_size, **options, **kwargs)
    else:
        del logits._ds_own_logits  # type: ignore[attr-defined]
    shift_labels = next_tokens(labels, shift_labels, ignore_index).to(own.device).reshape(own.shape[:-1])
    count = (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    total = token_losses(own, shift_labels, group, sizes, ignore_index).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
