"""rms_norm and layer_norm in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from dsbackend_kernels.operators import widened


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    centre: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    y = (F.layer_norm if centre else F.rms_norm)(widened(total), x.shape[-1:], eps=eps)
    if weight is not None:
        y = y * (widened(weight) + offset)
    if bias is not None:
        y = y + bias
    return y.to(x.dtype) if residual is None else (y.to(x.dtype), total)
