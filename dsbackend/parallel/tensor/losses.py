"""Cross-entropy over logits whose vocabulary is sharded. The ranks exchange two numbers a token, and not the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel.collectives import all_gather
from dsbackend.parallel.groups import tensor_group
from dsbackend.sharding.layout import part_sizes


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """torch's `cross_entropy`, in fp32, of logits whose classes are sharded over the tensor-parallel ranks.

    Args:
        logits: A column layer's output, of shape (..., this rank's classes).
        labels: Class numbers in the full vocabulary, of shape (...).
        vocab_size: The number of classes. Without it the ranks exchange their counts on the host in every call.
        ignore_index: The label of a token that has no loss.
        label_smoothing: As in torch.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss, which is the same on every rank.
    """
    check_reduction(reduction)
    group = tensor_group()
    sizes = part_sizes(vocab_size, group.size if group else 1) if vocab_size else class_counts(logits, group)
    losses = token_losses(logits, labels, group, sizes, ignore_index, label_smoothing)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum()


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f'reduction is {reduction!r}. It should be "mean", "sum" or "none".')


def class_counts(logits: Tensor, group: Group | None) -> list[int]:
    return (
        control.all_gather_json(group, logits.shape[-1], "a vocabulary-parallel loss") if group else [logits.shape[-1]]
    )


@torch.compiler.disable
def token_losses(
    logits: Tensor, labels: Tensor, group: Group | None, sizes: Sequence[int], ignore_index: int, smoothing: float = 0.0
) -> Tensor:
    """One loss per label. `sizes` gives each rank's number of classes.

    A label that is out of range is an IndexError on the CPU, and NaN on a GPU, where a check would wait for it.
    """
    rank = group.rank if group else 0
    total = sum(sizes)
    if logits.shape != (*labels.shape, sizes[rank]):
        raise UsageError(
            f"For labels of shape {list(labels.shape)} and {total} classes this rank's logits should have the shape "
            f"{[*labels.shape, sizes[rank]]}, but they have {list(logits.shape)}."
        )
    counts = labels != ignore_index
    is_out_of_range = counts & ((labels < 0) | (labels >= total))
    if labels.is_cpu and is_out_of_range.any():
        raise IndexError(f"The label {int(labels[is_out_of_range][0])} is outside the {total} classes.")
    own_labels = labels.reshape(-1, 1).long() - sum(sizes[:rank])
    losses = _SplitCrossEntropy.apply(logits.reshape(-1, sizes[rank]), own_labels, group, total, smoothing)
    return (losses.view(labels.shape) * torch.where(is_out_of_range, torch.nan, 1.0)).masked_fill(~counts, 0)


class _SplitCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: Group | None, total: int, smoothing: float) -> Tensor:
        is_own = (labels >= 0) & (labels < logits.shape[1])
        labels = labels.masked_fill(~is_own, 0)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        peak = logits.amax(1, keepdim=True).to(dtype).clamp_(min=torch.finfo(dtype).min)
        powers = logits.to(dtype, copy=True).sub_(peak).exp_()
        target_logits = logits.gather(1, labels).to(dtype).masked_fill_(~is_own, 0) * (1 - smoothing)
        if smoothing:
            target_logits += logits.sum(1, keepdim=True, dtype=dtype) * (smoothing / total)

        parts = torch.stack([peak + powers.sum(1, keepdim=True).log_(), target_logits]).unsqueeze(0)
        if group:
            parts = all_gather(parts, 0, group)
        log_sum = parts[:, 0].logsumexp(0)
        ctx.save_for_backward(powers, (peak - log_sum).exp_(), labels, is_own)
        ctx.smoothing = smoothing
        ctx.total = total
        return (log_sum - parts[:, 1].sum(0)).squeeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        powers, to_probability, labels, is_own = ctx.saved_tensors
        grad = grad.unsqueeze(1)
        result = powers * (to_probability * grad)
        if ctx.smoothing:
            result -= grad * (ctx.smoothing / ctx.total)
        return result.scatter_add_(1, labels, grad * is_own * (ctx.smoothing - 1)), None, None, None, None
