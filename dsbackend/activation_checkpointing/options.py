"""The options of activation checkpointing. As in DeepSpeed they belong to the process, and not to an engine."""

from dataclasses import dataclass
from typing import Any

from dsbackend.config import load_config
from dsbackend.config.activation_checkpointing import ActivationCheckpointing
from dsbackend.device.current import select_device
from dsbackend.distributed.group import Group
from dsbackend.distributed.mpu_adapter import groups_of


@dataclass
class Options:
    is_configured: bool = False
    partition: bool = False
    on_host: bool = False
    tensor_group: Group | None = None


options = Options()


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Read the config's `activation_checkpointing` section; arguments override it. Every rank calls it.

    `mpu_` gives the tensor-parallel group, and None keeps the last one. `contiguous_checkpointing`, `num_checkpoints`,
    `synchronize` and `profile` have nothing to tune, like their keys in the config.
    """
    has_config = deepspeed_config is not None
    section = load_config(deepspeed_config).activation_checkpointing if has_config else ActivationCheckpointing()
    if mpu_ is not None:
        options.tensor_group = groups_of(mpu_, select_device()).get("tp")
    options.partition = section.partition_activations if partition_activations is None else partition_activations
    options.on_host = section.cpu_checkpointing if checkpoint_in_cpu is None else checkpoint_in_cpu
    options.is_configured = True


def is_configured() -> bool:
    return options.is_configured


def partition_activations_in_checkpoint(partition_activation: bool) -> None:
    options.partition = partition_activation


def set_num_layers(nlayers: int) -> None:
    """DeepSpeed sizes a buffer by this. Here each saved activation has its own, so there is nothing to size."""


def reset() -> None:
    """DeepSpeed frees that buffer here. Saved activations are freed with their graph, so none is left to free."""
