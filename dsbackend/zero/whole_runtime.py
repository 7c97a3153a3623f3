"""Stages 0 to 2. Every rank has whole weights, so the ranks need to agree only on the order of reductions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsbackend.comm.mesh import Mesh
from dsbackend.offload.memory import Memory
from dsbackend.zero.boundary import map_outputs
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.runtime import Runtime, Window, weak_hook

# When this many complete buckets wait behind one that is not, it has unused parameters: it goes as it is.
_MAX_WAITING = 3


class WholeRuntime(Runtime):
    """A bucket is reduced once its gradients are complete and those before it in the order have gone.

    The order starts as the reverse of the model's, and then follows rank 0's first backward. No rank waits for
    another's choice during backward. A gradient that comes after its bucket has gone is reduced in a second round,
    on which the ranks vote at the end.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        gradients: Sequence[Gradient],
        mesh: Mesh,
        memory: Memory,
        window: Window,
        stage: int,
    ) -> None:
        super().__init__(buckets, gradients, mesh, memory, window)
        self._stage = stage
        self._sizes = [len(gradient.bucket.params) for gradient in gradients]
        self._order = list(reversed(range(len(gradients))))
        self._has_learned_order = False
        self._is_reducing = False
        self._due: list[int] = []  # The part of the order that this backward reduces.
        self._missing: list[int] = []  # By bucket, the gradients that this backward has yet to give.
        self._completed: list[int] = []
        self._waiting: set[int] = set()
        self._sent: set[int] = set()
        self._taken_back: list[Gradient] = []  # At stage 0, those that this backward found in `param.grad`, reduced.
        for index, gradient in enumerate(gradients):
            hook = weak_hook(self._on_gradient, index)
            self._handles += [param.register_post_accumulate_grad_hook(hook) for param in gradient.bucket.params]

    def settle(self) -> None:
        super().settle()
        if self.has_unreduced:
            self._reduce(self._order)
        for gradient in self.gradients:
            gradient.take_back()

    def watch_outputs(self, outputs: Any) -> None:
        # A plain `loss.backward()` must be noticed in the outermost graph, and not within a reentrant checkpoint.
        if self.gradients and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            map_outputs(outputs, self._watch)

    def _watch(self, output: Tensor) -> Tensor:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(weak_hook(self._on_output_reached))
        return output

    def _on_output_reached(self, _grads: Any) -> None:
        if not self.closed_because:
            self.notice_backward()

    def _wants_reduction(self) -> bool:
        return self._stage == 2 or self.window.is_last_backward

    def _begin_backward(self) -> None:
        self._is_reducing = self._wants_reduction()
        self._due = [index for index in self._order if self._is_due(self.gradients[index])]
        self._missing, self._completed, self._waiting, self._sent = self._sizes.copy(), [], set(), set()
        for gradient in self.gradients:
            if self._is_reducing and not self.has_unreduced and gradient.is_lent:
                gradient.take_back()  # Or the sum so far would be rounded again on its way through the ranks.
                self._taken_back.append(gradient)
            elif self.has_unreduced or gradient.is_lent:
                gradient.prepare_to_accumulate(self._is_reducing and not self._is_partial)

    def _on_gradient(self, index: int, param: Tensor) -> None:
        if not self.in_backward:
            self.notice_backward()
        self._missing[index] -= 1
        self._has_gradients = True
        if self._missing[index] or self._is_partial or not self._is_reducing:
            return
        self._completed.append(index)
        if index not in self._sent and self._is_due(self.gradients[index]):
            self._waiting.add(index)
        if self._is_guest or len(param._post_accumulate_grad_hooks or ()) > 1:
            return  # The leader's reductions come first, or the program's own hook has yet to see this gradient.
        while self._waiting:
            first = self._due[len(self._sent)]
            if first not in self._waiting and len(self._waiting) < _MAX_WAITING:
                break
            self._waiting.discard(first)
            self._sent.add(first)
            self._reductions.start(self.gradients[first])

    def _end_backward(self) -> None:
        taken_back, self._taken_back = self._taken_back, []
        if self._is_direct and not self._has_gradients:
            for gradient in taken_back:
                gradient.lend()
            return
        if self._is_partial or not self._is_reducing:
            self.has_unreduced = True
            return
        for index in self._due[len(self._sent) :]:
            self._reductions.start(self.gradients[index])
        ours = sum(1 << index for index, gradient in enumerate(self.gradients) if gradient.has_unreduced)
        late = self.mesh.data.agree(self.qualified("backward"), ours, len(self.gradients))
        self._reduce([index for index in self._order if late >> index & 1])
        if not self._has_learned_order:
            self._learn_order()
        if self._stage == 0:
            for gradient in self.gradients:
                gradient.lend()

    def _reduce(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._reductions.start(self.gradients[index])
        self._reductions.finish()
        self.has_unreduced = False

    def _learn_order(self) -> None:
        ours = self._completed if self.mesh.data.rank == 0 else None
        completed = self.mesh.data.share(ours, "backward")[0]
        self._order, self._has_learned_order = list(dict.fromkeys([*completed, *self._order])), True
