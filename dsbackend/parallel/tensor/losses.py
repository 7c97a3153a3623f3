"""Cross-entropy over logits whose vocabulary is sharded. The ranks exchange two numbers a token, and not the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel.collectives import gather_along
from dsbackend.parallel.tensor.grid import current_grid, sequence_first_layers
from dsbackend.sharding.layout import part_sizes


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    batch_dim: int | None = None,
) -> Tensor:
    """torch's `cross_entropy`, in fp32, of logits whose classes are sharded over the tensor-parallel ranks.

    Args:
        logits: A column layer's output, of shape (..., this rank's classes).
        labels: Class numbers in the full vocabulary, of shape (...).
        vocab_size: The number of classes. Without it the ranks exchange their counts on the host in every call.
        ignore_index: The label of a token that has no loss.
        label_smoothing: As in torch.
        reduction: "mean", "sum" or "none".
        batch_dim: The labels' batch dimension, by default 0. On a grid the logits have only some samples, and the
            labels all.

    Returns:
        The loss, which is the same on every rank.
    """
    check_reduction(reduction)
    grid = current_grid()
    group = grid.rows.group
    sizes = part_sizes(vocab_size, grid.rows.size) if vocab_size else class_counts(logits, group)
    if grid.is_1d:
        losses = token_losses(logits, labels, group, sizes, ignore_index, label_smoothing)
    else:
        if batch_dim is None and labels.dim() == 1 and sequence_first_layers:
            raise UsageError(
                "On a grid with sequence_dim=0, flattened logits and labels are in different orders. Give them "
                "unflattened, with batch_dim=1. If there is one label for each sample, pass batch_dim=0."
            )
        batch_dim = batch_dim or 0
        _find_out_of_range(labels, sum(sizes), ignore_index)  # So that every rank raises.
        own = token_losses(logits, grid.split_batch(labels, batch_dim), group, sizes, ignore_index, label_smoothing)
        losses = grid.gather_batch(own, batch_dim)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum()


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f'reduction is {reduction!r}. It should be "mean", "sum" or "none".')


def class_counts(logits: Tensor, group: Group | None) -> list[int]:
    """The size of the last dimension on each rank."""
    width = logits.shape[-1]
    return [width] if group is None else control.all_gather_json(group, width, "the widths of a tensor's shards")


def token_losses(
    logits: Tensor, labels: Tensor, group: Group | None, sizes: Sequence[int], ignore_index: int, smoothing: float = 0.0
) -> Tensor:
    """One loss per label. `sizes` gives each rank's number of classes.

    A label that is out of range is an IndexError on the CPU, and NaN on a GPU, where a check would wait for it, and
    in compiled code.
    """
    rank = 0 if group is None else group.rank
    total = sum(sizes)
    if logits.shape != (*labels.shape, sizes[rank]):
        raise UsageError(
            f"For labels of shape {list(labels.shape)} and {total} classes this rank's logits should have the shape "
            f"{[*labels.shape, sizes[rank]]}, but they have {list(logits.shape)}."
        )
    is_out_of_range = _find_out_of_range(labels, total, ignore_index)
    own_labels = labels.reshape(-1, 1).long() - sum(sizes[:rank])
    terms = _LocalTerms.apply(logits.reshape(-1, sizes[rank]), own_labels, total, smoothing).unsqueeze(0)
    log_sums, target_logits = (terms if group is None else gather_along(terms, 0, group)).unbind(1)
    losses = (log_sums.logsumexp(0) - target_logits.sum(0)).view(labels.shape)
    return (losses * torch.where(is_out_of_range, torch.nan, 1.0)).masked_fill(labels == ignore_index, 0)


def _find_out_of_range(labels: Tensor, total: int, ignore_index: int) -> Tensor:
    is_out_of_range = (labels != ignore_index) & ((labels < 0) | (labels >= total))
    if not torch.compiler.is_compiling() and labels.is_cpu and is_out_of_range.any():
        raise IndexError(f"The label {int(labels[is_out_of_range][0])} is outside the {total} classes.")
    return is_out_of_range


class _LocalTerms(torch.autograd.Function):
    """For each token, the logsumexp of this rank's logits, and their sum weighted by the target distribution."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, total: int, smoothing: float) -> Tensor:
        is_own = (labels >= 0) & (labels < logits.shape[1])
        labels = labels.masked_fill(~is_own, 0)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        peak = logits.amax(1, keepdim=True).to(dtype).clamp_(min=torch.finfo(dtype).min)
        powers = logits.to(dtype, copy=True).sub_(peak).exp_()
        sums = powers.sum(1, keepdim=True).clamp_(min=1)  # It is 0 if all of this rank's logits are -inf.
        target_logits = logits.gather(1, labels).to(dtype).masked_fill_(~is_own, 0) * (1 - smoothing)
        if smoothing:
            target_logits += logits.sum(1, keepdim=True, dtype=dtype) * (smoothing / total)
        ctx.save_for_backward(powers, sums, labels, is_own)
        ctx.smoothing = smoothing
        ctx.total = total
        return torch.stack([peak + sums.log(), target_logits])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        powers, sums, labels, is_own = ctx.saved_tensors
        grad_log_sum, grad_target = grad.unbind()
        result = powers * (grad_log_sum / sums)
        if ctx.smoothing:
            result += grad_target * (ctx.smoothing / ctx.total)
        return result.scatter_add_(1, labels, grad_target * is_own * (1 - ctx.smoothing)), None, None, None
