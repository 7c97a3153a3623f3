"""Mends the places where a client's own code cannot work with an engine."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import safetensors.torch  # noqa: F401  It is patched below, and the client may import it later.
import torch.distributed as dist
from torch import Tensor, nn

from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.patching.functions import wrap_function
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.partitioned import Partitioned
from dsbackend.zero.trl_hash import patch_trl_hash

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def patch_clients(model: nn.Module) -> None:
    """Call it for each model that gets an engine."""
    _models.add(model)
    patch_trl_hash()
    wrap_function("transformers.trainer:Trainer._wrap_model", _drop_destroyed_engine)
    wrap_function("transformers.modeling_utils:PreTrainedModel.save_pretrained", _skip_ranks_without_weights)
    wrap_function("peft.peft_model:PeftModel.save_pretrained", _skip_ranks_without_weights)
    wrap_function("sentence_transformers.base.trainer:BaseTrainer._save", _save_on_the_writing_rank)
    wrap_function("safetensors.torch:_is_complete", _is_complete_or_a_parameter)


def _drop_destroyed_engine(wrap_model: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`Trainer.train` destroys the engine of an earlier `train` or `evaluate`, and would then go on to use it.

    Given the bare model, the Trainer makes a new engine.
    """
    if isinstance(model, DeepSpeedEngine) and model.runtime.is_closed:
        model = model.module
    return wrap_model(trainer, model, *args, **kwargs)


def _skip_ranks_without_weights(
    save_pretrained: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Accelerate's recipe calls `save_pretrained` on every rank, with a state dict that is None on all but rank 0.

    Those ranks have nothing to write, but would go through the model's own, partitioned state dict.
    """
    given = inspect.signature(save_pretrained).bind(model, *args, **kwargs).arguments | kwargs
    is_divided = any(isinstance(param, Partitioned) or spec_of(param).shards for param in model.parameters())
    lacks_weights = given.get("state_dict") is None and is_divided
    if lacks_weights and (not given.get("is_main_process", True) or ("state_dict" in given and dist.get_rank() > 0)):
        return None
    return save_pretrained(model, *args, **kwargs)


def _save_on_the_writing_rank(save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """sentence-transformers expects this call on rank 0 alone, but transformers 5 makes it on every rank.

    Only rank 0 has the consolidated weights, and the other ranks would write the same files. Rank 0 cannot run a
    partitioned model alone either, so its model card goes without the outputs of examples.
    """
    engine = trainer.model_wrapped
    if not isinstance(engine, DeepSpeedEngine) or engine.zero_optimization_stage() < 3:
        save(trainer, *args, **kwargs)
    elif trainer.args.should_save:
        card = trainer.model.model_card_data
        has_examples, card.generate_widget_examples = card.generate_widget_examples, False
        try:
            save(trainer, *args, **kwargs)
        finally:
            card.generate_widget_examples = has_examples


def _is_complete_or_a_parameter(is_complete: Callable[[Tensor], bool], tensor: Tensor) -> bool:
    """`save_model` and `load_model` refuse a view of a larger storage, which a parameter in a bucket is."""
    params = (param for model in _models for param in model.parameters())
    return is_complete(tensor) or any(p.numel() == tensor.numel() and p.data_ptr() == tensor.data_ptr() for p in params)
