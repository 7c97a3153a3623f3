"""Finding out whether user code has kept a view of gathered weights, so that it can go on reading it.

Freeing a bucket takes the memory from its storage. Autograd's saved views are safe, since backward gathers the weights
again before it reads them. A view in a list or an attribute is not. The storage's use count says that there are more
views than before the gather, but not whose. Only Python's collector can tell, which takes about 0.1 s, so each engine
remembers the answer for a kind of bucket and a count. A view that this misses raises when it is read: see
`Memory.free`.
"""

import gc
import sys
import weakref
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from dsbackend._torch_private import base_of, storage_id, storage_use_count, without_subclass_dispatch

_answers: weakref.WeakKeyDictionary[object, dict[Hashable, bool]] = weakref.WeakKeyDictionary()
_ONE_TENSOR = storage_use_count(torch.empty(1, device="cpu"))
_ONE_REFERENCE = sum(map(sys.getrefcount, {0: object()}.values()))


def count_tensors_on_storage(tensor: Tensor) -> int:
    """How many there are besides this one and its base."""
    return storage_use_count(tensor) - _ONE_TENSOR - (base_of(tensor) is not None)


def count_references(objects: Mapping[int, object]) -> int:
    """How many there are to the values, besides the mapping's own."""
    return sum(map(sys.getrefcount, objects.values())) - _ONE_REFERENCE * len(objects)


def has_kept_views(flat: Tensor, own: Sequence[Tensor], num_new_views: int, kind: Hashable, runtime: object) -> bool:
    """Whether a Python object holds a tensor on the storage of `flat`, other than `flat` and those in `own`."""
    if num_new_views <= 0:
        return False
    answers = _answers.setdefault(runtime, {})
    key = (kind, num_new_views, torch.is_grad_enabled())  # Autograd holds fewer views after backward.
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
