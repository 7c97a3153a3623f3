"""transformers' key-value caches, which a block appends to. It must not do so twice, and the compiler must not see it.

A block indexes the cache with its own number, so with one the compiler would make a graph for each block.
"""

import copy
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from dsbackend.errors import UsageError
from dsbackend.patching.classes import comes_from
from dsbackend.patching.forwards import Forward

_LEFT_EMPTY = "_ds_is_left_empty"
_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")
# These replace their tensors on an update, and never write into them.
_APPENDING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class DefaultCache:
    """In training, the blocks of a model do not fill a cache that the call has not asked for.

    The model still makes that cache, because without one it would take positions that start again for packed documents.
    """

    def __init__(self) -> None:
        self._is_unasked = False

    def around_model(self, model: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_left_empty, (*args, *kwargs.values()))):
            raise UsageError(
                "This key-value cache is empty. With dsbackend.recompute or dsbackend.compile, a model in training "
                "fills its cache only if asked to. Pass use_cache=True in the call that returned it."
            )
        kind: type = type(model)
        names = _argument_names(kind)
        given = dict(zip(names, args, strict=False)) | kwargs
        is_asked = any(given.get(name) is not None for name in _CACHE_ARGUMENTS)
        if self._is_unasked or is_asked or not (model.training and torch.is_grad_enabled() and "use_cache" in names):
            return inner(*args, **kwargs)
        self._is_unasked = True
        try:
            return inner(*args, **kwargs)
        finally:
            self._is_unasked = False

    def around_block(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return inner(*map(self._withheld, args), **{name: self._withheld(value) for name, value in kwargs.items()})

    def _withheld(self, value: Any) -> Any:
        """The mark stays, because a checkpoint around the block calls it again after the model has returned."""
        if self._is_unasked and is_cache(value):
            setattr(value, _LEFT_EMPTY, True)
        return None if _is_left_empty(value) else value


def _is_left_empty(value: object) -> bool:
    return is_cache(value) and getattr(value, _LEFT_EMPTY, False)


def is_cache(value: object) -> bool:
    """The mapping in which some models' layers pass keys on within one forward is not a cache."""
    is_plain = isinstance(value, torch.Tensor | tuple | int | Mapping | None)
    return not is_plain and comes_from(value, "transformers.cache_utils")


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
