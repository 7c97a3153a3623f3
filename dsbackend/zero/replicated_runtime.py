"""Stages 0 to 2. Every rank has the full weights, so the ranks need to agree only on the order of reductions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import num_post_accumulate_grad_hooks
from dsbackend.device.memory import Memory
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.param_gather import ParamGathers
from dsbackend.zero.passes import BackwardPass, Phase
from dsbackend.zero.policy import Policy
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.stage3.backward_hooks import map_outputs
from dsbackend.zero.tensor_hooks import register_even_if_frozen, weak_hook

# A bucket with unused parameters never completes. It is reduced as it is once this many others wait behind it.
_MAX_WAITING = 3


@dataclass
class _Progress:
    """How far one backward has come. Buckets are named by their index."""

    backward: BackwardPass
    is_reducing: bool
    due: list[int]  # The buckets to reduce, in the order that all ranks share.
    missing: list[int]  # For each bucket, how many of its gradients have yet to come.
    completed: list[int] = field(default_factory=list)
    waiting: set[int] = field(default_factory=set)  # Complete, but behind one that is not.
    sent: set[int] = field(default_factory=set)
    reclaimed: list[Gradient] = field(default_factory=list)  # At stage 0, those that were in `param.grad`, reduced.


class ReplicatedRuntime(Runtime):
    """Reduces each bucket once its gradients are complete and the buckets before it have been sent.

    All ranks must reduce in one order, though their gradients may arrive in different ones. That order starts as the
    reverse of the model's, and then follows rank 0's first backward. A gradient may arrive after its bucket has been
    sent. So at the end of backward the ranks all-reduce a flag for each bucket, and reduce the flagged ones again.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        gradients: Sequence[Gradient],
        mesh: Mesh,
        memory: Memory,
        accumulation: Accumulation,
        policy: Policy,
        gathers: ParamGathers | None,
    ) -> None:
        """With `gathers`, the step does not wait for the new weights. See Note [Overlapped parameter gathers]."""
        super().__init__(buckets, gradients, mesh, memory, accumulation, policy)
        self._stage = policy.stage
        self._gathers = gathers
        if gathers:
            self.attach_hooks(gathers)
        self._watch_buckets()

    def share_updates(self, updated: Iterable[Bucket]) -> None:
        if self._gathers:
            self._gathers.start(updated)
        else:
            super().share_updates(updated)

    def weights_will_change(self) -> None:
        self._wait_for_weights()

    def prepare_to_regroup(self, buckets: Collection[Bucket]) -> None:
        self._wait_for_weights()
        super().prepare_to_regroup(buckets)

    def close(self, because: str) -> None:
        if not self.is_closed:
            self._wait_for_weights()
        super().close(because)

    def _wait_for_weights(self) -> None:
        if self._gathers:
            self._gathers.wait()

    def _watch_buckets(self) -> None:
        self._sizes = [len(gradient.bucket.params) for gradient in self.gradients]
        self._order = list(reversed(range(len(self.gradients))))
        self._has_learned_order = False
        self._progress = _Progress(BackwardPass(), False, [], [])
        for index, gradient in enumerate(self.gradients):
            hook = weak_hook(self._on_gradient, index)
            for param in gradient.bucket.params:
                self._handles.append(register_even_if_frozen(param, param.register_post_accumulate_grad_hook, hook))

    def _finish_reductions(self) -> None:
        super()._finish_reductions()
        if self.accumulated.has_unreduced:
            self._reduce(self._order)
        for gradient in self.gradients:
            gradient.reclaim_grad()

    def watch_outputs(self, outputs: Any) -> None:
        # A plain `loss.backward()` must be noticed in the outermost graph, and not within a reentrant checkpoint.
        if self.gradients and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            map_outputs(outputs, self._watch)

    def _watch(self, output: Tensor) -> Tensor:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(weak_hook(self._on_output_reached))
        return output

    def _on_output_reached(self, _grads: Any) -> None:
        self.notice_backward()

    def _wants_reduction(self, backward: BackwardPass) -> bool:
        return (self._stage == 2 and not self.accumulation.is_coalescing) or backward.is_last

    def _begin_backward(self, backward: BackwardPass) -> None:
        self._wait_for_weights()
        is_reducing = self._wants_reduction(backward) and not backward.is_partial
        due = [index for index in self._order if backward.must_reduce(self.gradients[index])]
        self._progress = _Progress(backward, is_reducing, due, missing=self._sizes.copy())
        for gradient in self.gradients:
            if is_reducing and not self.accumulated.has_unreduced and gradient.is_exposed_as_grad:
                gradient.reclaim_grad()  # Or the sum so far would be rounded again on its way through the ranks.
                self._progress.reclaimed.append(gradient)
            elif self.accumulated.has_unreduced or gradient.is_exposed_as_grad:
                gradient.prepare_to_accumulate(is_reducing)

    def _notice_backward_late(self, gradient: Gradient, param: Tensor) -> None:
        """The forward did not go through the engine, so the first sign of its backward is an accumulated gradient."""
        self.accumulated.has_unreduced |= gradient.is_exposed_as_grad  # It has been added to the reduced gradient.
        arrival = (
            None
            if self.accumulated.has_unreduced or self.accumulated.is_accumulating
            else self.grads.take_arrival(param)
        )
        self.notice_backward()
        if arrival is not None:
            param.grad = arrival

    def _on_gradient(self, index: int, param: Tensor) -> None:
        if self.phase is not Phase.BACKWARD:
            self._notice_backward_late(self.gradients[index], param)
        progress = self._progress
        progress.backward.has_gradients = True
        progress.missing[index] -= 1
        if progress.missing[index] or not progress.is_reducing:
            return
        progress.completed.append(index)
        if index not in progress.sent and progress.backward.must_reduce(self.gradients[index]):
            progress.waiting.add(index)
        if progress.backward.is_secondary or num_post_accumulate_grad_hooks(param) > 1:
            return  # Another engine's reductions come first, or a user's hook has yet to see this gradient.
        while progress.waiting:
            first = progress.due[len(progress.sent)]
            if first not in progress.waiting and len(progress.waiting) < _MAX_WAITING:
                break
            progress.waiting.discard(first)
            progress.sent.add(first)
            self.accumulated.reductions.start(self.gradients[first])

    def _end_backward(self, backward: BackwardPass) -> None:
        progress = self._progress
        if backward.is_direct and not backward.has_gradients:
            for gradient in progress.reclaimed:
                gradient.expose_as_grad()
            return
        if not progress.is_reducing:
            self.accumulated.has_unreduced = True
            return
        for index in progress.due[len(progress.sent) :]:
            self.accumulated.reductions.start(self.gradients[index])
        ours = sum(1 << index for index, gradient in enumerate(self.gradients) if gradient.has_unreduced)
        late = control.checked_all_reduce_flags(self.mesh.data, self.qualified("backward"), ours, len(self.gradients))
        self._reduce([index for index in self._order if late >> index & 1])
        if not self._has_learned_order:
            self._learn_order()

    def _reduce(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.accumulated.reductions.start(self.gradients[index])
        self.accumulated.reductions.finish()
        self.accumulated.has_unreduced = False

    def _learn_order(self) -> None:
        ours = self._progress.completed if self.mesh.data.rank == 0 else None
        completed = control.all_gather_json(self.mesh.data, ours, "backward")[0]
        self._order = list(dict.fromkeys([*completed, *self._order]))
        self._has_learned_order = True
