"""One engine's gradients from a window's first backward to its step."""

from collections.abc import Callable, Sequence
from itertools import chain

from torch import Tensor

from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.preemption import notice
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.local_sums import LocalSum
from dsbackend.zero.param_grads import ParamGrads
from dsbackend.zero.reductions import Reductions


class AccumulatedGradients:
    """Knows where the sum so far lies: unreduced in `param.grad`, in flight, or in the shards.

    Between passes `param.grad` belongs to user code (Note [Changes to param.grad]). So the runtime calls `take_back`
    before it adds to the sum or uses it, and `after_backward` when it has added.
    """

    def __init__(
        self,
        gradients: Sequence[Gradient],
        mesh: Mesh,
        accumulation: Accumulation,
        reduce_numel: int,
        qualified: Callable[[str], str],
    ) -> None:
        self.gradients = list(gradients)
        self.grads = ParamGrads(self.gradients, mesh, accumulation)
        self.reductions = Reductions(reduce_numel)
        self.has_unreduced = False  # Whether a backward has left its gradients in `param.grad`, on all ranks.
        self.is_accumulating = False  # Whether a backward that has not ended may have left some there.
        self._is_norm_current = False
        self._mesh = mesh
        self._accumulation = accumulation
        self._qualified = qualified

    @property
    def is_exposed(self) -> bool:
        """Whether `param.grad` has views of the reduced gradients, as at stage 0."""
        return any(gradient.is_exposed_as_grad for gradient in self.gradients)

    @property
    def is_hidden(self) -> bool:
        """Whether there have been backwards, and `param.grad` is not their mean over the ranks. All ranks agree."""
        is_mean = self.grads.is_shown or (self.is_exposed and not self.has_unreduced)
        return self._accumulation.num_backwards > 0 and not is_mean

    def take_back(self, for_backward: bool = False) -> None:
        """Apply what user code has done to `param.grad`. It does nothing while autograd's own gradients are there."""
        LocalSum.release()
        if not (self.has_unreduced or self.is_accumulating) and self.grads.take_back():
            self._clear([gradient for gradient in self.gradients if gradient.is_trained])
            self._accumulation.discard_backwards(can_refuse=False)
        if for_backward:
            self._accumulation.check_backward()
            self.is_accumulating = True

    def after_backward(self, has_gradients: bool, is_last: bool) -> None:
        """Fill `param.grad` for user code, as far as the sum has been reduced. Every rank calls it."""
        self.is_accumulating = False
        if not has_gradients:
            self.grads.put_back()
            return
        if self.grads.assigned:
            self.reduce_assigned()
        self.grads.note_backward()
        if self._accumulation.may_step_next and (is_last or not self._accumulation.is_managed):
            self.reductions.exchange_between_groups(self.gradients)
        if self.has_unreduced or any(gradient.awaits_exchange for gradient in self.gradients):
            return
        if self._accumulation.may_step_next:
            self.grads.show()
        else:
            self.grads.expose()

    def watch_local_sums(self) -> None:
        """A loop that has put off the reduction itself, as by `no_sync`, gets what it would under DDP."""
        if self.has_unreduced and self._accumulation.may_step_next and self._mesh.data.size > 1:
            LocalSum.watch(chain.from_iterable(gradient.bucket.params for gradient in self.gradients))

    def hide(self) -> None:
        """`step` has counted a micro-batch. What clears `param.grad` before the next one must not lose it."""
        LocalSum.release()
        if self.grads.is_shown:
            self.take_back()

    def reduce_assigned(self) -> None:
        """Reduce the tensors that user code has put in `param.grad`. Every rank calls it."""
        queued = self.grads.queue_assigned()
        if self.has_unreduced:
            return
        ours = sum(1 << index for index, gradient in enumerate(self.gradients) if gradient in queued)
        call = self._qualified("the reduction of assigned gradients")
        flagged = control.checked_all_reduce_flags(self._mesh.data, call, ours, len(self.gradients))
        for index, gradient in enumerate(self.gradients):
            if flagged >> index & 1:
                self.reductions.start(gradient)
        self.reductions.finish()

    def agree_on_step(self) -> bool:
        """Complete the shards with what any rank has edited. Returns whether any has gradients."""
        has_changed = self.grads.table.is_edited or self.is_accumulating
        flags = self.grads.has_gradients | has_changed << 1 | bool(self.grads.assigned) << 2
        flags |= notice.is_caught << 3  # See Note [Agreeing on a preemption].
        flags = control.checked_all_reduce_flags(self._mesh.world, self._qualified("the optimizer's step"), flags, 4)
        notice.is_agreed = bool(flags & 8)
        if flags & 4:
            self.reduce_assigned()
        self.reductions.exchange_between_groups(self.gradients)
        self.grads.skip_missing()
        self._is_norm_current = not flags & 2
        return bool(flags & 1)

    def norm(self) -> Tensor:
        """The 2-norm of the gradient as it is in the shards. Every rank calls it once, after `agree_on_step`."""
        return self.grads.table.global_norm(self._is_norm_current)

    def zero(self, set_to_none: bool) -> bool:
        """Discard the gradients so far. False if they are kept: see Note [zero_grad in a window]."""
        if self._accumulation.has_only_counted:
            return False
        had_gradients = self.grads.has_gradients
        self._accumulation.discard_backwards(can_refuse=True)
        if set_to_none or not had_gradients:
            self._clear(self.gradients)
            return True
        if not self.grads.is_shown and not any(each.is_exposed_as_grad for each in self.gradients if each.is_trained):
            self._clear(self.gradients)
        self.grads.zero()
        return True

    def discard(self) -> None:
        """Drop the gradients, and begin a new window."""
        self._clear(self.gradients)
        self._accumulation.restart()

    def replace(self, gradients: Sequence[Gradient]) -> None:
        self.gradients = list(gradients)
        self.grads = ParamGrads(self.gradients, self._mesh, self._accumulation)

    def reduce_new(self, gradients: Sequence[Gradient]) -> None:
        """Take in the `grad` of parameters that begin to be trained within a window. Every rank calls it."""
        for gradient in gradients if self._accumulation.num_backwards else ():
            params = gradient.bucket.params
            ours = sum(1 << position for position, param in enumerate(params) if param.grad is not None)
            found = control.all_reduce_flags(self._mesh.data, ours, len(params), "the gradients of new parameters")
            gradient.skipped = {position for position in range(len(params)) if not found >> position & 1}
            self.reductions.start(gradient)
        self.reductions.finish()

    def close(self) -> None:
        """It waits for no reduction, which after a failure may never end."""
        self.grads.discard()
        for gradient in self.gradients:
            gradient.clear()
        self.replace([])

    def _clear(self, gradients: Sequence[Gradient]) -> None:
        LocalSum.release()
        self.reductions.finish()
        self.grads.discard()
        for gradient in gradients:
            gradient.clear()
        self.has_unreduced = self.is_accumulating = False
