"""Stage 3's module hooks, which keep each unit unsharded only while forward or backward uses it."""

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import (
    compiler_disabled,
    current_graph_task_id,
    is_in_function_transform,
    next_sequence_number,
)
from dsbackend.errors import UnsupportedError
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.module_hooks import Handle
from dsbackend.zero.stage3.backward_hooks import Call, HookedTensors, map_inputs
from dsbackend.zero.stage3.module_patches import HookedModule, install_patches
from dsbackend.zero.stage3.residency import BACKWARD, FORWARD, Unit
from dsbackend.zero.stage3.runtime import ShardedRuntime
from dsbackend.zero.units import Block


@dataclass(slots=True)
class _Frame:
    """A module call that has begun."""

    unit: Unit | None = None  # What the call has gathered.
    is_outermost: bool = False
    inputs: HookedTensors | None = None  # None if it builds no graph.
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
        frame = self._frames[-1] = _Frame(unit, self._frames[-1].is_outermost)
        runtime.acquire_to_run(unit, BACKWARD if runtime.in_backward else FORWARD)
        if not torch.is_grad_enabled():
            return None
        frame.inputs = HookedTensors(partial(self._on_inputs_reached, unit), runtime.memory.device)
        hook = frame.inputs.hook
        args = map_inputs(args, hook)
        kwargs = {name: map_inputs(value, hook) for name, value in kwargs.items()}
        frame.first_node = next_sequence_number()
        return args, kwargs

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
        if frame.inputs:
            frame.inputs.pass_on_changes()
        if not torch.is_grad_enabled():
            return output
        unit, runtime = frame.unit, self.runtime
        outputs = HookedTensors(partial(self._on_outputs_reached, unit), runtime.memory.device)
        output = outputs.hook_outputs(output, frame.first_node)
        if unit and runtime.in_forward:
            entries = frame.inputs.nodes if frame.inputs else ()
            is_inert = outputs.has_seen_any and not (outputs.nodes or entries or unit.gradients or unit.untrained)
            if not is_inert:
                runtime.calls.append(Call(unit, entries, outputs.nodes, frame.first_node))
        return output

    def _on_outputs_reached(self, unit: Unit | None) -> None:
        self.runtime.check_open()
        self.runtime.notice_backward()
        if unit:
            self.runtime.enter_backward_of(unit)

    def _on_inputs_reached(self, unit: Unit) -> None:
        if self.runtime.in_backward:
            self.runtime.leave_backward_of(unit)
