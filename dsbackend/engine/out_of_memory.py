"""Adding to an out-of-memory error what holds the memory, and which setting would make room."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn
from torch.nn import Parameter

from dsbackend.device.memory import memory_for
from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.observe.units import size_to_string
from dsbackend.plan.footprint import Footprint, Training, footprint_of
from dsbackend.zero.policy import Policy
from dsbackend.zero.units import find_blocks

_HOST_FAILURE = "DefaultCPUAllocator: can't allocate memory"
_HEADING = "\n\nOn this rank, "


class MemoryAdvice:
    """A context that adds advice to an out-of-memory error.

    Integrations recognize the error by its type and first words, and retry with a smaller batch. So both are kept.
    """

    def __init__(
        self, model: nn.Module, groups: Mapping[Parameter, int], training: Training, device: torch.device
    ) -> None:
        self._model = model
        self._groups = groups
        self._training = training
        self._device = device

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or _HEADING in str(error):
            return
        if isinstance(error, torch.OutOfMemoryError) or (self._device.type == "cpu" and _HOST_FAILURE in str(error)):
            error.args = (f"{error}{_HEADING}{self._advice()}",)

    def _advice(self) -> str:
        memory = memory_for(self._device)
        now = self._footprint(self._training.policy)
        held = now.on(Tier.DEVICE)
        capacity = memory.capacity()
        weights = now.loose + sum(bucket.weights for bucket in now.buckets if bucket.weight_target.tier is Tier.DEVICE)
        optimizer = sum(bucket.optimizer for bucket in now.buckets if bucket.state_target.tier is Tier.DEVICE)
        lines = [
            f"model state takes {size_to_string(held)} of the device's {size_to_string(capacity)}: weights "
            f"{size_to_string(weights)}, gradients {size_to_string(held - weights - optimizer)} and optimizer state "
            f"{size_to_string(optimizer)}. The rest goes to activations, gathered blocks and other processes."
        ]
        for setting, policy in self._leaner_policies():
            if (less := self._footprint(policy).on(Tier.DEVICE)) < held:
                verdict = f"leaves {size_to_string(capacity - less)}" if less < capacity else "still does not fit"
                lines.append(f"- {setting}: {size_to_string(less)}, which {verdict}.")
                held = less
        if self._training.policy.stage == 3 and self._training.policy.cache_numel:
            lines.append('- "stage3_max_reuse_distance": 0 releases each block as soon as it has run.')
        lines.append("- A smaller micro-batch or activation checkpointing shrinks the activations.")
        return "\n".join([*lines, "`dsbackend plan` estimates the peak of each choice."])

    def _leaner_policies(self) -> Iterator[tuple[str, Policy]]:
        """Yield policies that need less device memory. Each adds one change to the one before."""
        policy = self._training.policy
        for stage in range(policy.stage + 1, 4):
            policy = replace(policy, stage=stage)
            yield f"ZeRO stage {stage}", policy
        target = OffloadTarget(Tier.DISK if self._device.type == "cpu" else Tier.HOST)
        policy = replace(policy, state_target=target, offloaded_share=1.0)
        yield f'Stage 3 with offload_optimizer to "{target.tier.value}"', policy
        yield f'That with offload_param to "{target.tier.value}" too', replace(policy, weight_target=target)

    def _footprint(self, policy: Policy) -> Footprint:
        return footprint_of(find_blocks(self._model), self._groups, self._training._replace(policy=policy))
