"""The gradients of parameters that require one, and that the engine's optimizer does not train.

A second optimizer may step them, and `clip_grad_norm_` counts them. So they are averaged as DDP would, and are
otherwise left to user code: the engine's step neither clips nor clears them. Stage 3 keeps no gradient for such a
parameter if it is partitioned, so there the second optimizer's step raises.
"""

import weakref
from collections.abc import Collection, Iterable
from functools import cache
from itertools import compress
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of

_LABEL = "the gradients of parameters outside the optimizer"
_requires_grad = attrgetter("requires_grad")
_dropping: weakref.WeakSet["OutsideGradients"] = weakref.WeakSet()


class OutsideGradients:
    """Between backwards, each `grad` is such that its mean over the ranks is the gradient.

    So averaging is harmless at any time and any number of times.
    """

    def __init__(self, params: Iterable[Tensor], mesh: Mesh, gradient_scale: float) -> None:
        self._mesh = mesh
        self._gradient_scale = gradient_scale
        self.params = list(params)
        self._kept: list[Tensor] = []  # Those that required a gradient in the last backward, and are not partitioned.
        self._loss_scale = 1.0
        self._is_averaged = True
        self.has_arrivals = False  # Whether the last backward has added to any, which `torch.autograd.grad` does not.

    def requiring_grad(self) -> list[Tensor]:
        with without_subclass_dispatch():
            return list(compress(self.params, map(_requires_grad, self.params)))

    def begin_backward(self, loss_scale: float) -> None:
        """Bring the sums so far to the scale of what autograd is about to add."""
        wanted = self.requiring_grad()
        self._kept = [param for param in wanted if not sharded_slot_of(param)]
        self._loss_scale = loss_scale
        self.has_arrivals = False
        self._rescale(self._kept, -1)
        if len(self._kept) < len(wanted):
            _watch_optimizers()
            _dropping.add(self)

    def end_backward(self) -> None:
        self._rescale(self._kept, 1)

    def note_arrival(self, _param: Tensor | None = None) -> None:
        self._is_averaged = False
        self.has_arrivals = True

    @torch.no_grad()
    def average(self) -> None:
        """Every rank calls it. After an fp16 overflow `grad` is None, so that a second optimizer skips the step."""
        was_averaged, self._is_averaged = self._is_averaged, True
        if was_averaged or not self._kept:
            return
        # The flags reach only the data-parallel ranks, so a parameter with other groups is always averaged.
        is_due = (param.grad is not None or self._groups(param) != [self._mesh.data] for param in self._kept)
        ours = sum(due << index for index, due in enumerate(is_due))
        found = control.checked_all_reduce_flags(self._mesh.data, _LABEL, ours, len(self._kept))
        for param in (param for index, param in enumerate(self._kept) if found >> index & 1):
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            mean = grad.to_dense().clone(memory_format=torch.contiguous_format)
            for group in self._groups(param):
                group.all_reduce(mean.view(-1), _LABEL, 1 / group.size).wait()
            has_overflowed = self._loss_scale != 1 and not mean.isfinite().all()
            param.grad = None if has_overflowed else mean.to_sparse(grad.sparse_dim()) if grad.is_sparse else mean

    def hand_over(self, trained: Collection[Tensor]) -> None:
        """The engine trains these from here on, and expects their gradients as autograd has made them."""
        self._rescale([param for param in self._kept if param in trained], -1)
        self.params = [param for param in self.params if param not in trained]
        self._kept = [param for param in self._kept if param not in trained]

    def _groups(self, param: Tensor) -> list[Group]:
        spec = spec_of(param)
        return [self._mesh[axis] for axis in (spec.zero_axis, *spec.partial_axes) if axis != "pp"]

    @torch.no_grad()
    def _rescale(self, params: Iterable[Tensor], power: int) -> None:
        for param in params:
            factor = self._gradient_scale * prod(group.size for group in self._groups(param)) / self._loss_scale
            if param.grad is not None and factor != 1:
                param.grad.mul_(factor**power)


def refuse_second_optimizer(optimizer: Optimizer, *_: Any) -> None:
    """A pre-hook of every optimizer's step."""
    dropped = {param for outside in _dropping for param in outside.params}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param in dropped and (slot := sharded_slot_of(param)) and param.requires_grad and param.grad is None:
            raise UsageError(
                f"This {type(optimizer).__name__} cannot train a parameter of {slot.bucket.label}: ZeRO stage 3 has "
                "partitioned it, and keeps gradients only for the engine's own optimizer. Give the parameter to that "
                "one, in a group of its own, or use stage 2."
            )


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(refuse_second_optimizer)
