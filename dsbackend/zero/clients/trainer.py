"""Wrappers for transformers' Trainer, where a DeepSpeed config would change what it trains."""

import copy
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any


def divide_loss_once(
    training_step: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Some releases let the engine divide a loss by the accumulation steps that is already the window's share."""
    num_items = args[0] if args else kwargs.get("num_items_in_batch")
    if not (trainer.is_deepspeed_enabled and _is_divided_twice(trainer, num_items)):
        return training_step(trainer, model, inputs, *args, **kwargs)
    accelerator, backward = trainer.accelerator, trainer.accelerator.backward
    accelerator.backward = partial(backward, scale_wrt_gas=False)
    try:
        return training_step(trainer, model, inputs, *args, **kwargs)
    finally:
        accelerator.backward = backward


def _is_divided_twice(trainer: Any, num_items: Any) -> bool:
    release = _release()
    if not (4, 46, 2) <= release < (4, 49):
        return False
    # From 4.48 on, the Trainer itself divides any loss that is not a mean over the window's items.
    counts_items = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    return release >= (4, 48) or (num_items is not None and counts_items)


@cache
def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)))


def restore_training_sections(deepspeed_init: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """An `evaluate` before `train` deletes the config's optimizer, and gives its scheduler a length of zero steps.

    That happens before there is an engine, and so perhaps before any wrapper is installed. So both are read again.
    """
    source = trainer.args.deepspeed or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    has_only_evaluated = trainer.deepspeed is not None and trainer.deepspeed.basic_optimizer is None
    if has_only_evaluated and source != "none":
        current = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        original = copy.copy(current)
        original.config = sys.modules["accelerate.utils.deepspeed"].HfDeepSpeedConfig(source).config
        original.mismatches = []
        original.trainer_config_process(trainer.args)
        current.config |= {key: original.config[key] for key in ("optimizer", "scheduler") if key in original.config}
    return deepspeed_init(trainer, *args, **kwargs)
