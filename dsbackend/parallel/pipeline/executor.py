"""Runs the steps of a stage's program, whichever schedule they come from."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import tree_map_only
from dsbackend.errors import UsageError
from dsbackend.parallel.pipeline.backward_weight import BackwardWeights
from dsbackend.parallel.pipeline.cut import Labelled, Scored
from dsbackend.parallel.pipeline.feed import Feed
from dsbackend.parallel.pipeline.links import Links
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.pipeline.packing import TensorSpec, flatten_value, pack, packed_size, unflatten_value, unpack
from dsbackend.parallel.pipeline.program import Message, MessageKind, Receive, Send, Step
from dsbackend.parallel.pipeline.schedules import Action, Kind
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.passes import ActiveChunk
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.stage3.backward_hooks import BackwardHook


@dataclass(frozen=True)
class Stage:
    """The parts of the engine that do a stage's work."""

    module: PipelineModule
    runtime: Runtime
    accumulation: Accumulation
    active_chunks: dict[int, ActiveChunk]  # By chunk, if the stage has several.
    backward_weights: BackwardWeights | None
    forward: Callable[[Any], Any]
    scale_loss: Callable[[Tensor], Tensor]
    phase: Callable[[str], AbstractContextManager[None]]


class _Graph(NamedTuple):
    """The inputs and outputs of one forward that need gradients."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class Executor:
    """Runs one batch on one stage. On the last stage, it collects each micro-batch's losses."""

    def __init__(
        self, stage: Stage, links: Links, feed: Feed, computes_loss: bool = True, keeps_output: bool = False
    ) -> None:
        self._stage = stage
        self._links = links
        self._feed = feed
        self._loss_fn = stage.module.loss_fn if computes_loss else None
        self._keeps_output = keeps_output
        self._is_training = torch.is_grad_enabled()
        self._device = stage.runtime.mesh.device
        self._last_chunk = len(stage.module.owners) - 1
        self._labels: dict[int, Any] = {}
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._deferred_weight_grads: dict[tuple[int, int], dict[Tensor, Callable[[], None]]] = {}
        self.action: Action | None = None  # The one that is running.
        self.losses: list[Any] = []
        self.additional_losses: list[dict[str, Tensor]] = []
        self.last_output: Any = None

    def run(self, program: Sequence[Step]) -> None:
        last_action = next(step for step in reversed(program) if isinstance(step, Action))
        for step in program:
            if isinstance(step, Send):
                self._links.send(step)
            elif isinstance(step, Receive):
                self._receive(step)
            else:
                self.action = step
                self.perform(step, is_last=step is last_action)
                self.action = None
        self._links.finish()

    def perform(self, action: Action, is_last: bool) -> None:
        stage = self._stage
        stage.module.active_chunk = stage.module.chunks[action.chunk]
        only = stage.active_chunks.get(action.chunk)
        if action.kind is Kind.FORWARD:
            with stage.runtime.forward(only):
                self._forward(action.chunk, action.micro_batch)
        elif action.kind is Kind.BACKWARD_WEIGHT:
            with stage.phase("backward"):
                stage.runtime.backward_weight(
                    self._deferred_weight_grads.pop((action.chunk, action.micro_batch)), is_last, only
                )
        else:
            self._backward(action.chunk, action.micro_batch, is_last, is_split=action.kind is Kind.BACKWARD_INPUT)

    def _receive(self, step: Receive) -> None:
        message_kind, link, micro_batch = step.message
        if message_kind is MessageKind.GRADIENT:
            self._links.receive_gradient(step, packed_size(_specs(self._graphs[link, micro_batch].outputs)))
        else:
            self._links.receive_activation(step)

    def _forward(self, chunk: int, micro_batch: int) -> None:
        value, inputs = self._receive_inputs(chunk, micro_batch) if chunk else (self._read_data(micro_batch), [])
        is_last = chunk == self._last_chunk
        if is_last and micro_batch not in self._labels:  # Otherwise this stage has the first chunk too.
            self._read_data(micro_batch)

        if is_last and self._loss_fn is not None and self._stage.module.gives_labels_to_model:
            value = Labelled(value, self._labels[micro_batch])
        value = self._stage.forward(value)
        if is_last:
            outputs = self._take_loss(value, self._labels.pop(micro_batch))
        else:
            description, outputs = flatten_value(value)
            buffer = pack(outputs, description.specs, self._device)
            self._links.put(Message(MessageKind.ACTIVATION, chunk, micro_batch), buffer, description)
        if self._is_training:
            self._graphs[chunk, micro_batch] = _Graph(inputs, [tensor for tensor in outputs if tensor.requires_grad])

    def _read_data(self, micro_batch: int) -> Any:
        """Keep the labels if this stage has the last chunk, and return the inputs if it has the first."""
        chunks = self._stage.module.chunks
        has_first, has_last = 0 in chunks, self._last_chunk in chunks
        inputs, labels = self._feed.take(has_first, has_last and self._loss_fn is not None)
        if has_last:
            self._labels[micro_batch] = labels
        return inputs

    def _receive_inputs(self, chunk: int, micro_batch: int) -> tuple[Any, list[Tensor]]:
        message = Message(MessageKind.ACTIVATION, chunk - 1, micro_batch)
        structure, specs = self._links.take_description(message)
        tensors = unpack(self._links.take(message), specs)
        leaves = []
        for position, spec in enumerate(specs):
            if spec.requires_grad and self._is_training:
                leaves.append(tensors[position].requires_grad_())
                tensors[position] = BackwardHook.apply(leaves[-1], _nothing)  # A leaf could not be changed in place.
        return unflatten_value(structure, tensors), leaves

    def _take_loss(self, output: Any, labels: Any) -> list[Tensor]:
        """Record the loss, and return what backward starts from."""
        loss = output if self._loss_fn is None else self._loss_fn(output, labels)
        self.losses.append(tree_map_only(Tensor, Tensor.detach, loss))
        if self._keeps_output:
            self.last_output = output.logits if isinstance(output, Scored) else output
        if not self._is_training:
            return []
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            source = "loss_fn" if self._loss_fn is not None else "Without a loss_fn, the last layer"
            raise UsageError(f"{source} must return a loss that is a tensor of one element, and returned {got}.")
        if not loss.requires_grad:
            raise UsageError("The loss does not depend on any parameter that requires a gradient.")
        if additional := self._stage.module.get_additional_losses():
            self.additional_losses.append({name: value.detach() for name, value in additional.items()})
        return [self._stage.scale_loss(loss / self._stage.accumulation.steps)]

    def _backward(self, chunk: int, micro_batch: int, is_last: bool, is_split: bool) -> None:
        stage = self._stage
        (inputs, outputs) = self._graphs.pop((chunk, micro_batch))
        grads = None
        if chunk != self._last_chunk:
            grads = unpack(self._links.take(Message(MessageKind.GRADIENT, chunk, micro_batch)), _specs(outputs))
        with stage.phase("backward"), stage.runtime.backward(is_last, stage.active_chunks.get(chunk), is_split):
            if is_split and stage.backward_weights:
                with stage.backward_weights.collecting() as self._deferred_weight_grads[chunk, micro_batch]:
                    torch.autograd.backward(outputs, grads)
            else:
                torch.autograd.backward(outputs, grads)
        if chunk:
            buffer = pack([tensor.grad for tensor in inputs], _specs(inputs), self._device)
            self._links.put(Message(MessageKind.GRADIENT, chunk - 1, micro_batch), buffer)


def _specs(tensors: Sequence[Tensor]) -> list[TensorSpec]:
    return [TensorSpec.of(tensor) for tensor in tensors]


def _nothing() -> None:
    return None
