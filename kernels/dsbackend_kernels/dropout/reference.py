"""bias_dropout_add in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, p: float) -> Tensor:
    return F.dropout(x if bias is None else (x + bias).to(x.dtype), p) + residual
