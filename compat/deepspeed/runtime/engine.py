"""`deepspeed.runtime.engine`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

from deepspeed.runtime.config import ADAM_OPTIMIZER, LAMB_OPTIMIZER
from dsbackend.engine.engine import DeepSpeedEngine

__all__ = [
    "ADAM_OPTIMIZER",
    "LAMB_OPTIMIZER",
    "DeepSpeedEngine",
    "DeepSpeedOptimizerCallable",
    "DeepSpeedSchedulerCallable",
]

DeepSpeedOptimizerCallable = Callable[[Iterable[Any]], Optimizer]
DeepSpeedSchedulerCallable = Callable[[Optimizer], Any]
