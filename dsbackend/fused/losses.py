"""Cross-entropy on logits that exist: torch's loss module, and the losses of Hugging Face's language models."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dsbackend_kernels as kernels
from dsbackend.patching.rebinding import global_used_by_forward, with_global
from dsbackend.patching.replacement import Replacement, full_name, layer
from dsbackend_kernels.operators import autocast_dtype

TRANSFORMERS_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


def recognise_loss_module(module: nn.Module) -> Replacement | None:
    return layer("cross_entropy", _cross_entropy) if type(module).forward is nn.CrossEntropyLoss.forward else None


def recognise_inline_loss(module: nn.Module) -> Replacement | None:
    """A masked language model, such as BERT's, whose forward builds its own CrossEntropyLoss."""
    if not type(module).__name__.endswith(("ForMaskedLM", "ForPreTraining")):
        return None  # Other heads have a handful of classes, so there is nothing to gain.
    if global_used_by_forward(module, "CrossEntropyLoss") is not nn.CrossEntropyLoss:
        return None
    return with_global("cross_entropy", module, "CrossEntropyLoss", _CrossEntropyLoss)


def replace_loss_function(module: Any) -> bool:
    if not has_causal_loss(module):
        return False
    module.loss_function = causal_loss
    return True


def has_causal_loss(module: Any) -> bool:
    """Whether the module's forward calls transformers' own next-token loss, in a version that we know, or ours."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or "loss_function" not in code.co_names:
        return False
    function: Any = getattr(module, "loss_function", None)
    if full_name(function) != TRANSFORMERS_LOSS:
        return function is causal_loss
    return list(inspect.signature(function).parameters) == list(inspect.signature(causal_loss).parameters)


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,  # The model passes on all that it was given.
) -> Tensor:
    targets = next_tokens(labels, shift_labels, ignore_index).to(logits.device)
    rows = logits.reshape(-1, vocab_size)
    return kernels.cross_entropy(rows, targets, ignore_index=ignore_index, num_items_in_batch=num_items_in_batch)


def next_tokens(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """What each position is to predict, flattened."""
    shifted = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    return shifted.reshape(-1)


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
