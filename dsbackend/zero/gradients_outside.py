"""The gradients of parameters that require one, and that the engine's optimizer does not train.

A second optimizer may step them, and `clip_grad_norm_` counts them. So they are averaged as DDP would, and are
otherwise left to user code: the engine's step neither clips nor clears them. Stage 3 keeps no gradient for such a
parameter if it is partitioned, so there the second optimizer's step raises.

Stage 0 without a loss scale is as in DeepSpeed, whose programs rely on it: such gradients lie in buckets, and the
engine's step clears them. A second optimizer that comes too late for them raises.
"""

import weakref
from collections.abc import Collection, Iterable
from functools import cache
from itertools import compress
from math import prod
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.accumulated import AccumulatedGradients
from dsbackend.zero.bucket import sharded_slot_of, slot_of
from dsbackend.zero.tensor_hooks import remove_hooks, weak_hook

_LABEL = "the gradients of parameters outside the optimizer"
_requires_grad = attrgetter("requires_grad")
_all: weakref.WeakValueDictionary[int, "OutsideGradients"] = weakref.WeakValueDictionary()  # In one order on all ranks.


class _Runtime(Protocol):
    accumulated: AccumulatedGradients
    is_stepping: bool

    def show_sum_so_far(self) -> None: ...

    def notice_backward(self) -> None: ...


class OutsideGradients:
    """Between backwards, each `grad` is such that its mean over the ranks is the gradient.

    So averaging is harmless at any time and any number of times.
    """

    def __init__(self, model: nn.Module | None, runtime: _Runtime, mesh: Mesh, gradient_scale: float) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._runtime = weakref.ref(runtime)
        self._mesh = mesh
        self._gradient_scale = gradient_scale
        self.params: list[Tensor] = []
        self.has_arrivals = False  # Whether the last backward has added to any, which `torch.autograd.grad` does not.
        self._kept: list[Tensor] = []  # Those that required a gradient in the last backward, and are not partitioned.
        self._unused: set[Tensor] = set()  # Those in buckets that no optimizer has stepped since the last backward.
        self._loss_scale = 1.0
        self._is_averaged = True
        self._handles: dict[Tensor, list[RemovableHandle]] = {}
        self._is_stale = True  # Whether a module has been given a parameter or a child since `params` was listed.
        self._module_ids: set[int] = set()
        if model is not None:
            _watch_modules()
            _all[id(self)] = self
            self._follow_model()

    def begin_backward(self, loss_scale: float) -> None:
        """Bring the sums so far to the scale of what autograd is about to add."""
        wanted = self._follow_model()
        self._kept = [param for param in wanted if not sharded_slot_of(param)]
        self._loss_scale = loss_scale
        self.has_arrivals = False
        self._rescale(self._kept, -1)
        gradients = runtime.accumulated.gradients if (runtime := self._runtime()) else ()
        self._unused = {param for gradient in gradients if not gradient.is_trained for param in gradient.bucket.params}
        if wanted or self._unused:
            _watch_optimizers()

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

    def before_step(self, optimizer: Optimizer) -> None:
        """Give a second optimizer the ranks' mean, also within an accumulation window, or say why there is none."""
        runtime = self._runtime()
        if runtime is None or not (self.params or self._unused):
            return
        stepped = {param for group in optimizer.param_groups for param in group["params"] if param.requires_grad}
        for param in filter(self._is_ours, stepped.intersection(self.params)):
            if (slot := sharded_slot_of(param)) and param.grad is None:
                raise UsageError(
                    f"This {type(optimizer).__name__} cannot train a parameter of {slot.bucket.label}: ZeRO stage 3 "
                    "has partitioned it, and keeps gradients only for the engine's own optimizer. Give the parameter "
                    "to that one, in a group of its own, or use stage 2."
                )
        if not stepped.isdisjoint(self._kept):
            self.average()
        due = stepped & self._unused
        if due and runtime.accumulated.has_unreduced:
            runtime.show_sum_so_far()
        if runtime.is_stepping and any(param.grad is None for param in due):
            raise UsageError(
                f"This {type(optimizer).__name__} has no gradients to apply: at stage 0, engine.step() has cleared "
                "those of the whole model. Step it before the engine, or use stage 1, which leaves them alone."
            )
        self._unused -= due

    def hand_over(self, trained: Collection[Tensor]) -> None:
        """The engine trains these from here on, and expects their gradients as autograd has made them."""
        self._unused.difference_update(trained)
        self._rescale([param for param in self._kept if param in trained], -1)
        self.params = [param for param in self.params if param not in trained]
        for param in self._handles.keys() & trained:
            remove_hooks(self._handles.pop(param))
        self._kept = [param for param in self._kept if param not in trained]

    def close(self) -> None:
        _all.pop(id(self), None)
        while self._handles:
            remove_hooks(self._handles.popitem()[1])
        self.params, self._kept, self._unused = [], [], set()

    def _follow_model(self) -> list[Tensor]:
        """Returns the parameters that require a gradient now. Their hooks notice a backward that reaches only them."""
        runtime, model = self._runtime(), self._model()
        if self._is_stale and runtime is not None and model is not None:
            reduced = {param for gradient in runtime.accumulated.gradients for param in gradient.bucket.params}
            self.params = [param for param in model.parameters() if param not in reduced]
            self._module_ids = set(map(id, model.modules()))
            self._is_stale = False
        with without_subclass_dispatch():
            wanted = list(filter(self._is_ours, compress(self.params, map(_requires_grad, self.params))))
        for param in (param for param in wanted if param not in self._handles):
            self._handles[param] = [
                param.register_hook(weak_hook(self._before_gradient, weakref.ref(param))),
                param.register_post_accumulate_grad_hook(weak_hook(self.note_arrival)),
            ]
        return wanted

    def _is_ours(self, param: Tensor) -> bool:
        """A part of the model may have an engine of its own."""
        slot = slot_of(param)
        owner = slot.bucket.runtime() if slot else None
        return owner is None or owner.is_closed or owner is self._runtime()

    def _before_gradient(self, param: weakref.ref[Tensor], _grad: Tensor) -> None:
        runtime, own = self._runtime(), param()
        if runtime is not None and own is not None and self._is_ours(own):
            runtime.notice_backward()

    def _groups(self, param: Tensor) -> list[Group]:
        spec = spec_of(param)
        return [self._mesh[axis] for axis in (spec.zero_axis, *spec.partial_axes) if axis != "pp"]

    @torch.no_grad()
    def _rescale(self, params: Iterable[Tensor], power: int) -> None:
        for param in params:
            factor = self._gradient_scale * prod(group.size for group in self._groups(param)) / self._loss_scale
            if param.grad is not None and factor != 1:
                param.grad.mul_(factor**power)


def before_any_step(optimizer: Optimizer, *_: Any) -> None:
    for outside in list(_all.values()):
        outside.before_step(optimizer)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(before_any_step)


def _note_registration(module: nn.Module, *_: Any) -> None:
    """A forward that slices a list of layers registers them too, in a module that is not the model's."""
    for outside in () if torch.compiler.is_compiling() else _all.values():
        outside._is_stale |= id(module) in outside._module_ids


@cache
def _watch_modules() -> None:
    """Listing a large model's parameters in every backward would slow the step."""
    register_module_parameter_registration_hook(_note_registration)
    register_module_module_registration_hook(_note_registration)
