"""Starting or adopting torch's default process group."""

import os
from datetime import timedelta

import torch.distributed as dist

from dsbackend.comm.device import select_device
from dsbackend.comm.environment import discover
from dsbackend.errors import ConfigError, UsageError


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Join the job's process group, unless torch has one already. It never prints, whatever `verbose` says.

    `config` is there for DeepSpeed's signature; the engine reads `comms_logger` from its own config.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise UsageError(
            "dist_init_required is False, but there is no process group. Leave the argument out, or call "
            "torch.distributed.init_process_group first."
        )
    if init_method is None:
        discover(distributed_port, auto_mpi_discovery)
    device = select_device()
    dist.init_process_group(
        dist_backend or ("nccl" if device.type == "cuda" else "gloo"),
        init_method=init_method,
        timeout=timeout or _default_timeout(),
        rank=rank,
        world_size=world_size,
    )


def _default_timeout() -> timedelta:
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "10")
    try:
        return timedelta(minutes=float(minutes))
    except (ValueError, OverflowError):
        raise ConfigError(f'DEEPSPEED_TIMEOUT is "{minutes}". It should be a number of minutes.') from None
