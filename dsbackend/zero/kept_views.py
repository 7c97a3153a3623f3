"""Finding out whether user code has kept a view of gathered weights.

Freeing a bucket shrinks its storage to nothing, and reading a view of that would crash the process. Autograd's saved
views are safe, since backward gathers the weights again before it reads them. A view in a list or an attribute is
not. The storage's use count says that there are more views than before the gather, but not whose. Only Python's
collector can tell, which takes about 0.1 s, so its answer is remembered for each kind of bucket and count.
"""

import gc
import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from dsbackend._torch_private import storage_id, without_subclass_dispatch

_forward_answers: dict[Hashable, bool] = {}
_engine_answers: weakref.WeakKeyDictionary[object, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


def has_kept_views(flat: Tensor, own: Sequence[Tensor], num_new_views: int, kind: Hashable, runtime: object) -> bool:
    """Whether a Python object holds a tensor on the storage of `flat`, other than `flat` and those in `own`."""
    if num_new_views <= 0:
        return False
    # What a forward saves depends on the layers. What is left after backward depends on the loop, which may retain its
    # graph, so that answer holds for one engine only.
    answers = _forward_answers if torch.is_grad_enabled() else _engine_answers.setdefault(runtime, {})
    key = (kind, num_new_views)
    if key not in answers:
        answers[key] = _is_any_view_held(storage_id(flat), {id(flat), *map(id, own)})
    return answers[key]


def _is_any_view_held(storage: int, own: set[int]) -> bool:
    with without_subclass_dispatch():
        views = tuple(
            tensor
            for tensor in gc.get_objects()
            if type(tensor) in (Tensor, torch.nn.Parameter) and id(tensor) not in own and _lies_in(tensor, storage)
        )
    if not views:
        return False
    safe = {id(views), *_held_for_backward()}
    return any(id(holder) not in safe for holder in gc.get_referrers(*views))


def _held_for_backward() -> list[int]:
    """The ids of what holds the attributes of a custom autograd function's `ctx`, where bitsandbytes keeps weights."""
    contexts = [each for each in gc.get_objects() if issubclass(type(each), FunctionCtx)]
    containers = [value for ctx in contexts for value in vars(ctx).values() if type(value) is tuple]
    return [*map(id, contexts), *(id(vars(ctx)) for ctx in contexts), *map(id, containers)]


def _lies_in(tensor: Tensor, storage: int) -> bool:
    try:
        return storage_id(tensor) == storage
    except (RuntimeError, NotImplementedError):  # Sparse tensors and those of `torch.func` have no storage.
        return False
