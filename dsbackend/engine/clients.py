"""Telling which client runs the training loop."""

import os

from torch import nn


def is_lightning_module(model: nn.Module) -> bool:
    return any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)


def is_under_accelerate() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
