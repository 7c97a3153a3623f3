"""Puts `trainer.train_resumably` around `Trainer.train`. Importing `deepspeed` does that, so this file stays light."""

from collections.abc import Callable
from typing import Any

from dsbackend.patching.functions import wrap_function
from dsbackend.patching.imports import when_imported


def watch_for_trainer() -> None:
    when_imported("transformers.trainer", lambda: wrap_function("transformers.trainer:Trainer.train", _train))


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return train(trainer, *args, **kwargs)
    from dsbackend.helpers.trainer import train_resumably

    return train_resumably(train, trainer, *args, **kwargs)
