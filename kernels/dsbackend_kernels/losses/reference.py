"""cross_entropy in plain torch: the definition, then the two row kernels, which keep the fallback small in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsbackend_kernels.operators import widened


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, softcap: float) -> Tensor:
    scores = _capped(logits, softcap)
    return F.cross_entropy(scores, labels, ignore_index=ignore_index, label_smoothing=smoothing, reduction="none")


def cross_entropy_forward(
    logits: Tensor, labels: Tensor, classes: int, ignore_index: int, smoothing: float, softcap: float,
    losses: Tensor, stats: Tensor,
) -> None:  # fmt: skip
    losses.copy_(cross_entropy(logits, labels, ignore_index, smoothing, softcap))  # Our backward needs no stats.


def cross_entropy_backward(
    logits: Tensor, labels: Tensor, classes: int, ignore_index: int, smoothing: float, softcap: float,
    stats: Tensor, weights: Tensor, grad: Tensor,
) -> None:  # fmt: skip
    scores, ignored = _capped(logits, softcap), (labels == ignore_index).unsqueeze(1)
    result = scores.softmax(1).sub_(smoothing / classes)
    targets = labels.unsqueeze(1).masked_fill(ignored, 0)
    result.scatter_(1, targets, result.gather(1, targets) - (1 - smoothing))
    if softcap:
        result *= 1 - (scores / softcap).square_()
    grad.copy_(result.mul_(weights.unsqueeze(1)).masked_fill_(ignored, 0))


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return torch.tanh(widened(logits) / softcap) * softcap if softcap else widened(logits)
