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
    """Set the process's options for activation checkpointing. Every rank calls it.

    Args:
        mpu_: Gives the tensor-parallel group. None keeps the last one.
        deepspeed_config: A config whose `activation_checkpointing` section gives the defaults.
        partition_activations: Whether saved inputs are sharded over the tensor-parallel ranks.
        contiguous_checkpointing: Has nothing to tune, because saved inputs share no buffer.
        num_checkpoints: Has nothing to tune, for the same reason.
        checkpoint_in_cpu: Whether saved inputs are offloaded to host memory.
        synchronize: Has nothing to tune, like its key in the config.
        profile: Has nothing to tune, like its key in the config.
    """
    has_config = deepspeed_config is not None
    section = load_config(deepspeed_config).activation_checkpointing if has_config else ActivationCheckpointing()
    if mpu_ is not None:
        options.tensor_group = groups_of(mpu_, select_device()).get("tp")
    options.partition = section.partition_activations if partition_activations is None else partition_activations
    options.on_host = section.cpu_checkpointing if checkpoint_in_cpu is None else checkpoint_in_cpu
    options.is_configured = True


def is_configured() -> bool:
    """Return whether `configure` has been called."""
    return options.is_configured


def partition_activations_in_checkpoint(partition_activation: bool) -> None:
    """Switch the sharding of saved inputs on or off.

    Args:
        partition_activation: Whether they are sharded over the tensor-parallel ranks.
    """
    options.partition = partition_activation


def set_num_layers(nlayers: int) -> None:
    """Do nothing. DeepSpeed sizes a shared buffer here, but each of our saved inputs has its own.

    Args:
        nlayers: The number of checkpoints in a forward.
    """


def reset() -> None:
    """Do nothing. DeepSpeed frees its shared buffer here, but our saved inputs are freed with their graph."""
