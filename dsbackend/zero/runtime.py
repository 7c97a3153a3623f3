"""What every stage does around a backward pass: notice it, reduce its gradients, and leave nothing in flight."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor
from torch.autograd import Variable
from torch.distributed import ProcessGroup

from dsbackend.comm.mesh import Mesh
from dsbackend.comm.wires import trim_mailboxes
from dsbackend.errors import UsageError
from dsbackend.offload.memory import Memory
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.reductions import Reductions


class Window(Protocol):
    """The engine's account of gradient accumulation. It is the same on every rank."""

    @property
    def is_last_backward(self) -> bool:
        """Whether an update follows the coming backward."""

    def count_backward(self, scaled_by: Any) -> None:
        """A backward has given gradients. That window's engine scaled its loss; None for a plain `loss.backward()`."""

    def pending_divisor(self) -> int:
        """What the gradients so far must still be divided by, because no engine divided their losses."""

    def restart(self) -> None:
        """The gradients have been used or discarded."""

    @property
    def is_open(self) -> bool:
        """Whether the gradients so far belong to micro-batches that have been counted towards an update."""


class Focus(NamedTuple):
    """The part of a model that passes go through, where that is not all of it: one of a pipeline stage's chunks."""

    name: str
    gradients: Collection[Gradient]


class Runtime(ABC):
    """Its state is never thread-local, because CUDA runs backward on another thread.

    One backward may pass through several engines, as in a GAN. The first leads it. The others are its guests, and end
    after it in the order of their making, so that their reductions have one order on all ranks.
    """

    _open: ClassVar[weakref.WeakValueDictionary[int, "Runtime"]] = weakref.WeakValueDictionary()
    _serials: ClassVar = count()
    _num_made: ClassVar[weakref.WeakKeyDictionary[ProcessGroup, int]] = weakref.WeakKeyDictionary()  # In each job.

    def __init__(
        self, buckets: Sequence[Bucket], gradients: Sequence[Gradient], mesh: Mesh, memory: Memory, window: Window
    ) -> None:
        self.buckets, self.gradients, self.mesh, self.memory = list(buckets), list(gradients), mesh, memory
        self.window = window
        self.in_backward = False
        self.has_unreduced = False  # Whether a backward has left its gradients in `param.grad`, on all ranks.
        self.closed_because: str | None = None
        self.on_close: list[Callable[[], Any]] = []  # Weak references to methods.
        self.reinstall_hooks: Callable[[], None] = lambda: None
        self.focus: Focus | None = None  # The same on every rank. It only spares work, and changes no result.
        self.unwind_forward: Callable[[], None] = lambda: None
        self._is_direct = self._is_partial = self._is_guest = False
        self._has_gradients = False  # Whether this backward has given any, as `torch.autograd.grad` does not.
        self._reductions = Reductions()
        self._handles: list[Any] = []
        self._remove_hooks = weakref.finalize(self, _remove_all, self._handles)
        for bucket in buckets:
            bucket.runtime = weakref.ref(self)
        self._open[next(self._serials)] = self
        # Every rank calls `initialize`, so all give an engine the same number.
        job = mesh.world.process_group
        self._number = self._num_made[job] = self._num_made.get(job, 0) + 1

    @property
    def has_siblings(self) -> bool:
        """Whether the job has made another engine. Those that are gone count, as ranks free them at different times."""
        return self._num_made[self.mesh.world.process_group] > 1

    def qualified(self, call: str) -> str:
        """A call's name for the ranks to compare. Two engines of one model would otherwise pass for each other."""
        return f"{call} (engine {self._number})" if self.has_siblings else call

    @contextmanager
    def backward(self, is_partial: bool = False) -> Iterator[None]:
        """Wrap one backward pass, which may be several calls to autograd.

        A partial one reduces nothing, because `complete_backward` will add the rest of its gradients.
        """
        self.check_open()
        self._begin(is_direct=False, is_partial=is_partial)
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        self._end()

    def run_backward(self, loss: Tensor, **options: Any) -> None:
        # What the graph holds can be asked only from within it.
        with self.backward(), loss.register_hook(self._on_loss_reached):
            loss.backward(**options)

    def watch_outputs(self, outputs: Any) -> None:  # noqa: B027
        """The engine's forward has returned these."""

    def complete_backward(self, adders: Mapping[Tensor, Callable[[], None]]) -> None:
        """Call what adds to each parameter's `grad`, and reduce bucket by bucket. The weights are not gathered."""
        is_reducing = self._wants_reduction()
        for gradient in reversed(self.gradients):
            if params := [param for param in gradient.bucket.params if param in adders]:
                gradient.prepare_to_accumulate(is_reducing)
                with self._with_shapes(gradient.bucket):
                    for param in reversed(params):
                        adders[param]()
            if is_reducing and self._is_due(gradient):
                self._reductions.start(gradient)
        self._reductions.finish()
        self.has_unreduced = not is_reducing

    def notice_backward(self) -> None:
        """Hooks call this from within autograd, to make a pass of the program's own `loss.backward()`."""
        if self.in_backward:
            return
        is_guest = any(other.in_backward for other in self._open.values())
        if not is_guest:
            Variable._execution_engine.queue_callback(_Ending(self))
        self._begin(is_direct=True, is_guest=is_guest)

    def settle(self) -> None:
        """Finish what is under way, so that the gradient shards are whole. Every rank calls it."""
        self.check_open()
        self._reductions.finish()

    def drop_gathered(self) -> None:  # noqa: B027
        """Free weights that are gathered only in case they are needed again."""

    def weights_will_change(self) -> None:  # noqa: B027
        """Every rank calls this before an update or a load."""

    def discard_gradients(self) -> None:
        self._reductions.finish()
        for gradient in self.gradients:
            gradient.clear()
        self.has_unreduced = False
        self.window.restart()

    def trim(self) -> None:
        """Let go of the memory that is kept only for reuse."""
        self.memory.trim()
        trim_mailboxes()

    def check_open(self) -> None:
        if self.closed_because:
            raise UsageError(f"This engine cannot be used any more: {self.closed_because}.")

    def close(self, because: str) -> None:
        """Remove the hooks and free the gradients. The parameters keep their buckets."""
        if self.closed_because:
            return
        self.closed_because = because
        self._remove_hooks()
        for reference in self.on_close:
            if callback := reference():
                callback()
        for gradient in self.gradients:
            gradient.clear()
        self.buckets, self.gradients = [], []
        self.memory.pool.limit = 0
        self.trim()

    def _on_loss_reached(self, _grad: Tensor) -> None:
        for runtime in list(self._open.values()):
            if runtime is self or runtime._is_entered_sideways():
                runtime.notice_backward()

    def _is_entered_sideways(self) -> bool:
        """Whether the running backward will use these weights without passing a hook first."""
        return False

    def _begin(self, is_direct: bool, is_partial: bool = False, is_guest: bool = False) -> None:
        self._is_direct, self._is_partial, self._is_guest = is_direct, is_partial, is_guest
        self.in_backward, self._has_gradients = True, False
        self._begin_backward()

    def _end(self) -> None:
        try:
            for runtime in (self, *self._guests()):
                runtime._end_backward()
                if runtime._has_gradients or not runtime._is_direct:
                    runtime.window.count_backward(scaled_by=None if self._is_direct else self.window)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        for runtime in (self, *self._guests()):
            runtime.in_backward = False

    def _guests(self) -> list["Runtime"]:
        return [other for other in self._open.values() if other.in_backward and other._is_guest]

    @abstractmethod
    def _begin_backward(self) -> None: ...

    @abstractmethod
    def _end_backward(self) -> None: ...

    def _wants_reduction(self) -> bool:
        return True

    def _is_due(self, gradient: Gradient) -> bool:
        """Whether a backward that reduces must reduce this bucket."""
        return self.focus is None or gradient in self.focus.gradients or self.window.is_last_backward

    def _with_shapes(self, bucket: Bucket) -> AbstractContextManager[None]:
        """Within it the parameters have their full shapes, which torch demands of a tensor that is given a `grad`."""
        return nullcontext()


def weak_hook(method: Callable[..., None], *args: Any) -> Callable[[Any], None]:
    """A tensor hook that does not keep the runtime alive. Python's collector cannot see through autograd."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(value: Any) -> None:
        if (runtime := owner()) is not None:
            function(runtime, *args, value)

    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]  # Spares a warning in `torch.save`.
    return hook


class _Ending:
    """Autograd's final callback. If backward fails, autograd drops it uncalled."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime: Runtime | None = runtime

    def __call__(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            runtime._end()

    def __del__(self) -> None:
        if self._runtime:
            self._runtime._abandon()


def _remove_all(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
