"""The engine's methods that place its state, and move it while it runs."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.comm.mesh import Mesh
from dsbackend.config import Config
from dsbackend.engine.accumulation import Accumulation
from dsbackend.engine.auto_offload import AutoOffload
from dsbackend.engine.footprint import Footprint, Training, count_states, footprint_of
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.log import logger
from dsbackend.offload.memory import memory_for
from dsbackend.offload.places import Tier
from dsbackend.offload.space import check_disk_space
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.bucket import slot_of
from dsbackend.zero.grouping import is_shardable
from dsbackend.zero.policy import Policy
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.units import find_blocks

STATE_KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")


class Offloading:
    module: nn.Module
    settings: Config
    mesh: Mesh
    runtime: Runtime
    basic_optimizer: Optimizer | None
    sharded_optimizer: ShardedOptimizer | None
    _window: Accumulation
    _auto_offload: AutoOffload | None = None
    _parked_weights: "_ParkedWeights | None" = None

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Lend the device's memory to other work: move the kinds of state in `include`, or all, to the host.

        Every rank calls it, between passes. What a forward or an update needs comes back by itself.
        """
        kinds = _state_kinds(include)
        if device == "none":
            logger.warning('offload_states was given the device "none", so nothing moves.')
            return
        if device != "cpu":
            raise UnsupportedError(f'offload_states moves state to "cpu" only, and not to {device!r}.')
        runtime, optimizer = self.runtime, self.sharded_optimizer
        runtime.check_open()
        if runtime.in_backward or getattr(runtime, "in_forward", False):
            raise UsageError("offload_states cannot be called from within a forward or a backward.")

        if "lp_grads" in kinds:
            runtime.settle()
            for gradient in runtime.gradients:
                gradient.park(pin_memory)
        if "lp_params" in kinds:
            runtime.drop_gathered()
            self._parked_weights = self._parked_weights or _ParkedWeights(self.module, runtime)
            self._parked_weights.park(pin_memory)
        if optimizer:
            optimizer.update.park(pin_memory, masters="hp_params" in kinds, state="optim_states" in kinds)
        runtime.memory.trim()  # This covers "contiguous_grad_buffer": gradient buffers are only ever pooled.
        if not non_blocking:
            runtime.memory.wait_for_copies()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back what `offload_states` has moved. Gradients come back as they are used."""
        self.runtime.check_open()
        if self._parked_weights:
            self._parked_weights.unpark()
        if self.sharded_optimizer:
            self.sharded_optimizer.update.unpark()
        if not non_blocking:
            self.runtime.memory.wait_for_copies()

    def _first_placement(self, policy: Policy, groups: Mapping[Parameter, int]) -> Policy:
        """The policy to build the shards with."""
        uses_disk = Tier.DISK in (policy.weight_place.tier, policy.state_place.tier)
        if self.settings.dsbackend.offloads_automatically:
            memory = memory_for(self.mesh.device)
            self._auto_offload = auto = AutoOffload(self.settings.dsbackend.offload_budget, memory)
            weights = sum(bucket.weights for bucket in self._footprint(policy, groups).buckets)
            is_tight = self.mesh.data.vote(weights > auto.budget / 2, 1, "automatic offload")
            policy = auto.first_policy(policy, weights_fit=not is_tight)
        if uses_disk:
            needs: Counter[Path] = Counter()
            for place, nbytes in self._footprint(policy, groups).by_place().items():
                if place.folder:
                    needs[place.folder] += nbytes
            check_disk_space(needs, self.mesh.world)
        if self._auto_offload:
            memory.reset_peak()
        return policy

    def _review_placement(self) -> None:
        """Called after every update."""
        if self._auto_offload and self.sharded_optimizer:
            self._auto_offload.review(self.sharded_optimizer)

    def _footprint(self, policy: Policy, groups: Mapping[Parameter, int]) -> Footprint:
        return footprint_of(find_blocks(self.module), groups, self._training(policy))

    def _training(self, policy: Policy) -> Training:
        num_states = count_states(self.basic_optimizer)
        return Training(self.settings, policy, self.mesh.dims, num_states, self._window.steps)


class _ParkedWeights:
    """The model's weights on the host. Stage 3 gathers them from there; below it, any forward brings them back."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._module, self._runtime = module, runtime
        self._loose: list[Parameter] = []
        self._hooks: list[Any] = []

    def park(self, pinned: bool) -> None:
        if self._runtime.memory.host_is_device:
            return
        self._remove_hooks()
        for bucket in self._runtime.buckets:
            bucket.park(pinned)
        for param in self._module.parameters():
            if is_shardable(param) and not slot_of(param) and not param.is_cpu:
                param.data = param.data.cpu()
                self._loose.append(param)
        if self._loose or not all(bucket.is_sharded for bucket in self._runtime.buckets):
            # On every module, because `generate` may never call the outermost.
            self._hooks = [module.register_forward_pre_hook(self._on_forward) for module in self._module.modules()]

    def unpark(self) -> None:
        self._remove_hooks()
        for bucket in self._runtime.buckets:
            bucket.unpark()
        while self._loose:
            param = self._loose.pop()
            param.data = param.data.to(self._runtime.memory.device)

    def _on_forward(self, *_: Any) -> None:
        with torch.inference_mode(False):
            self.unpark()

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
