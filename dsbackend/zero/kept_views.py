"""Finding out whether user code has kept a view of gathered weights, so that it can go on reading it.

Freeing a bucket takes the memory from its storage. Autograd's saved views are safe, since backward gathers the weights
again before it reads them. A view in a list or an attribute is not. The storage's use count says that there are more
views than before the gather, but not whose. As a rule the unit's graph accounts for all of them. Otherwise only
Python's collector can tell, which takes about 0.1 s. Each engine remembers the answer for a kind of bucket and a count.
A view that this misses raises when it is read: see `Memory.free`.
"""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from dsbackend._torch_private import base_of, saved_tensors_of, storage_id, storage_use_count, without_subclass_dispatch
from dsbackend.patching.classes import subclasses_of

_answers: weakref.WeakKeyDictionary[object, dict[Hashable, bool]] = weakref.WeakKeyDictionary()
_ONE_TENSOR = storage_use_count(torch.empty(1, device="cpu"))
_ONE_REFERENCE = sum(map(sys.getrefcount, {0: object()}.values()))


def count_tensors_on_storage(tensor: Tensor) -> int:
    """How many there are besides this one and its base."""
    return storage_use_count(tensor) - _ONE_TENSOR - (base_of(tensor) is not None)


def count_references(objects: Mapping[int, object]) -> int:
    """How many there are to the values, besides the mapping's own."""
    return sum(map(sys.getrefcount, objects.values())) - _ONE_REFERENCE * len(objects)


def has_kept_views(
    flat: Tensor,
    own: Sequence[Tensor],
    num_new_views: int,
    kind: Hashable,
    runtime: object,
    graph: Callable[[], Iterable[Node]],
) -> bool:
    """Whether a Python object holds a tensor on the storage of `flat`, other than `flat` and those in `own`.

    `graph` gives the nodes that are expected to have saved views. One that it leaves out costs only time.
    """
    if num_new_views <= 0:
        return False
    answers = _answers.setdefault(runtime, {})
    key = (kind, num_new_views, torch.is_grad_enabled())  # Autograd holds fewer views after backward.
    if key not in answers:
        storage, own_ids = storage_id(flat), {id(flat), *map(id, own)}
        with without_subclass_dispatch():
            is_explained = _count_autograds_views(graph(), storage, own_ids) == num_new_views
            answers[key] = not is_explained and _is_any_view_held(storage, own_ids)
    return answers[key]


def _count_autograds_views(nodes: Iterable[Node], storage: int, own: set[int]) -> int:
    """How many tensors on the storage these nodes hold, and nothing else in Python does."""
    views, expected = _views_in_graph(nodes, storage, own)
    return sum(count_references({key: views.pop(key)}) == expected[key] for key in list(views))


def _views_in_graph(nodes: Iterable[Node], storage: int, own: set[int]) -> tuple[dict[int, Tensor], Counter[int]]:
    """By id, the tensors on the storage that the nodes hold, and how many Python references that makes to each."""
    saved: list[Tensor] = []
    in_contexts: list[Tensor] = []
    for node in nodes:
        saved += saved_tensors_of(node)
        in_contexts += _tensors_in(node) if isinstance(node, FunctionCtx) else ()
    views = {id(each): each for each in saved + in_contexts if id(each) not in own and _lies_in(each, storage)}
    expected = Counter(map(id, in_contexts))
    expected.update(dict.fromkeys(map(id, saved), _references_from_cpp()))
    return views, expected


def _references_from_cpp() -> int:
    """Newer releases of torch keep a reference to a tensor's Python object while C++ holds the tensor."""
    with torch.inference_mode(False):
        view = torch.empty(1, device="cpu")[:]
    return count_references({0: base_of(view)})


def _tensors_in(ctx: FunctionCtx) -> Iterator[Tensor]:
    """The attributes of a custom autograd function's `ctx`, where bitsandbytes keeps weights."""
    for value in vars(ctx).values():
        yield from (item for item in (value if type(value) is tuple else (value,)) if isinstance(item, Tensor))


def _is_any_view_held(storage: int, own: set[int]) -> bool:
    tensors, contexts = _live_tensors_and_contexts()
    views = tuple(tensor for tensor in tensors if id(tensor) not in own and _lies_in(tensor, storage))
    if not views:
        return False
    containers = [value for ctx in contexts for value in vars(ctx).values() if type(value) is tuple]
    safe = set(map(id, (views, tensors, *contexts, *map(vars, contexts), *containers)))
    return any(id(holder) not in safe for holder in gc.get_referrers(*views))


def _live_tensors_and_contexts() -> tuple[list[Tensor], list[FunctionCtx]]:
    """No Python runs for each of the collector's objects, of which a process may have millions."""
    objects = gc.get_objects()
    classes = (Tensor, torch.nn.Parameter, FunctionCtx, *subclasses_of(FunctionCtx))
    wanted = set(map(id, classes))  # A class may be unhashable.
    found = list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))
    return [each for each in found if isinstance(each, Tensor)], [c for c in found if isinstance(c, FunctionCtx)]


def _lies_in(tensor: Tensor, storage: int) -> bool:
    try:
        return storage_id(tensor) == storage
    except (RuntimeError, NotImplementedError):  # Sparse tensors and those of `torch.func` have no storage.
        return False
