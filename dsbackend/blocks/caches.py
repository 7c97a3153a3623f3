"""transformers' key-value caches, which a block appends to. It must not do so twice, and the compiler must not see it.

A block indexes the cache with its own number, so with one the compiler would make a graph for each block.
"""

import copy
import inspect
from functools import cache
from typing import Any

import torch
from torch import nn

from dsbackend.patching.transformers import comes_from

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")
# These replace their tensors on an update, and never write into them.
_APPENDING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def without_default_cache(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """In training a model makes a cache only if the call asks for one, as under transformers' checkpointing."""
    names = _argument_names(type(model))
    if not (model.training and torch.is_grad_enabled() and "use_cache" in names):
        return args, kwargs
    given = dict(zip(names, args, strict=False)) | kwargs
    if any(given.get(name) is not None for name in _CACHE_ARGUMENTS):
        return args, kwargs
    if (position := names.index("use_cache")) < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, kwargs | {"use_cache": False}


def is_cache(value: object) -> bool:
    return not isinstance(value, torch.Tensor | tuple | int | None) and comes_from(value, "transformers.cache_utils")


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(is_cache, (*args, *kwargs.values())))


def can_snapshot(kv_cache: Any) -> bool:
    if type(kv_cache).__name__ == "EncoderDecoderCache":
        return can_snapshot(kv_cache.self_attention_cache) and can_snapshot(kv_cache.cross_attention_cache)
    if type(kv_cache).__name__ != "DynamicCache" or getattr(kv_cache, "offloading", False):
        return False
    return all(type(layer).__name__ in _APPENDING_LAYERS for layer in kv_cache.layers)


def snapshot(value: Any) -> Any:
    """A cache that goes on from where this one is now, without changing it. They share their tensors."""
    if type(value) is list:
        return [snapshot(item) for item in value]
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if not is_cache(value):
        return value
    result = copy.copy(value)
    vars(result).update(snapshot(vars(value)))
    return result


@cache
def _argument_names(kind: type[nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]
