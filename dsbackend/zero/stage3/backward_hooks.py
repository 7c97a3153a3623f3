"""Stage 3's pre- and post-backward hooks: autograd nodes at a module's outputs and inputs that call back."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dsbackend._torch_private import base_of, preserve_version_counter, sequence_number_of, will_engine_execute_node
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


class HookedTensors:
    """The inputs or the outputs of one call. Backward calls `on_backward` when it reaches any of them."""

    def __init__(self, on_backward: Callable[[], None], device: torch.device) -> None:
        """Only tensors on `device` are hooked. Nodes on another run on another thread, in no order with ours."""
        self.nodes: list[Callable[[], Any]] = []  # Weak references to the hooks.
        self.has_seen_any = False
        self._on_backward = on_backward
        self._device = device
        self._hooked: dict[int, tuple[Tensor, Tensor, Node | None]] = {}  # By id: the result, the tensor and the hook.

    def hook(self, tensor: Tensor) -> Tensor:
        """Put a `BackwardHook` on a tensor. One that occurs twice gets one hook: attention tests `query is key`."""
        self.has_seen_any = True
        if not tensor.requires_grad or tensor.device != self._device:
            return tensor
        if known := self._hooked.get(id(tensor)):
            return known[0]
        hooked = BackwardHook.apply(tensor, self._on_backward)
        node = hooked.grad_fn
        self._hooked[id(tensor)] = (hooked, tensor, node)
        self.nodes.append(weakref.ref(node))
        return hooked

    def hook_outputs(self, outputs: Any, first_node: int) -> Any:
        """`first_node` is the sequence number at which the call began."""
        if isinstance(outputs, Tensor):
            return self.hook(outputs)
        inner = _nodes_behind_other_outputs(outputs, first_node)

        def hook_or_watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn in inner and tensor.device == self._device:
                _watch_output(tensor, first_node, self._on_backward)
                return tensor
            return self.hook(tensor)

        return map_outputs(outputs, hook_or_watch)

    def pass_on_changes(self) -> None:
        """An input that was changed in place has given the caller's tensor new values, which need their history."""
        for hooked, original, node in self._hooked.values():
            if hooked.grad_fn is not node:
                with preserve_version_counter(original):
                    original.copy_(hooked)


class Call(NamedTuple):
    """One call of a unit in an autograd graph, as weak references to the hooks at its inputs and outputs."""

    unit: Unit
    entries: Sequence[Callable[[], Any]]
    exits: Sequence[Callable[[], Any]]
    first_node: int  # The sequence number at which it began.

    @property
    def is_entered_past_outputs(self) -> bool:
        """Whether the running backward may reach the unit without passing its outputs.

        That happens when the loss uses only a value that a hook took from within the unit, or an output that is held
        by an object which `map_outputs` does not look into.
        """
        return not _will_run_any(self.exits) and (not self.entries or _will_run_any(self.entries))


def _will_run_any(nodes: Sequence[Callable[[], Any]]) -> bool:
    return any((node := reference()) is not None and will_engine_execute_node(node) for reference in nodes)


def graph_of(calls: Iterable[Call], unit: Unit) -> set[Node]:
    """The nodes that a unit's calls have made, as far as they lead to its outputs and still exist."""
    nodes: set[Node] = set()
    for call in calls:
        if call.unit is unit:
            nodes |= _nodes_behind([node for reference in call.exits if (node := reference())], call.first_node)
    return nodes


def _nodes_behind(nodes: Iterable[Node], oldest: int) -> set[Node]:
    """Those to which backward goes on from `nodes`, down to the sequence number `oldest`."""
    pending = list(nodes)
    reached = set()
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in reached and sequence_number_of(node) >= oldest:
                reached.add(node)
                pending.append(node)
    return reached


def _nodes_behind_other_outputs(outputs: Any, first_node: int) -> set[Any]:
    """The nodes of those outputs from which another is computed, as a loss is from the logits.

    A `BackwardHook` would replace such an output with another tensor, and a gradient hook on that tensor would miss
    what comes from the other output.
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
    return nodes & _nodes_behind(nodes, min(map(sequence_number_of, nodes)))


def _watch_output(output: Tensor, first_node: int, on_backward: Callable[[], None]) -> None:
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
    if all(map(is_, mapped, value)):
        return value
    return value._make(mapped) if hasattr(value, "_make") else type(value)(mapped)
