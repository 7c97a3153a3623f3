"""`param.grad` within an accumulation window at stages 0 and 1, where it is this rank's own sum.

Masks and fixed factors commute with the mean over the ranks, so they may be applied to it. A clip does not. torch's
clipping functions reduce first, but one that is written by hand begins with a read, which must not start a collective.
So it raises when it comes to its edit.
"""

from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from dsbackend._torch_private import allow_foreach, storage_id, tree_leaves, without_subclass_dispatch
from dsbackend.errors import UsageError
from dsbackend.zero.operations import name_of

_CLAMPS = {"clamp_", "clamp_min_", "clamp_max_", "clip_"}
_SCALINGS = {"mul_", "div_", "multiply_", "divide_"}
_NAME_THE_CLASS = {"reduce_ex", "deepcopy", "repr"}


class LocalSum(Tensor):
    """The class of such a gradient and of its views, from the end of a backward until `release`."""

    _watched: ClassVar[list[Tensor]] = []
    _was_read: ClassVar[bool] = False

    @classmethod
    def watch(cls, params: Iterable[Tensor]) -> None:
        grads = [grad for grad in map(attrgetter("grad"), params) if type(grad) is Tensor]
        any(map(setattr, grads, repeat("__class__"), repeat(cls)))
        cls._watched += grads

    @classmethod
    def release(cls) -> None:
        any(map(setattr, cls._watched, repeat("__class__"), repeat(Tensor)))
        cls._watched.clear()
        cls._was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func).removeprefix("_foreach_"), kwargs or {}
        with without_subclass_dispatch():
            if name in _NAME_THE_CLASS:
                args = (args[0].detach(), *args[1:])
            elif name == "all_reduce":  # User code averages the gradients itself.
                cls.release()
            elif name in _CLAMPS or (cls._was_read and name in _SCALINGS and _is_one_factor(args[1:])):
                _refuse_on(args[0], name)
            result = func(*args, **kwargs)
            if not name.endswith("_"):
                cls._note_result(result, args)
        return result

    @classmethod
    def _note_result(cls, result: Any, args: Any) -> None:
        storages = {storage_id(each) for each in tree_leaves(args) if type(each) is cls and not each.is_sparse}
        for tensor in (each for each in tree_leaves(result) if type(each) is Tensor):
            if tensor.is_sparse or storage_id(tensor) not in storages:
                cls._was_read = True
            else:
                tensor.__class__ = cls
                cls._watched.append(tensor)


allow_foreach(LocalSum)


def _is_one_factor(operands: Any) -> bool:
    """A factor of 1 is that of a clip whose limit was not reached, or of a read with an infinite limit."""
    factors = [torch.as_tensor(each) for each in tree_leaves(operands)]
    return any(factor.numel() == 1 and factor.isfinite() and factor != 1 for factor in factors)


def _refuse_on(targets: Any, name: str) -> None:
    if any(type(each) is LocalSum for each in tree_leaves(targets)):
        raise UsageError(
            f"`{name}` would clip or scale this rank's own part of a gradient by that part's size: at stages 0 and 1 "
            "the ranks average their gradients only at the end of an accumulation window. Edit them when "
            "engine.is_gradient_accumulation_boundary(), or first call engine.allreduce_gradients() on every rank."
        )
