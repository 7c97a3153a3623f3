"""The forwards of automatically sharded layers. A layer keeps its class, its parameters' identity and its hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import compiler_disabled, forward_hooks, version_of
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.exchange import Exchange
from dsbackend.parallel.linear import Exchanges, bias_of, column_linears, linear
from dsbackend.parallel.tensor.auto.blocks import BlockCall, Split, first_input, input_name, with_first_input
from dsbackend.parallel.tensor.auto.hidden_states import SEQUENCE_DIM
from dsbackend.parallel.tensor.auto.pairs import linear_of
from dsbackend.parallel.tensor.auto.planning import PairPlan
from dsbackend.parallel.tensor.layers import local_rows
from dsbackend.parallel.tensor.losses import token_losses
from dsbackend.parallel.tensor.randomness import independent_randomness, seeded_dropout
from dsbackend.patching.forwards import Forward, is_skippable
from dsbackend.patching.transformers import is_conv1d, next_tokens


class _SharedInput(NamedTuple):
    source: Tensor  # What the pair's module gives its column layers.
    state: object  # Of the source and of autograd. It must not have changed when the outputs are used.
    copy: Tensor  # The same values, for a use that differs by rank.
    outputs: dict[int, Tensor]  # Of the columns that have not been called yet, by their number.


class PairCall:
    """The state of one call of a column-row pair, from its first column layer to its row layer.

    Columns that read one tensor are computed together, and share its collectives. So a Llama layer's backward has two
    reductions and not five, and each runs while the weights' gradients are computed.
    Dropout between the layers acts on sharded activations, so it draws from a random stream that differs by rank.
    """

    def __init__(self, plan: PairPlan, group: Group, has_dropout: bool, block: BlockCall | None) -> None:
        """`block` is given if the pair's module may be called with a shard of the sequence."""
        self.group = group
        self.block = block
        self._input_name = input_name(plan.pair.module)
        self._columns = list(plan.pair.columns.values())
        self._linears = [linear_of(layer) for layer in self._columns]
        self._is_transposed = is_conv1d(self._linears[0])
        self._together = [index for index, name in enumerate(plan.pair.columns) if name in plan.same_input]
        self._of_module_input = self._together if plan.reads_module_input else []
        self._has_dropout = has_dropout
        self._shares_inputs = plan.shares_inputs
        self._is_called = False
        self._wants_randomness = False
        self._is_independent = False
        self._inputs: list[_SharedInput] = []
        self._randomness = ExitStack()

    @property
    def split(self) -> Split | None:
        return None if self.block is None else self.block.split

    def run(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The forward of the module that calls the pair."""
        self._is_called = True
        self._wants_randomness = self._has_dropout and module.training and self.split is None
        try:
            if self.block is not None and self.split is not None:
                shard = first_input(self._input_name, args, kwargs)
                copy, outputs = self._multiply(self._of_module_input, shard, self.block.exchange(shard))
                full = collectives.scale_gradient(copy, 1 / self.group.size)
                self._inputs = [_SharedInput(full, _state_of(full), copy, outputs)]
                args, kwargs = with_first_input(full, self._input_name, args, kwargs)
            return inner(*args, **kwargs)
        finally:
            self._is_called = self._wants_randomness = False
            self.leave()

    def enter(self, index: int, x: Tensor) -> Tensor:
        """The input of column `index`."""
        if self._wants_randomness:
            self._wants_randomness = False
            self._set_independent(True)
        if not (self._shares_inputs and self._is_called):
            return collectives.copy_to(x, self.group)
        state = _state_of(x)
        for shared in self._inputs:
            if shared.source is x and shared.state == state:
                return shared.copy
        is_first = index in self._together and not self._inputs and torch.is_grad_enabled()
        copy, outputs = self._multiply(self._together if is_first else [], x, Exchange(self.group))
        self._inputs = [*self._inputs, _SharedInput(x, state, copy, outputs)]
        return copy

    def product(self, index: int, layer: nn.Module, x: Tensor) -> Tensor:
        """The forward of the linear layer within column `index`."""
        for shared in self._inputs:
            if shared.copy is x and index in shared.outputs:
                return shared.outputs.pop(index)
        return linear(layer, x, bias_of(layer), is_transposed=self._is_transposed)

    def leave(self) -> None:
        self._inputs = []
        if self._is_independent:
            self._set_independent(False)

    def drop_out(self, module: nn.Dropout, index: int, is_sharded: bool, inner: Forward, x: Tensor) -> Tensor:
        """An adapter's dropout, which acts on its layer's input. The mask differs by rank only if that is sharded."""
        if not module.training:
            return inner(x)
        if self.block is None or (seed := self.block.shared_seed(index)) is None:
            return self._run_with(is_sharded, inner, x)
        return inner(x) if is_sharded else seeded_dropout(x, module.p, seed)

    def _multiply(self, indices: list[int], x: Tensor, inputs: Exchange) -> tuple[Tensor, dict[int, Tensor]]:
        # A merged adapter, or a hook, may change the weight just before its layer is called.
        ready = [index for index in indices if not getattr(self._columns[index], "merged", False)]
        if not torch.compiler.is_compiling():
            ready = [index for index in ready if all(map(is_skippable, forward_hooks(self._linears[index])))]
        copy, outputs = column_linears([self._linears[index] for index in ready], x, inputs, self._is_transposed)
        return copy, dict(zip(ready, outputs, strict=True))

    @compiler_disabled
    def _run_with(self, is_independent: bool, inner: Forward, x: Tensor) -> Tensor:
        before = self._is_independent
        self._set_independent(is_independent)
        try:
            return inner(x)
        finally:
            self._set_independent(before)

    @compiler_disabled
    def _set_independent(self, is_independent: bool) -> None:
        if not is_independent:
            self._randomness.close()
        elif not self._is_independent:
            self._randomness.enter_context(independent_randomness(self.group))
        self._is_independent = is_independent


def _state_of(x: Tensor) -> object:
    # A compiled graph cannot read the version, and relies on what the check at start-up has seen.
    version = 0 if torch.compiler.is_compiling() or x.is_inference() else version_of(x)
    return version, torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)


def column(
    call: PairCall, index: int, sizes: Sequence[int] | None, inner: Forward, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """With `sizes`, the ranks' outputs are gathered."""
    output = inner(call.enter(index, x), *args, **kwargs)
    return collectives.gather_along(output, -1, call.group, sizes) if sizes else output


def row(call: PairCall, sizes: Sequence[int] | None, is_transposed: bool, layer: nn.Module, x: Tensor) -> Tensor:
    """With `sizes`, the input has all the features."""
    call.leave()
    group, bias = call.group, bias_of(layer)
    if sizes:
        x = collectives.split_along(x, -1, group, sizes)
    outputs = Exchange(group)
    if call.split is not None:
        outputs = Exchange(group, SEQUENCE_DIM, call.split.sizes(x.shape[SEQUENCE_DIM] // group.size, group))
    elif call.block is not None and bias is not None:
        bias = collectives.scale_gradient(bias, 1 / group.size)  # The ranks sum its gradient, and each has all of it.
    return linear(layer, x, bias, Exchanges(outputs=outputs), is_transposed)


def embedding(group: Group, vocabulary_size: int, inner: Forward, ids: Tensor) -> Tensor:
    return Exchange(group).reduce(local_rows(inner, ids, vocabulary_size, group))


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
