"""Steps that are skipped because a gradient is not finite: the warning, and the end of a job that only skips."""

from collections import deque
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.distributed.failure import name_ranks
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import DivergenceError
from dsbackend.log import logger
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.loss_scale import LossScaler

_MAX_LOSSES = 1024  # A program may call backward for ever without a step.
_SKIPS_BEFORE_TRACING = 2

_Place = tuple[int, int, str]  # A parameter's pipeline stage, its position there, and its name.


class _Findings(NamedTuple):
    """One rank's. Each place is the last in the model, because backward spreads a NaN from there to earlier layers."""

    has_bad_loss: bool
    reduced: _Place | None
    own: _Place | None  # Among the gradients before their reduction, if they were traced.


class Skips:
    """A healthy step only keeps references to its losses. Everything is looked up after an overflow.

    A reduction hides which rank a NaN came from, unless that rank's loss shows it. So once skips repeat, hooks look at
    each rank's own gradients, until a step is applied.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, scaler: LossScaler) -> None:
        self.limit = 0
        self.steps_taken = 0  # The engine sets it, since a checkpoint moves the count.
        self._model = model
        self._mesh = mesh
        self._scaler = scaler
        self._losses: deque[Tensor] = deque(maxlen=_MAX_LOSSES)
        self._incurable = 0
        self._hooks = ExitStack()
        self._traced: dict[Tensor, Tensor] = {}  # By parameter, a number that is NaN if a gradient was not finite.

    def record_loss(self, loss: Tensor) -> None:
        # The program may go on to sum the loss over the ranks in place, which hides the rank at fault.
        self._losses.append(loss.detach().clone() if self._incurable else loss.detach())

    def end_step(self, has_updated: bool) -> None:
        self.steps_taken += 1
        self._losses.clear()
        if has_updated and self._incurable:
            self._incurable = 0
            self.stop_tracing()

    def stop_tracing(self) -> None:
        self._hooks.close()
        self._traced.clear()

    def on_overflow(self, not_finite: Collection[Tensor]) -> None:
        """Lower the loss scale and warn, or raise. Every rank calls it, with the parameters whose shard is at fault."""
        world, scaler = self._mesh.world, self._scaler
        own = _Findings(
            not all(loss.isfinite().all() for loss in self._losses),
            self._last_of(not_finite),
            self._last_of({param for param, mark in self._traced.items() if mark.isnan()}),
        )
        self.stop_tracing()
        by_rank = [_Findings(*each) for each in control.all_gather_json(world, own, "the report on a skipped step")]
        has_bad_loss = any(each.has_bad_loss for each in by_rank)
        message = (
            f"The gradients are not finite (overflow), so step {self.steps_taken + 1} is skipped. {_cause(by_rank)}"
        )

        self._incurable += has_bad_loss or not scaler.can_fall
        if 0 < self.limit <= self._incurable:
            self._incurable = 0  # The program may catch the error, and go back to a checkpoint.
            raise DivergenceError(
                f"{self.limit} steps in a row have been skipped, and no lower loss scale can cure that. "
                f"{message} Check the data and the learning rate, or raise dsbackend.max_skipped_steps."
            )
        tried = scaler.cur_scale
        try:
            scaler.update_scale(True)
        finally:  # At its minimum the scaler raises, and then the cause is needed most.
            scales = f" The loss scale was {tried:g}, and is now {scaler.cur_scale:g}." if scaler.dynamic else ""
            if world.rank == 0:
                logger.warning(message + scales)
        if self._incurable >= _SKIPS_BEFORE_TRACING and not has_bad_loss:
            for param in self._model.parameters():
                if param.requires_grad:
                    self._hooks.enter_context(param.register_hook(partial(self._trace, param)))

    def _trace(self, param: Tensor, grad: Tensor | None) -> None:
        if grad is not None:
            self._traced[param] = (grad.detach() * 0).sum() + self._traced.get(param, 0)

    def _last_of(self, params: Collection[Tensor]) -> _Place | None:
        places = (
            (self._mesh["pp"].rank, position, spec_of(param).global_name or name)
            for position, (name, param) in enumerate(self._model.named_parameters())
            if param in params
        )
        return max(places, default=None)


def _cause(by_rank: list[_Findings]) -> str:
    bad_losses = [rank for rank, each in enumerate(by_rank) if each.has_bad_loss]
    loss = f"The loss is not finite on {name_ranks(bad_losses)}." if bad_losses else "The loss is finite on every rank."
    for where, places in (
        ("as computed on", {rank: tuple(each.own) for rank, each in enumerate(by_rank) if each.own}),
        ("as reduced onto", {rank: tuple(each.reduced) for rank, each in enumerate(by_rank) if each.reduced}),
    ):
        if places:
            last = max(places.values())
            ranks = name_ranks(rank for rank, place in places.items() if place == last)
            return f"{loss} From the model's end, the first such gradient is that of {last[-1]}, {where} {ranks}."
    return f"{loss} So is each parameter's gradient, but not their total norm."
