"""Cross-entropy on logits that exist: torch's loss module, and the losses of Hugging Face's language models."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.fused.candidate import Candidate, fused_or_original
from dsbackend.patching.probe import Probe
from dsbackend.patching.rebinding import forward_with_global, global_used_by_forward
from dsbackend.patching.transformers import computes_causal_loss, is_causal_loss, next_tokens
from dsbackend_kernels.operators import autocast_dtype

_NUM_CLASSES = 8  # In the checks.


def recognise_loss_module(module: nn.Module) -> Candidate | None:
    if type(module).forward is not nn.CrossEntropyLoss.forward:
        return None
    return Candidate("cross_entropy", partial(fused_or_original, _cross_entropy), _run_both_modules)


def recognise_inline_loss(module: nn.Module) -> Candidate | None:
    """A masked language model, such as BERT's, whose forward builds its own CrossEntropyLoss."""
    if not type(module).__name__.endswith(("ForMaskedLM", "ForPreTraining")):
        return None  # Other heads have a handful of classes, so there is nothing to gain.
    if global_used_by_forward(module, "CrossEntropyLoss") is not nn.CrossEntropyLoss:
        return None
    forward = forward_with_global(module, "CrossEntropyLoss", _CrossEntropyLoss)
    if forward is None:
        return None
    return Candidate("cross_entropy", forward, lambda probe, _: _run_both_modules(probe, nn.CrossEntropyLoss()))


def recognise_loss_function(module: nn.Module) -> Candidate | None:
    if not has_causal_loss(module):
        return None
    return Candidate("cross_entropy", causal_loss, _run_both_functions, attribute="loss_function")


def has_causal_loss(module: Any) -> bool:
    """Whether the module's forward calls transformers' own next-token loss, in a version that we know, or ours."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or "loss_function" not in code.co_names:
        return False
    function: Any = getattr(module, "loss_function", None)
    if not is_causal_loss(function):
        return False
    return list(inspect.signature(function).parameters) == list(inspect.signature(causal_loss).parameters)


@computes_causal_loss
def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,  # The model passes on all that it was given.
) -> Tensor:
    targets = next_tokens(labels, shift_labels, ignore_index).reshape(-1).to(logits.device)
    rows = logits.reshape(-1, vocab_size)
    return kernels.cross_entropy(rows, targets, ignore_index=ignore_index, num_items_in_batch=num_items_in_batch)


def _run_both_functions(probe: Probe, model: Any) -> tuple[object, object]:
    inputs = (probe.random((2, 3, _NUM_CLASSES)), probe.token_ids(2, 3), _NUM_CLASSES)
    return causal_loss(*inputs), model.loss_function(*inputs)


def _run_both_modules(probe: Probe, module: nn.Module) -> tuple[object, object]:
    loss = probe.copy(module)[module]
    loss.weight = None  # The kernel leaves a loss with class weights to the module's own code.
    inputs = (probe.random((6, _NUM_CLASSES)), probe.token_ids(6))
    return _cross_entropy(loss, *inputs), loss(*inputs)


def _cross_entropy(module: Any, logits: Tensor, labels: Tensor) -> Tensor | None:
    if module.weight is not None or logits.dim() != 2 or labels.dim() != 1 or labels.dtype is not torch.int64:
        return None
    loss = kernels.cross_entropy(
        logits,
        labels,
        ignore_index=module.ignore_index,
        label_smoothing=module.label_smoothing,
        reduction=module.reduction,
    )
    return loss.to(logits.dtype) if autocast_dtype(logits) is None else loss


class _CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        loss = _cross_entropy(self, input, target)
        return super().forward(input, target) if loss is None else loss
