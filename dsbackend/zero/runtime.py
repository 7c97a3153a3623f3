"""What every stage does around a backward pass: notice it, reduce its gradients, and leave nothing in flight."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dsbackend._torch_private import call_at_end_of_backward
from dsbackend.device.memory import Memory
from dsbackend.distributed import control
from dsbackend.distributed.backends import trim_shm_channels
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.zero.accumulated import AccumulatedGradients
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.engine_number import EngineNumber
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.gradient_clipping import call_before_clipping
from dsbackend.zero.gradients_outside import OutsideGradients
from dsbackend.zero.param_grads import ParamGrads
from dsbackend.zero.passes import ActiveChunk, BackwardPass, Pass, Phase
from dsbackend.zero.policy import Policy
from dsbackend.zero.sharing import share_in_turn
from dsbackend.zero.tensor_hooks import remove_hooks


class ModuleHooks(Protocol):
    """Hooks on the model, which tell the runtime what the model is doing."""

    def install(self) -> None: ...

    def uninstall(self) -> None: ...

    def unwind(self) -> None: ...


class Runtime(ABC):
    """Follows one engine's passes. Its state is never thread-local, because CUDA runs backward on another thread.

    Note [Several engines in one backward]: one backward may pass through several engines, as in a GAN, and the ranks
    must agree on the order of their reductions. So the engine in which it starts reduces first. The others are
    secondary, and reduce when it has ended, in the order in which they were made.
    """

    _open: ClassVar[weakref.WeakValueDictionary[int, "Runtime"]] = weakref.WeakValueDictionary()
    _serials: ClassVar = count()

    def __init__(
        self,
        buckets: Sequence[Bucket],
        gradients: Sequence[Gradient],
        mesh: Mesh,
        memory: Memory,
        accumulation: Accumulation,
        policy: Policy,
    ) -> None:
        self.buckets = list(buckets)
        self.mesh = mesh
        self.memory = memory
        self.accumulation = accumulation
        self._number = EngineNumber(mesh.world.process_group)
        self.accumulated = AccumulatedGradients(
            gradients, mesh, accumulation, policy.reduce_numel, self._number.qualified
        )
        self._outside = OutsideGradients(None, self, mesh, 1.0)
        self.phase = Phase.IDLE
        self.is_stepping = False  # Whether the optimizer has taken the gradients. Its own code may clip them too.
        self._pass = Pass()  # The one that is running, or else the last.
        self._forward_only: ActiveChunk | None = None
        self._closed_because = ""
        self._on_close: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._before_forward: Callable[[], Callable[[], None] | None] = lambda: None  # A weak reference.
        self._module_hooks: ModuleHooks | None = None
        self._handles: list[RemovableHandle] = []
        self._remove_hooks = weakref.finalize(self, remove_hooks, self._handles)
        for bucket in buckets:
            bucket.runtime = weakref.ref(self)
        self._open[next(self._serials)] = self
        call_before_clipping(Runtime.before_clipping)

    @property
    def gradients(self) -> list[Gradient]:
        return self.accumulated.gradients

    @property
    def grads(self) -> ParamGrads:
        return self.accumulated.grads

    def qualified(self, call: str) -> str:
        return self._number.qualified(call)

    @property
    def in_backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def in_pass(self) -> bool:
        return self.phase is Phase.FORWARD or self.phase is Phase.BACKWARD

    @property
    def is_closed(self) -> bool:
        return self.phase is Phase.CLOSED

    def average_other_gradients(self, model: nn.Module, gradient_scale: float) -> None:
        """Also average the gradients of the model's parameters that no bucket reduces."""
        self._outside = OutsideGradients(model, self, self.mesh, gradient_scale)

    def attach_hooks(self, hooks: ModuleHooks) -> None:
        self._module_hooks = hooks
        hooks.install()

    def reinstall_hooks(self) -> None:
        if self._module_hooks:
            self._module_hooks.install()

    def unwind_forward(self) -> None:
        """End the module calls that a `KeyboardInterrupt` has cut short. torch runs no hook for one."""
        if self._module_hooks:
            self._module_hooks.unwind()

    @contextmanager
    def forward(self, only: ActiveChunk | None) -> Iterator[None]:
        """Wrap a forward that runs through only one chunk of the model."""
        self._forward_only = only
        try:
            yield
        finally:
            self._forward_only = None

    @contextmanager
    def backward(self, is_last: bool, only: ActiveChunk | None = None, is_partial: bool = False) -> Iterator[None]:
        """Wrap one backward pass, which may be several calls to autograd. `backward_weight` completes a partial one."""
        self.check_open()
        backward = BackwardPass(only, is_partial=is_partial, is_last=is_last)
        try:
            self._begin(backward)
            yield
        except BaseException:
            if self._pass is backward:
                self._leave_backward()
            raise
        self._end()

    def run_backward(self, loss: Tensor, **options: Any) -> None:
        self.accumulated.take_back(for_backward=True)
        # Autograd says which nodes it will run only while it is running, so a hook on the loss asks.
        with self.backward(self.accumulation.is_last_backward), loss.register_hook(self._on_loss_reached):
            loss.backward(**options)
        self.accumulated.watch_local_sums()

    def watch_outputs(self, outputs: Any) -> None:  # noqa: B027
        """The engine's forward has returned these."""

    def backward_weight(
        self, adders: Mapping[Tensor, Callable[[], None]], is_last: bool, only: ActiveChunk | None = None
    ) -> None:
        """Call what adds to each parameter's `grad`, and reduce bucket by bucket. The weights are not gathered."""
        backward = BackwardPass(only, is_last=is_last)
        is_reducing = self._wants_reduction(backward)
        for gradient in reversed(self.gradients):
            if params := [param for param in gradient.bucket.params if param in adders]:
                gradient.prepare_to_accumulate(is_reducing)
                with self._with_shapes(gradient.bucket):
                    for param in reversed(params):
                        adders[param]()
            if is_reducing and backward.must_reduce(gradient):
                self.accumulated.reductions.start(gradient)
        self.accumulated.reductions.finish()
        self.accumulated.has_unreduced = not is_reducing

    def notice_backward(self) -> None:
        """Begin a pass if user code has called `loss.backward()` itself. Hooks call this from within autograd."""
        if self.phase is not Phase.IDLE:
            return
        self.accumulated.take_back(for_backward=True)
        is_secondary = any(other.in_backward for other in self._open.values())
        if not is_secondary:
            call_at_end_of_backward(_FinalCallback(self))
        self._begin(BackwardPass(is_last=self.accumulation.is_last_backward, is_direct=True, is_secondary=is_secondary))

    def wait_for_reductions(self) -> None:
        """Finish what is under way, so that the gradient shards are complete. Every rank calls it."""
        self.check_open()
        self.accumulated.take_back()
        self._finish_reductions()
        if self.grads.assigned:
            self.accumulated.reduce_assigned()
        self.accumulated.reductions.exchange_between_groups(self.gradients)
        self.grads.put_back()

    def show_sum_so_far(self) -> None:
        """Reduce now, and fill `param.grad` as after a window's last backward. Every rank calls it."""
        is_due = self._is_sum_hidden or self.accumulated.is_exposed
        self.wait_for_reductions()
        if is_due:
            self.accumulated.take_back()
            self.grads.show()

    def prepare_step(self) -> bool:
        """Bring all gradients into the shards. Every rank calls it. Returns whether there are any."""
        self.check_open()
        self.accumulated.take_back()
        self.grads.release()
        self.is_stepping = True
        self._finish_reductions()
        return self.accumulated.agree_on_step()

    def zero_grad(self, set_to_none: bool = True) -> bool:
        """Discard the gradients so far. False if they are kept: see Note [zero_grad in a window]."""
        return self.is_closed or self.accumulated.zero(set_to_none)

    def prepare_to_regroup(self, buckets: Collection[Bucket]) -> None:
        """Every rank calls it between passes, before new buckets take over the parameters of these."""
        self.accumulated.take_back()
        self._finish_reductions()
        if self.grads.assigned:
            self.accumulated.reduce_assigned()
        self.grads.release()

    def replace_buckets(
        self, old: Collection[Bucket], buckets: Sequence[Bucket], gradients: Sequence[Gradient]
    ) -> None:
        """Go on with these in place of `old`. The other buckets keep their gradients, and the new get `param.grad`."""
        self.buckets = [*(bucket for bucket in self.buckets if bucket not in old), *buckets]
        self.accumulated.replace([*(gradient for gradient in self.gradients if gradient.bucket not in old), *gradients])
        self._outside.hand_over({param for gradient in gradients for param in gradient.bucket.params})
        for bucket in buckets:
            bucket.runtime = weakref.ref(self)
        remove_hooks(self._handles)
        self._watch_buckets()
        self.accumulated.reduce_new(gradients)

    def user_pass(self, name: str) -> AbstractContextManager[None]:
        """Wrap user code that every rank runs, and that may use any weight outside a forward."""
        return nullcontext()

    def call_before_forward(self, method: Callable[[], None]) -> None:
        """Call it before each forward with gradients. The runtime does not keep the method's object alive."""
        self._before_forward = weakref.WeakMethod(method)

    def before_training_forward(self) -> None:
        if callback := self._before_forward():
            callback()

    def hold_in_pass(self, bucket: Bucket) -> bool:
        """Unshard a bucket until the running pass ends. False if none is running."""
        return self.in_pass

    def drop_gathered(self) -> None:  # noqa: B027
        """Free weights that are gathered only in case they are needed again."""

    def evict_persistent(self) -> None:  # noqa: B027
        """Free the device's copy of the weights that stage 3 never partitions, until they are next used."""

    def weights_will_change(self) -> None:  # noqa: B027
        """Every rank calls this before an update or a load."""

    def share_updates(self, updated: Iterable[Bucket]) -> None:
        """Every rank calls it, with an iterator that updates each bucket's shard before it yields the bucket."""
        for _ in share_in_turn(updated):
            pass

    def trim(self) -> None:
        """Free the memory that is kept only for reuse."""
        self.memory.trim()
        trim_shm_channels()

    def check_open(self) -> None:
        if self.is_closed:
            raise UsageError(f"This engine cannot be used any more: {self._closed_because}.")

    def call_on_close(self, method: Callable[[], None]) -> None:
        """The runtime does not keep the method's object alive."""
        self._on_close.append(weakref.WeakMethod(method))

    def abort(self, because: str) -> None:
        """Refuse all further use. It frees nothing, because after a failure the collectives in flight may never end."""
        self.phase = self.phase.move_to(Phase.CLOSED)
        self._closed_because = because

    def close(self, because: str) -> None:
        """Remove the hooks and free the gradients. The parameters keep their buckets."""
        if self.is_closed:
            return
        self.abort(because)
        self._remove_hooks()
        if self._module_hooks:
            self._module_hooks.uninstall()
        for reference in self._on_close:
            if callback := reference():
                callback()
        self.accumulated.close()
        self.buckets = []
        self._outside.close()
        self.memory.pool.limit = 0
        self.trim()

    @property
    def _is_sum_hidden(self) -> bool:
        return self.phase is Phase.IDLE and not self.is_stepping and self.accumulated.is_hidden

    @classmethod
    def before_clipping(cls, params: Sequence[Tensor]) -> None:
        for runtime in [each for each in cls._open.values() if each._is_sum_hidden]:
            own = {param for gradient in runtime.gradients for param in gradient.bucket.params}
            if not own.union(runtime._outside.params).isdisjoint(params):
                advice = "Every rank must clip. To read the norm on one rank alone, give an infinite limit."
                control.checked_barrier(runtime.mesh.data, runtime.qualified("a clip of the gradients"), advice)
                runtime.show_sum_so_far()

    def _finish_reductions(self) -> None:
        self.accumulated.reductions.finish()
        self._outside.average()

    def _on_loss_reached(self, _grad: Tensor) -> None:
        for runtime in list(self._open.values()):
            if runtime is self or runtime._is_entered_past_outputs():
                runtime.notice_backward()

    def _is_entered_past_outputs(self) -> bool:
        """Whether the running backward will use these weights without passing a hook first."""
        return False

    def _begin(self, backward: BackwardPass) -> None:
        self.phase = self.phase.move_to(Phase.BACKWARD)
        self.accumulated.is_accumulating = True
        self.is_stepping = False
        self._pass = backward
        self._outside.begin_backward(self.accumulation.loss_scale_of(backward.is_direct))
        self._begin_backward(backward)

    def _end(self) -> None:
        try:
            participants = self._participants()
            for runtime, backward in participants:
                runtime._end_backward(backward)
                has_gradients = backward.has_gradients or not backward.is_direct
                if has_gradients:
                    runtime.accumulation.count_backward(
                        scaled_by=None if participants[0][1].is_direct else self.accumulation
                    )
                    runtime._outside.note_arrival()
                runtime.accumulated.after_backward(has_gradients, backward.is_last)
        finally:
            self._leave_backward()
        for runtime, backward in participants:
            is_own = backward.has_gradients or not backward.is_direct
            is_due = not runtime.accumulated.has_unreduced if is_own else runtime._outside.has_arrivals
            if is_due:
                runtime._outside.average()

    def _leave_backward(self) -> None:
        for runtime, _ in self._participants():
            runtime.phase = runtime.phase.move_to(Phase.IDLE)
            runtime._outside.end_backward()

    def _participants(self) -> list[tuple["Runtime", BackwardPass]]:
        """This engine and then the secondary ones, each with its pass, as far as they are still in backward."""
        runtimes = [self, *(other for other in self._open.values() if other is not self)]
        return [
            (runtime, backward)
            for runtime in runtimes
            if runtime.in_backward and isinstance(backward := runtime._pass, BackwardPass)
            if runtime is self or backward.is_secondary
        ]

    @abstractmethod
    def _watch_buckets(self) -> None:
        """Set up all that depends on the buckets, such as the hooks on their parameters."""

    @abstractmethod
    def _begin_backward(self, backward: BackwardPass) -> None: ...

    @abstractmethod
    def _end_backward(self, backward: BackwardPass) -> None: ...

    def _wants_reduction(self, backward: BackwardPass) -> bool:
        return True

    def _with_shapes(self, bucket: Bucket) -> AbstractContextManager[None]:
        """Within it the parameters have their full shapes, which torch demands of a tensor that is given a `grad`."""
        return nullcontext()


class _FinalCallback:
    """Ends a pass when autograd has finished. If backward fails, autograd drops it without calling it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime: Runtime | None = runtime

    def __call__(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            runtime._end()
            runtime.accumulated.watch_local_sums()

    def __del__(self) -> None:
        if self._runtime:
            self._runtime._leave_backward()
