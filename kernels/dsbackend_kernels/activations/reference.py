"""swiglu, geglu and bias_gelu in plain torch."""

import torch.nn.functional as F
from torch import Tensor

SILU, GELU_TANH, GELU_ERF = range(3)  # cpu.h and gpu.py use the same numbers.


def activation(x: Tensor, bias: Tensor | None, up: Tensor | None, kind: int) -> Tensor:
    if bias is not None:
        x = (x + bias).to(x.dtype)
    y = F.silu(x) if kind == SILU else F.gelu(x, approximate="tanh" if kind == GELU_TANH else "none")
    return y if up is None else y * up
