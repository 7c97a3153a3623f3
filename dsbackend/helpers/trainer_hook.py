"""Puts `trainer.py` around the Trainer's methods. Importing `deepspeed` does that, so this file stays light."""

from collections.abc import Callable
from typing import Any

from dsbackend.patching.functions import wrap_function
from dsbackend.patching.imports import when_imported


def watch_for_trainer() -> None:
    when_imported("transformers.trainer", _wrap_trainer)


def _wrap_trainer() -> None:
    wrap_function("transformers.trainer:Trainer.train", _train)
    for name in ("evaluate", "predict"):
        wrap_function(f"transformers.trainer:Trainer.{name}", _evaluate)


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return train(trainer, *args, **kwargs)
    from dsbackend.helpers.trainer import train_resumably

    return train_resumably(train, trainer, *args, **kwargs)


def _evaluate(evaluate: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return evaluate(trainer, *args, **kwargs)
    from dsbackend.helpers.trainer import without_preemption_dir

    with without_preemption_dir(trainer):
        return evaluate(trainer, *args, **kwargs)
