"""What we know of the transformers library. It is imported only on behalf of one of its models."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.errors import UnsupportedError
from dsbackend.patching.classes import comes_from, derives_from, full_name

Function = TypeVar("Function")

IGNORE_INDEX = -100  # The label of a token that has no loss.
# Sequence parallelism sets it on a model's modules. It is False if they run on the gathered sequence.
IS_SPLIT = "_ds_is_split"
_CAUSAL_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"

# The attributes by which attention modules reshape their activations.
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "n_local_heads")
_KEY_VALUE_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_local_kv_heads")
_HEADS_PER_KEY = ("num_key_value_groups", "n_rep")
_WIDTHS = ("split_size", "all_head_size", "embed_dim", "hidden_size")


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is stored as (inputs, outputs)."""
    return full_name(type(module)) == "transformers.pytorch_utils.Conv1D"


def is_pretrained_model(module: nn.Module) -> bool:
    return derives_from(module, "transformers.modeling_utils.PreTrainedModel")


def layer_configs(config: Any) -> list[Any]:
    """One for each layer if their sizes differ, as in Gemma 4, whose own config then raises when asked for a size."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def size_in(config: Any, *names: str) -> int:
    """The first of these fields that is a number other than 0, or else 0. Give it one of the `layer_configs`."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)


def head_counts(config: Any) -> tuple[int, int]:
    """The heads of queries and of keys, or 0. If the layers differ, the greatest numbers that divide all of theirs."""
    layers = layer_configs(config)
    heads = (size_in(layer, "num_attention_heads") for layer in layers)
    key_heads = (size_in(layer, "num_key_value_heads", "num_attention_heads") for layer in layers)
    return math.gcd(*heads), math.gcd(*key_heads)


def experts_per_token(config: Any) -> int:
    """Or 0. The families name it differently."""
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return max(size_in(layer, *names) for layer in layer_configs(config))


def is_config(value: object) -> bool:
    return comes_from(value, "transformers.configuration_utils")


def declared_fp32_names(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """What a transformers model lists as needing fp32 when the rest is in `dtype`."""
    attributes = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    # Not through getattr, which wrappers forward to the model within.
    lists = [vars(module).get(name) or getattr(type(module), name, None) for name in attributes]
    return [name for names in lists if isinstance(names, list | tuple | set) for name in names]


def tp_plan_of(module: nn.Module) -> Mapping[str, str]:
    """The module's own tensor-parallel plan. Any module may be given a `_tp_plan`.

    The public `tp_plan` is not read: wrappers forward it to the model within, whose names are not theirs.
    """
    return vars(module).get("_tp_plan") or getattr(type(module), "_tp_plan", None) or {}


class _CheckpointedInputs:
    """Shows listeners the hidden states that enter each checkpointed layer. It patches the layers only meanwhile."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[Tensor], None]] = []

    @contextmanager
    def __call__(self, listener: Callable[[Tensor], None]) -> Iterator[None]:
        with nullcontext() if self._listeners else self._patched():
            self._listeners.append(listener)
            try:
                yield
            finally:
                self._listeners.pop()

    @contextmanager
    def _patched(self) -> Iterator[None]:
        layer_class: Any = getattr(sys.modules.get("transformers"), "GradientCheckpointingLayer", None)
        if layer_class is None:
            yield
            return
        plain_call = layer_class.__call__

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if layer.gradient_checkpointing and layer.training and args and isinstance(args[0], Tensor):
                self._listeners[-1](args[0])
            return plain_call(layer, *args, **kwargs)

        layer_class.__call__ = call
        try:
            yield
        finally:
            layer_class.__call__ = plain_call


watch_checkpointed_inputs = _CheckpointedInputs()


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def attention_functions() -> Mapping[str, Any]:
    """By the name that a model's config selects."""
    from transformers import modeling_utils

    return getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})  # It came with transformers 4.48.


def eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The attention function that a module uses under "eager"."""
    kind: type = type(module)
    return _eager_attention_of(kind)(module, *args, **kwargs)


@cache
def _eager_attention_of(kind: type) -> Callable[..., Any]:
    """A family defines its own, and sometimes one for each tower. The module's methods name the one that it uses."""
    methods = (
        inspect.unwrap(each) for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)
    )
    for method in filter(inspect.isfunction, methods):
        for name in method.__code__.co_names:
            if "eager" in name and callable(method.__globals__.get(name)):
                return method.__globals__[name]
    raise UnsupportedError(f'The "eager" attention of {kind.__name__} cannot be found. Load the model with "sdpa".')


def supports_sdpa(model: Any) -> bool:
    return getattr(model, "_supports_sdpa", True)


@contextmanager
def replaced_attention(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Within this, models that use `name`, "sdpa" or "eager", call `function(transformers' own, *arguments)`."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    before = ALL_ATTENTION_FUNCTIONS.get(name)
    ALL_ATTENTION_FUNCTIONS[name] = partial(function, eager_attention if name == "eager" else sdpa_attention_forward)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
        if before is not None and ALL_ATTENTION_FUNCTIONS.get(name) is not before:
            ALL_ATTENTION_FUNCTIONS[name] = before


def scales_rotary_by_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding that picks its frequencies by the largest position that it is given."""
    kinds = str(vars(module).get("rope_type"))  # A name, or one for each kind of layer.
    return "Rotary" in type(module).__name__ and ("dynamic" in kinds or "longrope" in kinds)


def portable_config(config: Any, copies: dict[int, Any], attention: str | None = None) -> Any:
    """A copy of a model's config that selects code which runs on any device, in any dtype.

    `copies` has those made so far, by the original's id, so that modules which shared a config still do.
    """
    if id(config) not in copies:
        result = copies[id(config)] = copy.copy(config)
        for name, value in vars(config).items():
            if is_config(value):
                vars(result)[name] = portable_config(value, copies, attention)
        own = "sdpa" if attention_implementation(config) == "sdpa" else "eager"
        result._attn_implementation_internal = attention or own
        result._experts_implementation_internal = "eager"
        result._ds_is_portable = True
    return copies[id(config)]


def is_portable(config: Any) -> bool:
    """Whether `portable_config` made it, so that its module is a probe's copy and must talk to no other rank."""
    return getattr(config, "_ds_is_portable", False)


def head_size_of(attention: nn.Module) -> int | None:
    sizes = (getattr(attention, name, None) for name in _HEAD_SIZES)
    return next((size for size in sizes if isinstance(size, int)), None)


def shard_head_counts(holder: object, heads: int, key_heads: int, head_size: int, degree: int) -> None:
    """Make the attributes of an attention module, or of its config, describe one of `degree` ranks' heads."""
    local_heads = heads // degree
    local_key_heads = max(key_heads // degree, 1)
    changes = {
        _HEAD_COUNTS: (heads, local_heads),
        _KEY_VALUE_HEAD_COUNTS: (key_heads, local_key_heads),
        _HEADS_PER_KEY: (heads // key_heads, local_heads // local_key_heads),
        _WIDTHS: (heads * head_size, local_heads * head_size),
    }
    for names, (full, local) in changes.items():
        for name in names:
            if vars(holder).get(name) == full:
                setattr(holder, name, local)


def computes_causal_loss(function: Function) -> Function:
    """Mark a function as equal to transformers' next-token loss, so that other transforms treat it as that."""
    function.ds_is_causal_loss = True  # type: ignore[attr-defined]
    return function


def is_causal_loss(function: object) -> bool:
    return full_name(function) == _CAUSAL_LOSS or getattr(function, "ds_is_causal_loss", False)


def next_tokens(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """What each position of a causal model is to predict. transformers' `labels` are not shifted yet."""
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
