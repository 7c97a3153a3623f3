"""`offload_states` and `reload_states`: freeing the device's memory for other work between steps."""

import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import Parameter

from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.log import logger
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.bucket import slot_of
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.weight_formats import is_plain

STATE_KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")


class Offloader:
    """Moves an engine's state to the host and back, when user code asks."""

    def __init__(self, module: nn.Module, runtime: Runtime, optimizer: ShardedOptimizer | None) -> None:
        self._runtime = runtime
        self._optimizer = optimizer
        self._weights = _OffloadedWeights(module, runtime)
        for bucket in runtime.buckets:
            bucket.offloader = weakref.ref(self)

    def move_weights(self, to_host: bool) -> None:
        """User code has moved a `ds_tensor`."""
        if to_host:
            self.offload(["lp_params"], "cpu", pin_memory=True, non_blocking=False)
        else:
            self._weights.reload()

    def offload(self, include: Container[str] | None, device: str, pin_memory: bool, non_blocking: bool) -> None:
        kinds = _state_kinds(include)
        if device == "none":
            logger.warning('offload_states was given the device "none", so nothing moves.')
            return
        if device != "cpu":
            raise UnsupportedError(f'offload_states moves state to "cpu" only, and not to {device!r}.')
        runtime = self._runtime
        optimizer = self._optimizer
        runtime.check_open()
        if runtime.in_pass:
            raise UsageError("offload_states cannot be called from within a forward or a backward.")

        if "lp_grads" in kinds:
            runtime.wait_for_reductions()
            for gradient in runtime.gradients:
                gradient.offload(pin_memory)
        if "lp_params" in kinds:
            runtime.drop_gathered()
            self._weights.offload(pin_memory)
        if optimizer:
            optimizer.update.offload(pin_memory, masters="hp_params" in kinds, state="optim_states" in kinds)
        runtime.memory.trim()  # This covers "contiguous_grad_buffer": gradient buffers are only ever pooled.
        if not non_blocking:
            runtime.memory.wait_for_copies()

    def reload(self, non_blocking: bool) -> None:
        self._runtime.check_open()
        self._weights.reload()
        if self._optimizer:
            self._optimizer.update.reload()
        if not non_blocking:
            self._runtime.memory.wait_for_copies()


class _OffloadedWeights:
    """The model's weights on the host. Stage 3 gathers them from there; below it, any forward brings them back."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._module = module
        self._runtime = runtime
        self._unbucketed: list[Parameter] = []
        self._hooks: list[Any] = []

    def offload(self, pinned: bool) -> None:
        if self._runtime.memory.host_is_device:
            return
        self._remove_hooks()
        for bucket in self._runtime.buckets:
            bucket.offload(pinned)
        for param in self._module.parameters():
            if is_plain(param) and not slot_of(param) and not param.is_cpu:
                param.data = param.data.cpu()
                self._unbucketed.append(param)
        if self._unbucketed or not all(bucket.is_sharded for bucket in self._runtime.buckets):
            # On every module, because `generate` may never call the outermost.
            self._hooks = [module.register_forward_pre_hook(self._on_forward) for module in self._module.modules()]

    def reload(self) -> None:
        self._remove_hooks()
        for bucket in self._runtime.buckets:
            bucket.reload()
        while self._unbucketed:
            param = self._unbucketed.pop()
            param.data = param.data.to(self._runtime.memory.device)

    def _on_forward(self, *_: Any) -> None:
        with torch.inference_mode(False):
            self.reload()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _state_kinds(include: Container[str] | None) -> list[str]:
    if include is None:
        return list(STATE_KINDS)
    if isinstance(include, str):
        include = [include]
    if isinstance(include, Iterable) and (unknown := [kind for kind in include if kind not in STATE_KINDS]):
        raise ConfigError(f"offload_states does not know {unknown}. The kinds of state are {', '.join(STATE_KINDS)}.")
    return [kind for kind in STATE_KINDS if kind in include]
