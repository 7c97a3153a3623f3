"""scaled_masked_softmax and scaled_causal_softmax in plain torch."""

import torch
from torch import Tensor

from dsbackend_kernels.operators import widened


def softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is None:
        queries, keys = x.shape[-2:]
        mask = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    scores = (widened(x) * scale).masked_fill(mask, -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(x.dtype)
