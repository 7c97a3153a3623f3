"""The Lamb classes, where DeepSpeed programs look for them."""

from dsbackend.optim.optimizers import FusedLamb

__all__ = ["FusedLamb"]
