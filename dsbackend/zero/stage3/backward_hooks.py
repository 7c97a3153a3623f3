"""Stage 3's pre- and post-backward hooks: autograd nodes at a module's outputs and inputs that call back."""

import dataclasses
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import base_of, sequence_number_of, will_engine_execute_node
from dsbackend.zero.stage3.residency import Unit


class BackwardHook(torch.autograd.Function):
    """The identity. It returns a detached alias, because a view could not be changed in place afterwards."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_backward: Callable[[], None]) -> Tensor:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.on_backward()
        return grad, None


class Call(NamedTuple):
    """One call of a unit in an autograd graph, as weak references to the hooks at its inputs and outputs."""

    unit: Unit
    entries: Sequence[Callable[[], Any]]
    exits: Sequence[Callable[[], Any]]

    @property
    def is_entered_past_outputs(self) -> bool:
        """Whether the running backward may reach the unit without passing its outputs.

        That happens when the loss uses only a value that a hook took from within the unit, or an output that is held
        by an object which `map_outputs` does not look into.
        """
        return not _will_run_any(self.exits) and (not self.entries or _will_run_any(self.entries))


def _will_run_any(nodes: Sequence[Callable[[], Any]]) -> bool:
    return any((node := reference()) is not None and will_engine_execute_node(node) for reference in nodes)


def nodes_behind_other_outputs(outputs: Any, first_node: int) -> set[Any]:
    """The nodes of those outputs from which another is computed, as a loss is from the logits.

    A `BackwardHook` would replace such an output with another tensor, and a gradient hook on that tensor would miss
    what comes from the other output. `first_node` is the sequence number at which the module's call began.
    """
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_outputs(outputs, collect)
    nodes: set[Any] = {tensor.grad_fn for tensor in tensors} - {None}
    nodes = {node for node in nodes if sequence_number_of(node) >= first_node}
    if len(nodes) < 2:
        return set()
    oldest = min(sequence_number_of(node) for node in nodes)
    pending = list(nodes)
    reached = set()
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in reached and sequence_number_of(node) >= oldest:
                reached.add(node)
                pending.append(node)
    return nodes & reached


def watch_output(output: Tensor, first_node: int, on_backward: Callable[[], None]) -> None:
    """Call back when backward reaches `output`, without replacing that tensor."""
    # A view that is changed in place loses its own node.
    for tensor in (output, base_of(output)):
        if tensor is not None and tensor.grad_fn is not None and sequence_number_of(tensor.grad_fn) >= first_node:
            tensor.grad_fn.register_prehook(lambda _grads: on_backward())


def map_inputs(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Replace the tensors in nested tuples. Mutable containers are the caller's, and a module may write to them."""
    if isinstance(value, Tensor):
        return function(value)
    return _map_tuple(value, map_inputs, function) if isinstance(value, tuple) else value


def map_outputs(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Replace the tensors in nested tuples, lists, dicts and dataclasses. Mutable containers keep their identity."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        return _map_tuple(value, map_outputs, function)
    if isinstance(value, list | dict):
        items: Any = value
    elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        items = getattr(value, "__dict__", {})
    else:
        return value
    for key, item in list(enumerate(items) if isinstance(items, list) else items.items()):
        if (mapped := map_outputs(item, function)) is not item:
            items[key] = mapped
    return value


def _map_tuple(value: Any, recurse: Callable[..., Any], function: Callable[[Tensor], Tensor]) -> Any:
    mapped = [recurse(item, function) for item in value]
    if all(new is old for new, old in zip(mapped, value, strict=True)):
        return value
    return value._make(mapped) if hasattr(value, "_make") else type(value)(mapped)
