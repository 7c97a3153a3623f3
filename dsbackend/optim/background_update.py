"""The host's update on a thread of its own, so that the device can run the next forward beside it.

Note [Updates in the background]: the main thread opens each shard and binds its kernels to their arguments, so later
changes to the groups cannot reach them. The worker only calls those kernels, shard after shard, on host memory. It
touches neither the device nor a collective. Whoever next uses one of the shard's buffers, or a view of its state, first
waits for the worker and then starts the upload of the new weights. That needs no other rank. A view that was made
earlier runs no code of ours, so a shard that has one is waited for within the step.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import compiler_disabled, tree_leaves
from dsbackend.device.streams import current_stream, ordered_on
from dsbackend.device.targets import Tier
from dsbackend.errors import OffloadError
from dsbackend.optim.kernel_rules import Kernel
from dsbackend.optim.shard import OptimizerShard
from dsbackend.zero.kept_views import count_tensors_on_storage


class BackgroundUpdates:
    """The worker, and the shards that it has been given."""

    def __init__(self) -> None:
        self._worker: ThreadPoolExecutor | None = None
        self._started: list[_PendingUpdate] = []

    def start(
        self, shard: OptimizerShard, opened: AbstractContextManager[list[Kernel]], views: Sequence[Tensor]
    ) -> None:
        """`opened` gives the shard's kernels, and uploads the weights on exit. `views` are those of its state."""
        if self._worker is None:
            self._worker = ThreadPoolExecutor(1, "dsbackend-update")
            # A thread takes over torch's number of threads when it first asks, and now that is the update's.
            self._worker.submit(torch.get_num_threads).result()
        has_aliases = shard.bucket.has_aliases or _count_views(shard) != len(views)
        with ExitStack() as stack:
            future = self._worker.submit(run_in_turn, stack.enter_context(opened))
            self._started.append(_PendingUpdate(shard, future, stack.pop_all(), views, has_aliases))

    def wait_for_aliased(self) -> None:
        for pending in self._started:
            if pending.has_aliases:
                pending.wait()

    def wait(self) -> None:
        for pending in self._started:
            pending.wait()
        self._started.clear()

    def close(self) -> None:
        self.wait()
        if self._worker:
            self._worker.shutdown()


def can_run_in_background(shard: OptimizerShard) -> bool:
    """What is on disk passes through memory a few shards at a time, whereas the worker is given them all at once."""
    return shard.target.tier is Tier.HOST and shard.bucket.weights.target.tier is not Tier.DISK


def run_in_turn(kernels: list[Kernel]) -> None:
    """It empties the list, so that the kernels' views of the shard do not pass for those of user code."""
    while kernels:
        kernels.pop(0)()


class _PendingUpdate:
    """Guards a shard's buffers and the views of its state until `wait`. After a failure they stay guarded."""

    def __init__(
        self, shard: OptimizerShard, future: Future[None], opened: ExitStack, views: Sequence[Tensor], has_aliases: bool
    ) -> None:
        self.has_aliases = has_aliases
        self._label = shard.bucket.label
        self._future = future
        self._opened = opened
        self._stream = current_stream(shard.bucket.memory.device)
        self._buffers = [shard.bucket.weights, shard.gradient.buffer, *shard.buffers]
        self._views = {view: type(view) for view in views}
        for buffer in self._buffers:
            buffer.pending_update = self.wait
        for view, plain in self._views.items():
            vars(view)["_wait_for_update"] = self.wait
            view.__class__ = _updating_type(plain)

    @compiler_disabled
    def wait(self) -> None:
        if not self._buffers:
            return
        if error := self._future.exception():
            raise OffloadError(
                f"The host's update of {self._label} failed after `step` had returned: {error!r}. The weights are "
                "partly updated; restart from a checkpoint."
            ) from error
        while self._buffers:
            self._buffers.pop().pending_update = None
        while self._views:
            view, plain = self._views.popitem()
            view.__class__ = plain
            del vars(view)["_wait_for_update"]
        with ordered_on(self._stream):
            self._opened.close()


class _Updating(Tensor):
    """A tensor in `optimizer.state` that the worker may be writing to."""

    _wait_for_update: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, _Updating):
                leaf._wait_for_update()
        return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        self._wait_for_update()
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._wait_for_update()
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        self._wait_for_update()
        return copy.deepcopy(self, memo)


@cache
def _updating_type(plain: type) -> type:
    return type(plain.__name__, (_Updating, plain), {"__module__": plain.__module__})


def _count_views(shard: OptimizerShard) -> int:
    return sum(count_tensors_on_storage(buffer.tensor) for buffer in shard.buffers if buffer.tensor is not None)
