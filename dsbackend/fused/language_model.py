"""A Hugging Face language model's head and loss as one kernel, so that a training step never holds the logits.

The model's own forward still runs. It is given a proxy for `self`, whose `lm_head` only records its input and whose
`loss_function` is the fused kernel.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.candidate import Candidate
from dsbackend.fused.logits import deferred_logits
from dsbackend.fused.losses import has_causal_loss
from dsbackend.fused.source import definition_of
from dsbackend.patching.forwards import can_bypass
from dsbackend.patching.probe import Probe
from dsbackend.patching.transformers import is_causal_loss, is_pretrained_model, next_tokens

_NUM_CLASSES = 8  # In the check.
_LOSS_CALLS = ("self.loss_function(logits, ", "self.loss_function(logits=logits, ")
_SOFTCAP = """\
if self.config.final_logit_softcapping is not None:
    logits = logits / self.config.final_logit_softcapping
    logits = torch.tanh(logits)
    logits = logits * self.config.final_logit_softcapping"""


def recognise_language_model(module: Any) -> Candidate | None:
    if not has_causal_loss(module) or type(getattr(module, "lm_head", None)) is not nn.Linear:
        return None
    definition = definition_of(type(module).forward)
    if definition is None or not _head_feeds_only_the_loss(definition):
        return None
    is_capped = _SOFTCAP in map(ast.unparse, definition.body)
    forward = functools.partial(_forward, is_capped)
    return Candidate("linear_cross_entropy", forward, functools.partial(_run_both, forward))


def _run_both(forward: Callable[..., Any], probe: Probe, module: nn.Module) -> tuple[object, object]:
    """Compare the loss and the logits, with a stub for the decoder and a head of a few classes."""
    copies = probe.copy(module, training=True)
    model = copies[module]
    hidden = probe.random((2, 3, model.lm_head.in_features))
    for inner in copies.values():
        if inner is not model and is_pretrained_model(inner):
            inner.forward = lambda *args, **kwargs: _DecoderOutput(hidden)
    model.lm_head.weight = nn.Parameter(probe.random((_NUM_CLASSES, hidden.shape[-1])) * 8 / hidden.shape[-1] ** 0.5)
    model.lm_head.bias = None
    model.vocab_size = model.config.vocab_size = model.config.get_text_config().vocab_size = _NUM_CLASSES
    model.config.return_dict = True
    model.config.output_router_logits = False
    inputs = {"input_ids": probe.token_ids(2, 3), "labels": probe.token_ids(2, 3)}
    fused, original = forward(model, **inputs), model(**inputs)
    return (fused.loss, fused.logits.detach()), (original.loss, original.logits)


class _DecoderOutput:
    """A decoder's output with only its hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


def _head_feeds_only_the_loss(definition: ast.FunctionDef) -> bool:
    """Whether `logits = self.lm_head(...)` goes, at most capped, to `self.loss_function` and the output alone."""
    statements = [statement for statement in definition.body if ast.unparse(statement) != _SOFTCAP]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    if names.count("self") != len(attributes) or "super" in names:
        return False  # The proxy would get into other code.
    if (names.count("logits"), attributes.count("lm_head"), attributes.count("loss_function")) != (3, 1, 1):
        return False

    # The three uses of `logits` must be these.
    calls = [ast.unparse(node) for node in nodes if isinstance(node, ast.Call)]
    is_made = any(map(_is_call_of_head, statements))
    is_scored = any(call.startswith(_LOSS_CALLS) for call in calls)
    match statements[-1]:
        case ast.Return(value=ast.Call(keywords=keywords)):
            return is_made and is_scored and "logits=logits" in map(ast.unparse, keywords)
    return False


def _is_call_of_head(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name("logits")], value=ast.Call(func=callee)):
            return ast.unparse(callee) == "self.lm_head"
    return False


def _forward(is_capped: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_training_step(model, kwargs):
        return type(model).forward(model, *args, **kwargs)
    proxy = _ModelProxy(model, model.config.final_logit_softcapping if is_capped else None)
    output = type(model).forward(proxy, *args, **kwargs)
    return type(output)(**{**output, "logits": proxy.logits})


def _is_training_step(model: Any, kwargs: dict[str, Any]) -> bool:
    """Adapters, hooks and another loss may be added at any time, so this is checked at each call."""
    if not (model.training and torch.is_grad_enabled()) or kwargs.get("labels") is None:
        return False
    returns_tuple = kwargs.get("return_dict") is False or model.config.return_dict is False
    has_plain_head = type(model.lm_head) is nn.Linear and can_bypass(model.lm_head, skip_marked_hooks=True)
    return is_causal_loss(model.loss_function) and has_plain_head and not returns_tuple


class _ModelProxy:
    def __init__(self, model: Any, softcap: float | None) -> None:
        self._model = model
        self._softcap = softcap
        self._hidden: Any = None
        self.logits: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden.new_empty(0)

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        head = self._model.lm_head
        hidden = self._hidden
        targets = next_tokens(labels, shift_labels, ignore_index).reshape(-1).to(hidden.device)
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}
        rows = hidden.reshape(-1, hidden.shape[-1])
        loss = kernels.linear_cross_entropy(
            rows, head.weight, targets, bias=head.bias, softcap=self._softcap, **options
        )
        if torch.compiler.is_compiling():
            return loss  # A compiled graph cannot return logits that it has not computed.

        def loss_of(logits: Tensor) -> Tensor:
            return kernels.cross_entropy(logits.flatten(0, -2), targets, **options)

        self.logits, loss = deferred_logits(hidden, head, self._softcap, loss, loss_of)
        return loss
