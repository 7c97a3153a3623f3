"""Stage 3's module hooks, which keep each unit unsharded only while forward or backward uses it."""

import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import (
    compiler_disabled,
    current_graph_task_id,
    is_in_function_transform,
    next_sequence_number,
    preserve_version_counter,
)
from dsbackend.errors import UnsupportedError
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.module_hooks import Handle
from dsbackend.zero.stage3.backward_hooks import (
    BackwardHook,
    Call,
    map_inputs,
    map_outputs,
    nodes_behind_other_outputs,
    watch_output,
)
from dsbackend.zero.stage3.module_patches import HookedModule, install_patches
from dsbackend.zero.stage3.residency import BACKWARD, FORWARD, Unit
from dsbackend.zero.stage3.runtime import ShardedRuntime
from dsbackend.zero.units import Block


class _Frame(NamedTuple):
    """A module call that has begun."""

    unit: Unit | None = None  # What the call has gathered.
    entries: Sequence[Any] = ()  # The graph's nodes at its inputs.
    is_outermost: bool = False
    inputs: Mapping[int, Any] = {}  # By id, each input as `_mark` returned it, the input itself, and its hook's node.
    first_node: int = 0  # The sequence number of the first node that the call can make.


_NOTHING_TO_DO = _Frame()


class ModelHooks:
    """The model keeps this object alive, and through it the runtime, so a sharded model runs without its engine."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block], runtime: ShardedRuntime) -> None:
        self.runtime = runtime
        self._model = weakref.ref(model)
        self._blocks = blocks
        self._frames: list[_Frame] = []
        self._is_bypassed = False
        self._patches: list[Handle] = []

    def install(self) -> None:
        """Hook the model. Calling it again replaces the hooks."""
        self.uninstall()
        if model := self._model():
            units = {block.module: unit for block, unit in zip(self._blocks, self.runtime.units, strict=True)}
            self._patches = install_patches(model, units, self)

    def uninstall(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def enter(self, hooked: HookedModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        """The pre-forward hook. Returns the arguments with their post-backward hooks, or None if they need none."""
        runtime = self.runtime
        is_outermost = not self._frames
        self._frames.append(_NOTHING_TO_DO)  # `leave` runs even if this fails.
        if is_outermost:
            self._begin_outermost(hooked)
        if self._is_bypassed:
            return None
        for shared in hooked.shared:
            runtime.hold(shared)
        unit = hooked.unit
        if unit is None or unit.uses & FORWARD:
            return None

        if is_in_function_transform():
            raise UnsupportedError(
                f"At ZeRO stage 3, torch.func and forward-mode differentiation cannot pass through {hooked.name}, "
                "whose weights are partitioned. Use stage 2, or torch.autograd.grad."
            )
        # A recomputation may stop half way, so it does not reshard. The unit's own backward does that.
        entries: list[Any] = []
        inputs: dict[int, Any] = {}
        self._frames[-1] = _Frame(unit, entries, self._frames[-1].is_outermost, inputs)
        runtime.acquire_to_run(unit, BACKWARD if runtime.in_backward else FORWARD)
        if not torch.is_grad_enabled():
            return None
        mark = partial(self._mark, partial(self._on_inputs_reached, unit), inputs, entries)
        marked = map_inputs(args, mark), {name: map_inputs(value, mark) for name, value in kwargs.items()}
        self._frames[-1] = self._frames[-1]._replace(first_node=next_sequence_number())
        return marked

    def leave(self, output: Any) -> Any:
        """The post-forward hook. Returns the output with its pre-backward hooks, or None if it needs none."""
        frame = self._frames.pop() if self._frames else _NOTHING_TO_DO
        if frame is _NOTHING_TO_DO:
            return None
        has_failed = output is None and sys.exc_info()[0] is not None
        try:
            return None if has_failed else self._mark_outputs(frame, output)
        finally:
            if frame.unit:
                self.runtime.release_after_forward(frame.unit)
            if frame.is_outermost:
                self.runtime.end_forward(has_failed)

    def unwind(self) -> None:
        """End the calls that an interrupt has cut short. torch runs no hook for those."""
        while self._frames:
            self.leave(None)

    @compiler_disabled
    def on_read(self, param: Tensor) -> None:
        """A parameter that is not gathered has been read from its module."""
        slot = sharded_slot_of(param)
        if slot and self.runtime.in_pass and (unit := self.runtime.unit_of.get(slot.bucket)):
            self.runtime.hold(unit)

    def _begin_outermost(self, hooked: HookedModule) -> None:
        runtime = self.runtime
        if current_graph_task_id() != -1:
            runtime.notice_backward()  # A checkpoint is being recomputed.
        # Generating under GatheredParameters needs no other rank, so ranks may take different numbers of steps.
        self._is_bypassed = not (runtime.in_backward or torch.is_grad_enabled()) and runtime.is_all_gathered
        if runtime.in_pass or self._is_bypassed:
            return
        runtime.begin_forward(hooked.name)
        self._frames[-1] = _Frame(is_outermost=True, first_node=next_sequence_number())

    def _mark_outputs(self, frame: _Frame, output: Any) -> Any:
        for marked, original, hook_node in frame.inputs.values():
            if marked is not original and marked.grad_fn is not hook_node:
                # It was changed in place. The caller's tensor has the new values, and needs their history too.
                with preserve_version_counter(original):
                    original.copy_(marked)
        unit = frame.unit
        exits: list[Any] = []
        seen: dict[int, Any] = {}
        on_backward = partial(self._on_outputs_reached, unit)
        inner = nodes_behind_other_outputs(output, frame.first_node) if torch.is_grad_enabled() else set()

        def mark(tensor: Tensor) -> Tensor:
            if tensor.grad_fn in inner and tensor.device == self.runtime.memory.device:
                watch_output(tensor, frame.first_node, on_backward)
                return tensor
            return self._mark(on_backward, seen, exits, tensor)

        output = map_outputs(output, mark)
        if unit and torch.is_grad_enabled() and self.runtime.in_forward:
            is_inert = seen and not (exits or frame.entries or unit.gradients or unit.untrained)
            if not is_inert:
                self.runtime.calls.append(Call(unit, frame.entries, exits))
        return output

    def _mark(self, on_backward: Any, seen: dict[int, Any], nodes: list[Any], tensor: Tensor) -> Tensor:
        """Put a `BackwardHook` on a tensor. One that occurs twice gets one hook: attention tests `query is key`."""
        if id(tensor) not in seen:
            # Nodes on another device run on another thread, in no order with ours.
            is_marked = tensor.requires_grad and torch.is_grad_enabled() and tensor.device == self.runtime.memory.device
            marked = BackwardHook.apply(tensor, on_backward) if is_marked else tensor
            seen[id(tensor)] = (marked, tensor, marked.grad_fn)
            if is_marked:
                nodes.append(weakref.ref(marked.grad_fn))
        return seen[id(tensor)][0]

    def _on_outputs_reached(self, unit: Unit | None) -> None:
        self.runtime.check_open()
        self.runtime.notice_backward()
        if unit:
            self.runtime.enter_backward_of(unit)

    def _on_inputs_reached(self, unit: Unit) -> None:
        if self.runtime.in_backward:
            self.runtime.leave_backward_of(unit)
