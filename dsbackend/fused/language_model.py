"""A Hugging Face language model's head and loss as one kernel, so that a training step never holds the logits.

The model's own forward still runs. It is given a stand-in for `self`, whose `lm_head` only notes its input and whose
`loss_function` is the fused kernel.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.logits import deferred_logits
from dsbackend.fused.losses import TRANSFORMERS_LOSS, causal_loss, has_causal_loss, next_tokens
from dsbackend.fused.source import definition_of
from dsbackend.patching.replacement import Replacement, can_bypass, full_name

# ZeRO gathers the head's weight when it is read, and the profiler only watches.
_HARMLESS_HOOKS = ("dsbackend.zero.", "dsbackend.observe.")

_LOSS_CALLS = ("self.loss_function(logits, ", "self.loss_function(logits=logits, ")
_SOFTCAP = """\
if self.config.final_logit_softcapping is not None:
    logits = logits / self.config.final_logit_softcapping
    logits = torch.tanh(logits)
    logits = logits * self.config.final_logit_softcapping"""


def recognise_language_model(module: Any) -> Replacement | None:
    if not has_causal_loss(module) or type(getattr(module, "lm_head", None)) is not nn.Linear:
        return None
    definition = definition_of(type(module).forward)
    if definition is None or not _head_feeds_only_the_loss(definition):
        return None
    is_capped = _SOFTCAP in map(ast.unparse, definition.body)
    return Replacement("linear_cross_entropy", functools.partial(_forward, is_capped))


def _head_feeds_only_the_loss(definition: ast.FunctionDef) -> bool:
    """Whether `logits = self.lm_head(...)` goes, at most capped, to `self.loss_function` and the output alone."""
    statements = [statement for statement in definition.body if ast.unparse(statement) != _SOFTCAP]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    if names.count("self") != len(attributes) or "super" in names:
        return False  # The stand-in would get into other code.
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
    stand_in = _StandIn(model, model.config.final_logit_softcapping if is_capped else None)
    output = type(model).forward(stand_in, *args, **kwargs)
    return type(output)(**{**output, "logits": stand_in.logits})


def _is_training_step(model: Any, kwargs: dict[str, Any]) -> bool:
    """Checked at each call, as adapters, hooks and another loss may be added at any time."""
    if not (model.training and torch.is_grad_enabled()) or kwargs.get("labels") is None:
        return False
    returns_tuple = kwargs.get("return_dict") is False or model.config.return_dict is False
    loss = model.loss_function
    has_known_loss = loss is causal_loss or full_name(loss) == TRANSFORMERS_LOSS
    has_plain_head = type(model.lm_head) is nn.Linear and can_bypass(model.lm_head, _HARMLESS_HOOKS)
    return has_known_loss and has_plain_head and not returns_tuple


class _StandIn:
    def __init__(self, model: Any, softcap: float | None) -> None:
        self._model, self._softcap = model, softcap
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
        head, hidden = self._model.lm_head, self._hidden
        targets = next_tokens(labels, shift_labels, ignore_index).to(hidden.device)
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
