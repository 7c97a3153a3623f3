"""`overlap_param_gather`: below stage 3, the new weights arrive during the next forward.

Note [Overlapped parameter gathers]: `step` returns with each bucket's all-gather in flight. Until that has been waited
for, the class of its parameters is a subclass that waits before any use of their values. Calling a block or reading
`module.weight` waits too, so that compiled code and extensions meet only plain parameters. A few uses, such as
`torch.tensor(param)` and TorchScript, pass any subclass by. So meanwhile a parameter's `data` is unreadable, and none
of those gets old values. A view that was made earlier runs no code of ours, so a bucket whose storage has one is waited
for within the step. No wait needs another rank, except under `overlap_host_update`: a bucket that the host is still
updating has its all-gather in a `GatherQueue`.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import compiler_disabled, set_storage_error, tree_leaves, without_subclass_dispatch
from dsbackend.distributed.deferred import DeferredWork
from dsbackend.errors import CommunicationError
from dsbackend.zero.bucket import Bucket, slot_of
from dsbackend.zero.gather_queue import GatherQueue
from dsbackend.zero.module_hooks import Handle, ModuleHook, watch_parameters
from dsbackend.zero.partitioned import parameter_type
from dsbackend.zero.units import find_blocks

_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_meta", "is_leaf", "requires_grad", "grad")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point")),
}
_CANNOT_WAIT = (
    "This parameter's new values are still on their way after `step`, under overlap_param_gather or "
    "overlap_host_update, and this use of it cannot wait for them. Pass `param.data`, read it as `module.weight`, or "
    "first enter deepspeed.zero.GatheredParameters(model.parameters())."
)


class Gathering(Tensor):
    """A parameter whose new values are on their way."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEEDS_NO_VALUES:
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        _wait_for(tree_leaves((args, kwargs)))
        return func(*args, **kwargs)


class ParamGathers:
    """Starts the all-gathers, and hooks the model's blocks."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._started: list[Bucket] = []
        self._queue = GatherQueue(partial(_start_gather, self._started))
        self._handles: list[Handle] = []
        # The other ranks may still need this rank's messages when its program ends.
        weakref.finalize(self, _wait_at_the_end, self._started)

    def start(self, updated: Iterable[Bucket]) -> None:
        aliased = []
        for bucket in updated:
            if bucket.may_have_aliases:
                aliased.append(bucket)
            if bucket.weights.pending_update:
                self._queue.add(bucket)
                _guard(bucket, partial(_leave_queue, self._queue, weakref.proxy(bucket)))
            else:
                _start_gather(self._started, bucket)
        self._queue.end_step(needs_all=any(bucket in self._queue for bucket in aliased))
        _wait_for_buckets(aliased)

    def wait(self) -> None:
        self._queue.start_all()
        _wait_for_buckets(self._started)

    def install(self) -> None:
        self.uninstall()
        if (model := self._model()) is None:
            return
        root, *blocks = find_blocks(model)
        in_root = set(root.params)
        own = {module: in_root.intersection(module.parameters(recurse=False)) for module in model.modules()}
        own |= {block.module: set(block.module.parameters()) for block in blocks if block.module is not None}
        for module, params in own.items():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if any(map(slot_of, module.parameters(recurse=False))):
                self._handles.append(watch_parameters(module, Gathering, lambda param: _wait_for([param])))
            if params:
                hook = ModuleHook(partial(_before_forward, list(params)))
                self._handles.append(module.register_forward_pre_hook(hook, prepend=True))
        if root.never_partitioned:  # TorchScript takes no hooks, and calls no `__torch_function__`.
            hook = ModuleHook(partial(_before_forward, list(root.never_partitioned)))
            self._handles.append(model.register_forward_pre_hook(hook, prepend=True))
        if not isinstance(model, torch.jit.ScriptModule):
            queue = self._queue
            begin, end = ModuleHook(lambda *_: queue.begin_forward()), ModuleHook(lambda *_: queue.start_all())
            self._handles.append(model.register_forward_pre_hook(begin, prepend=True))
            self._handles.append(model.register_forward_hook(end, always_call=True))

    def uninstall(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def unwind(self) -> None:
        """What an interrupted forward has left in the queue starts, in order, when it is needed."""


@cache
def _gathering_type(plain: type) -> type:
    """Calling it makes a `plain`, because copies are made with `type(param)(values)`."""
    namespace = {"__module__": plain.__module__, "_ds_plain_type": plain}
    return type(plain.__name__, (Gathering, plain), {**namespace, "__new__": lambda _, *a, **k: plain(*a, **k)})


def _start_gather(started: list[Bucket], bucket: Bucket) -> None:
    bucket.weights.wait_for_update()
    if work := bucket.share_update():
        _guard(bucket, partial(_finish, weakref.proxy(bucket), DeferredWork(work, bucket.memory.device)))
        started.append(bucket)
    elif bucket.pending_gather:
        _unguard(bucket)


def _leave_queue(queue: GatherQueue, bucket: Bucket) -> None:
    queue.start_through(bucket)
    bucket.wait_for_weights()


def _finish(bucket: Bucket, work: DeferredWork) -> None:
    work.wait()
    _unguard(bucket)


def _guard(bucket: Bucket, wait: Callable[[], None]) -> None:
    """The update has taken in any `data` that user code had replaced, so the parameters are the bucket's views."""
    is_guarded = bucket.pending_gather is not None
    bucket.pending_gather = wait
    for param in () if is_guarded else bucket.params:
        param.data = _unreadable(param.shape, bucket.dtype, bucket.memory.device)
        param.__class__ = _gathering_type(parameter_type(param))


def _unguard(bucket: Bucket) -> None:
    bucket.pending_gather = None
    for param, view in zip(bucket.params, bucket.views, strict=True):
        param.__class__ = parameter_type(param)
        param.data = view


@cache
@torch.inference_mode(False)
def _unreadable(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Reading it raises, or gives NaN in a build of torch that cannot guard a storage."""
    tensor = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    set_storage_error(tensor, _CANNOT_WAIT)
    return tensor


def _before_forward(params: Sequence[Tensor], _module: nn.Module, _args: Any) -> None:
    _wait_for(params)


@compiler_disabled
def _wait_for(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Gathering):
            if slot := slot_of(value):
                slot.bucket.wait_for_weights()
            value.__class__ = parameter_type(value)


def _wait_for_buckets(buckets: list[Bucket]) -> None:
    for bucket in buckets:
        bucket.wait_for_weights()
    buckets.clear()


def _wait_at_the_end(buckets: list[Bucket]) -> None:
    with suppress(CommunicationError):  # The group may have been destroyed.
        _wait_for_buckets(buckets)
