"""The two operators that both losses are made of, on a contiguous (rows, classes) matrix of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend_kernels.operators import kernel


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    softcap: float  # 0 for none.


_OPTIONS = "int classes, int ignore_index, float smoothing, float softcap"
_FAMILY = __name__.rpartition(".")[0]

_forward = kernel(
    _FAMILY, f"cross_entropy_forward(Tensor logits, Tensor labels, {_OPTIONS}, Tensor(a!) losses, Tensor(b!) stats)"
)
_backward = kernel(
    _FAMILY,
    f"cross_entropy_backward(Tensor logits, Tensor labels, {_OPTIONS}, Tensor stats, Tensor weights, Tensor(a!) grad)",
)


def row_losses(logits: Tensor, labels: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Each row's loss, and what its gradient needs: its largest logit, and the sum of exp(logit - largest)."""
    rows, classes = logits.shape
    losses, stats = logits.new_empty(rows, dtype=torch.float32), logits.new_empty((rows, 2), dtype=torch.float32)
    _forward(logits, labels, classes, *options, losses, stats)
    return losses, stats


def row_gradients(
    logits: Tensor, labels: Tensor, options: Options, stats: Tensor, weights: Tensor, out: Tensor
) -> None:
    """The gradient of `(losses * weights).sum()`. `out` may be `logits`."""
    _backward(logits, labels, logits.shape[1], *options, stats, weights, out)
