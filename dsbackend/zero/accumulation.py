"""Gradient accumulation: how far a job has come in the micro-batches of one update, which are called a window."""

from typing import Any

from dsbackend.errors import UsageError
from dsbackend.zero.loss_scale import LossScaler

_SAVED = (
    "forced_boundary",
    "num_backwards",
    "_num_direct",
    "_has_counted_step",
    "_has_scaled_loss",
    "_has_foreign_scale",
)
_ONE_SUM = (
    "The gradients of the micro-batches that engine.step() has counted are in one sum with those of a later backward. "
    "To keep a backward out of that sum, as a GAN's generator needs, freeze the parameters during it or pass `inputs` "
    "to it. To give up a window, call zero_grad between its last backward and engine.step()."
)


class Accumulation:
    """A window ends after `steps` micro-batches, at a boundary that user code sets, or at the optimizer's `step`."""

    def __init__(self, steps: int, is_managed: bool, loss_scaler: LossScaler) -> None:
        self.steps = steps
        self.is_managed = is_managed
        self._loss_scaler = loss_scaler
        self.micro_steps = 0  # Calls of the engine's `step`.
        self._origin = 0  # A value of `micro_steps` at which a window began.
        self.forced_boundary: bool | None = None
        self.in_no_sync = False
        self.is_coalescing = False  # Whether stages 2 and 3 too put off their reductions.
        self.num_backwards = 0
        self._num_direct = 0  # Of those, how many user code has started with `loss.backward()`.
        self._num_uncounted = 0  # And how many have come since the last `step`.
        self._has_scaled_loss = False
        self.restart()

    @property
    def position(self) -> int:
        """How many micro-batches of the current window `step` has counted."""
        return (self.micro_steps - self._origin) % self.steps

    def seek(self, micro_steps: int, position: int) -> None:
        """Go on from this count of micro-batches, of which the last `position` belong to the current window."""
        self.micro_steps = micro_steps
        self._origin = micro_steps - position

    def set_steps(self, steps: int) -> None:
        """Give the windows from here on another length."""
        if steps == self.steps:
            return
        if self.is_open:
            raise UsageError(
                f"The batch size cannot change in the middle of gradient accumulation: the losses so far were divided "
                f"by {self.steps}, and not by {steps}. Call set_train_batch_size after a step that updates the weights."
            )
        self.steps = steps
        self.seek(self.micro_steps, position=0)

    @property
    def is_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        return self.is_managed and self.position + 1 == self.steps

    @property
    def is_last_backward(self) -> bool:
        return self.is_boundary and not self.in_no_sync

    @property
    def is_open(self) -> bool:
        return self._has_counted_step or (self.forced_boundary is False and self.num_backwards > 0)

    @property
    def may_step_next(self) -> bool:
        """Whether the engine's `step` may follow the backward that is running, to count it or to update."""
        return not (self.in_no_sync or self.forced_boundary is False)

    @property
    def gradient_scale(self) -> float:
        """How many times too large the gradients are until the step."""
        return self._loss_scaler.cur_scale * (self.steps if self._num_direct else 1)

    def loss_scale_of(self, is_direct: bool) -> float:
        """The fp16 scale of the loss whose backward is beginning."""
        return self._loss_scaler.cur_scale if self._has_scaled_loss or not is_direct else 1.0

    @property
    def has_only_counted(self) -> bool:
        """Whether a window is open, and `step` has counted all of its backwards. See Note [zero_grad in a window]."""
        return not self._num_uncounted and (self.is_open or self.num_backwards > 0)

    def discard_backwards(self, can_refuse: bool) -> None:
        """User code clears the gradients.

        Note [zero_grad in a window]: many loops call `zero_grad` before every micro-batch, so it keeps what `step` has
        counted. After a later backward it cannot, since all gradients are in one sum. It then drops the whole window,
        as in plain PyTorch, if the `step` that follows ends that window. Going on with the window is an error.
        """
        has_counted = self.num_backwards > self._num_uncounted
        if has_counted and can_refuse and not self.is_boundary:
            raise UsageError(f"zero_grad cannot discard the last backward alone. {_ONE_SUM}")
        has_scaled_loss = self._has_scaled_loss  # That loss's backward may be yet to come.
        self.restart()
        self._has_scaled_loss = has_scaled_loss
        self._has_lost_counted = has_counted

    def check_backward(self) -> None:
        has_lost_counted, self._has_lost_counted = self._has_lost_counted, False
        if has_lost_counted:
            raise UsageError(f"This backward adds to an accumulation window that zero_grad has emptied. {_ONE_SUM}")

    def count_backward(self, scaled_by: "Accumulation | None") -> None:
        self.num_backwards += 1
        # Accelerate marks a micro-batch in this way, and calls no `step` for it.
        self._num_uncounted = 0 if self.forced_boundary is False else self._num_uncounted + 1
        if scaled_by is None:
            self._num_direct += 1
        elif scaled_by._loss_scaler.cur_scale != self._loss_scaler.cur_scale:
            self._has_foreign_scale = True

    def count_scaled_loss(self) -> None:
        self._has_scaled_loss = True

    def count_step(self, has_updated: bool) -> None:
        self.micro_steps += 1
        self._num_uncounted = 0
        self._has_counted_step = not has_updated

    def pending_divisor(self) -> int:
        if self._has_foreign_scale:
            raise UsageError(
                "These gradients come partly from another engine's backward, with another fp16 loss scale. Discard "
                "them with `engine.zero_grad()`, or give both engines one fixed loss_scale."
            )
        if not self._num_direct:
            return 1
        if self._loss_scaler.is_enabled and not self._has_scaled_loss:
            raise UsageError(
                "In fp16 the loss must be scaled, but `loss.backward()` was called on a plain loss. Call "
                "`engine.backward(loss)`, or `engine.scale(loss).backward()`."
            )
        if self._num_direct < self.num_backwards and self.steps > 1:
            raise UsageError(
                "One accumulation window has had both `engine.backward(loss)` and a plain `loss.backward()`, whose "
                "gradients are scaled differently. Use one of the two."
            )
        return self.steps

    def state_dict(self) -> dict[str, Any] | None:
        """None unless there are gradients to which more micro-batches will be added."""
        if not self.is_open and (not self.num_backwards or self.is_last_backward):
            return None
        state = {name.lstrip("_"): getattr(self, name) for name in _SAVED}
        return state | {"steps": self.steps, "position": self.position, "loss_scale": self._loss_scaler.cur_scale}

    def position_for(self, state: dict[str, Any]) -> int | None:
        """The position at which the same share of a window is done as in `state`, if there is one."""
        position, rest = divmod(state["position"] * self.steps, state["steps"])
        is_counted = self.is_managed and state["forced_boundary"] is None and not state["num_direct"]
        return position if self.steps == state["steps"] or (is_counted and not rest) else None

    def load_state_dict(self, state: dict[str, Any], micro_steps: int) -> None:
        position = self.position_for(state)
        assert position is not None
        for name in _SAVED:
            setattr(self, name, state[name.lstrip("_")])
        self.seek(micro_steps, position)

    def restart(self) -> None:
        self.num_backwards = self._num_direct = self._num_uncounted = 0
        self._has_counted_step = self._has_scaled_loss = self._has_foreign_scale = self._has_lost_counted = False
