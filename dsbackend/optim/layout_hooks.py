"""The update of parameters that share memory.

In PyTorch each of them has its own gradient and optimizer state, and all their updates reach the same values. Here each
has its own master, so after a step every master is given the others' updates too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend._torch_private import storage_id
from dsbackend.optim.access import safe_get_full_fp32_param, safe_set_full_fp32_param
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.memory_layouts import MemoryLayout, sharing_a_start
from dsbackend.zero.weight_formats import is_plain


class LayoutHooks:
    """Step hooks that keep `layouts` through each update."""

    def __init__(self, layouts: Sequence[MemoryLayout], optimizer: Optimizer) -> None:
        self._layouts = layouts
        self._shared = [layout for layout in layouts if layout.is_shared]
        self._masters: dict[Parameter, Tensor] = {}
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def _before_step(self, *_: Any) -> None:
        for layout in self._shared:
            layout.forget_if_untied()
        self._shared = [layout for layout in self._shared if layout.is_shared]
        self._masters = {param: safe_get_full_fp32_param(param) for each in self._shared for param in each.strides}

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        for layout in self._shared:
            views = dict(layout.views_of(self._masters[next(iter(layout.strides))].new_zeros(layout.numel)))
            for param, update in views.items():
                update += safe_get_full_fp32_param(param) - self._masters[param]
            for param, update in views.items():
                safe_set_full_fp32_param(param, self._masters.pop(param) + update)
        for layout in self._layouts:
            layout.restore()


class LateTies:
    """Finds the parameters that user code ties after `initialize`, before their buckets take that for a write."""

    def __init__(self, params: Iterable[Parameter], layouts: list[MemoryLayout], optimizer: Optimizer) -> None:
        self._params = [param for param in params if is_plain(param) and not sharded_slot_of(param) and param.numel()]
        self._layouts = layouts
        self._optimizer = optimizer

    def follow(self) -> None:
        """Add new ties to `layouts`. Every rank has made the same."""
        for group in sharing_a_start(self._params):
            if any(layout.strides.keys() >= set(group) for layout in self._layouts):
                continue
            for old in (layout for layout in self._layouts if not layout.strides.keys().isdisjoint(group)):
                group += [param for param in old.strides if storage_id(param) == storage_id(group[0])]
                old.strides.clear()
            self._layouts.append(MemoryLayout.of(list(dict.fromkeys(group))))
            LayoutHooks(self._layouts[-1:], self._optimizer)
