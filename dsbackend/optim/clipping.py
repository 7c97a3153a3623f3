"""The factor that unscales and clips the gradients or, after an overflow, skips them."""

import torch
from torch import Tensor


def gradient_factor(norm: Tensor, unscale: float, limit: float) -> Tensor:
    """What to multiply the gradients by, given their unscaled norm. NaN if that is not finite."""
    clipping = (limit / (norm + 1e-6)).clamp_(max=1.0) if limit else torch.ones_like(norm)
    return torch.where(norm.isfinite(), clipping * unscale, torch.nan)
