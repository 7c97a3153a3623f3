"""Cross-entropy with class indices, alone or fused with the linear layer before it. Losses are fp32.

Both take torch's `ignore_index`, `label_smoothing` and `reduction`, and:

- `num_items_in_batch`, which replaces the count of labels that "mean" divides by, as in the Hugging Face Trainer;
- `softcap`, which turns each logit into `softcap * tanh(logit / softcap)`, as in Gemma 2.

A label that is out of range is an IndexError on the CPU. Triton gives NaN for it, as a check would wait for the GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsbackend_kernels.checks import check_float, check_rows, check_shape
from dsbackend_kernels.losses import reference
from dsbackend_kernels.losses.linear import LinearLosses, LinearLossSum
from dsbackend_kernels.losses.rows import Options, row_gradients, row_losses
from dsbackend_kernels.operators import autocast_dtype, first_order, is_plain


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    num_items_in_batch: Tensor | float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The cross-entropy loss, with no fp32 copy of the logits.

    Args:
        logits: A tensor of (..., classes).
        labels: The classes, of (...).
        ignore_index: The label that adds nothing to the loss.
        label_smoothing: As in torch's `cross_entropy`.
        reduction: "mean", "sum" or "none".
        num_items_in_batch: What "mean" divides by, in place of the number of labels that count.
        softcap: If given, the logits first become `softcap * tanh(logits / softcap)`.

    Returns:
        The loss in fp32: one number, or with "none" one for each label.
    """
    check_rows("logits", logits)
    options = _checked_options(logits, logits.shape[-1], labels, ignore_index, label_smoothing, softcap)
    divisor = _divisor(labels, ignore_index, reduction, num_items_in_batch)
    matrix, flat_labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1).long().contiguous()
    if is_plain(logits, labels):
        losses = _CrossEntropy.apply(matrix.contiguous(), flat_labels, options)
    else:
        losses = reference.cross_entropy(matrix, flat_labels, *options)
    return losses.view(labels.shape) if divisor is None else losses.sum() / divisor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    num_items_in_batch: Tensor | float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), labels)`, holding the logits of only a chunk of rows at a time.

    Args:
        hidden: A tensor of (..., features).
        weight: The output layer, of (classes, features).
        labels: The classes, of (...).
        bias: A vector of classes, or None.
        ignore_index: The label that adds nothing to the loss.
        label_smoothing: As in torch's `cross_entropy`.
        reduction: "mean", "sum" or "none".
        num_items_in_batch: What "mean" divides by, in place of the number of labels that count.
        softcap: If given, the logits first become `softcap * tanh(logits / softcap)`.

    Returns:
        The loss in fp32: one number, or with "none" one for each label.
    """
    check_rows("hidden", hidden)
    check_float("weight", weight, hidden.device)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"weight has the shape {tuple(weight.shape)}; it must be (classes, {hidden.shape[-1]}).")
    check_shape("bias", bias, weight.shape[:1], hidden.device)
    options = _checked_options(hidden, weight.shape[0], labels, ignore_index, label_smoothing, softcap)
    divisor = _divisor(labels, ignore_index, reduction, num_items_in_batch)
    matrix, flat_labels = hidden.reshape(labels.numel(), hidden.shape[-1]), labels.reshape(-1).long().contiguous()
    matrix, weight, bias = _in_one_dtype(matrix, weight, bias)

    if not is_plain(matrix, weight, bias, labels):
        losses = reference.cross_entropy(F.linear(matrix, weight, bias), flat_labels, *options)
    elif divisor is not None and weight.dtype is not torch.float16 and torch.is_grad_enabled():
        scale = matrix.new_ones((), dtype=torch.float32) / divisor
        return LinearLossSum.apply(matrix, weight, bias, flat_labels, scale, options)
    else:
        losses = LinearLosses.apply(matrix, weight, bias, flat_labels, options)
    return losses.view(labels.shape) if divisor is None else losses.sum() / divisor


def _checked_options(
    rows: Tensor, classes: int, labels: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> Options:
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must be class indices, not {getattr(labels, 'dtype', type(labels).__name__)}.")
    if labels.shape != rows.shape[:-1]:
        raise ValueError(f"labels has the shape {tuple(labels.shape)}; it must be {tuple(rows.shape[:-1])}.")
    if labels.device != rows.device:
        raise ValueError(f"labels is on {labels.device}, but the other tensors are on {rows.device}.")
    if classes == 0:
        raise ValueError("There must be at least one class.")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be between 0 and 1.")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None.")
    return Options(ignore_index, smoothing, softcap or 0.0)


def _divisor(labels: Tensor, ignore_index: int, reduction: str, count: Tensor | float | None) -> Tensor | float | None:
    """What the sum of the losses is divided by, or None to keep them apart."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}; it must be "mean", "sum" or "none".')
    if count is not None and reduction != "mean":
        raise ValueError(f'num_items_in_batch needs the reduction "mean", not {reduction!r}.')
    if reduction != "mean":
        return 1.0 if reduction == "sum" else None
    if count is None:
        return (labels.long() != ignore_index).sum()
    return count.to(labels.device).reshape(()) if isinstance(count, Tensor) else count


def _in_one_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """What torch's linear does: cast under autocast, and otherwise insist."""
    if (dtype := autocast_dtype(hidden)) is not None:
        return hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype is not hidden.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but hidden is {hidden.dtype}. Cast one to the other.")
    return hidden, weight, bias


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, options: Options) -> Tensor:
        losses, stats = row_losses(logits, labels, options)
        ctx.save_for_backward(logits, labels, stats)
        ctx.options = options
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_losses: Tensor) -> Any:
        logits, labels, stats = ctx.saved_tensors
        grad = torch.empty_like(logits)  # Not in place: the caller may still want its logits.
        row_gradients(logits, labels, ctx.options, stats, grad_losses.contiguous(), grad)
        return grad, None, None
