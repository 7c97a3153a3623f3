"""Mends the places where a client's own code cannot work with a sharded model or with its engine."""

import hashlib
import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import safetensors.torch  # noqa: F401  It is patched below, and the client may import it later.
import torch.distributed as dist
from torch import Tensor, nn

from dsbackend.patching.functions import wrap_function
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.clients.trainer import divide_loss_once, restore_training_sections
from dsbackend.zero.expert_init import initializing_own_experts
from dsbackend.zero.gather_on_use import gathering_on_use
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.partitioned import Partitioned, gather_during_init
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.stage3.runtime import ShardedRuntime

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def patch_clients(model: nn.Module | None = None) -> None:
    """Call it before any weight is partitioned, and with each model that gets an engine."""
    if model is not None:
        _models.add(model)
    for target, wrapper in _WRAPPERS.items():
        wrap_function(target, wrapper)


def _gather_on_use(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this function, so the partitioned weights that it uses are gathered as within `zero.Init`."""
    with nullcontext() if gather_during_init.get() else gathering_on_use():
        return function(*args, **kwargs)


def _initialize_gathering(initialize_weights: Callable[[nn.Module], None], model: nn.Module) -> None:
    """`from_pretrained` runs all initializers after `zero.Init` has ended, and many read a weight or its shape."""
    _gather_on_use(initializing_own_experts(model)(initialize_weights), model)


def _hash_gathering(hash_module: Callable[[nn.Module], str], model: nn.Module) -> str:
    """TRL keys its cache of reference log-probabilities by this hash, on every rank.

    It takes a state dict, which `_gather_on_use` would gather all at once. Here one tensor is gathered at a time.
    """
    if not any(isinstance(param, Partitioned) for param in model.parameters()):
        return hash_module(model)
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        with GatheredParameters(tensor):
            holder = nn.Module()
            holder.register_buffer("values", tensor.detach())
            digest.update(hash_module(holder).encode())
    return digest.hexdigest()


def _drop_destroyed_engine(wrap_model: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`Trainer.train` destroys the engine of an earlier `train` or `evaluate`, and would then go on to use it.

    Given the bare model, the Trainer makes a new engine.
    """
    if (runtime := _runtime_of(model)) and runtime.is_closed:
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
    if not isinstance(_runtime_of(trainer.model_wrapped), ShardedRuntime):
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


def _runtime_of(model: Any) -> Runtime | None:
    """None unless the model is an engine."""
    runtime = vars(model).get("runtime")
    return runtime if isinstance(runtime, Runtime) else None


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "transformers.modeling_utils:PreTrainedModel.initialize_weights": _initialize_gathering,
    # For an 8-bit optimizer these tell the embeddings apart by their addresses.
    "transformers.trainer:Trainer.create_optimizer": _gather_on_use,
    "axolotl.core.trainers.mixins.optimizer:OptimizerMixin.create_optimizer": _gather_on_use,
    "transformers.trainer:Trainer._wrap_model": _drop_destroyed_engine,
    "transformers.trainer:Trainer.training_step": divide_loss_once,
    "transformers.trainer:deepspeed_init": restore_training_sections,
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": _skip_ranks_without_weights,
    "peft.peft_model:PeftModel.save_pretrained": _skip_ranks_without_weights,
    # The trainers import the function by name.
    **{f"trl.trainer.{module}:hash_module": _hash_gathering for module in ("utils", "dpo_trainer", "kto_trainer")},
    "sentence_transformers.base.trainer:BaseTrainer._save": _save_on_the_writing_rank,
    "safetensors.torch:_is_complete": _is_complete_or_a_parameter,
}
