"""Starting or adopting torch's default process group."""

import os
from collections import defaultdict
from datetime import timedelta

import torch.distributed as dist

from dsbackend.device.current import select_device
from dsbackend.distributed import flight_recorder
from dsbackend.distributed.loader_workers import shield_loader_workers
from dsbackend.distributed.watchdog import watch_for_hangs
from dsbackend.environment import discover
from dsbackend.errors import ConfigError, UsageError
from dsbackend.nccl import order_nccl_launches

# The connections that this process has made to each store, by host, port and number of ranks.
_connections: defaultdict[tuple[str, int, int], list[dist.TCPStore]] = defaultdict(list)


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
    """Join the job's process group, unless torch has one already.

    Args:
        dist_backend: torch's name of a backend. The default is the device's own: NCCL on CUDA, and gloo on a CPU.
        auto_mpi_discovery: Whether to read the ranks from MPI when torchrun's variables are missing.
        distributed_port: The master port, if MASTER_PORT is unset.
        verbose: Unused, because nothing is printed.
        timeout: How long a collective may wait. The default is DEEPSPEED_TIMEOUT minutes, or 10.
        init_method: A rendezvous URL, as for `torch.distributed.init_process_group`. The default is "env://".
        dist_init_required: If False, a process group must exist already.
        config: Unused. The engine reads `comms_logger` from its own config.
        rank: This process's rank, for an `init_method` that does not give it.
        world_size: The number of ranks, for an `init_method` that does not give it.
    """
    order_nccl_launches()
    shield_loader_workers()
    if dist.is_initialized():
        watch_for_hangs()
        return
    if dist_init_required is False:
        raise UsageError(
            "dist_init_required is False, but there is no process group. Leave the argument out, or call "
            "torch.distributed.init_process_group first."
        )
    if init_method is None:
        discover(distributed_port, auto_mpi_discovery)
    device = select_device()
    backend = dist_backend or dist.get_default_backend_for_device(device)
    timeout = timeout or _default_timeout()
    store, rank, world_size = _rendezvous(init_method or "env://", rank, world_size, timeout)
    if "nccl" in backend:
        flight_recorder.turn_on()
    dist.init_process_group(backend, store=store, timeout=timeout, rank=rank, world_size=world_size)
    watch_for_hangs()


def _rendezvous(url: str, rank: int, world_size: int, timeout: timedelta) -> tuple[dist.Store, int, int]:
    """torch's rendezvous, made safe to repeat after `destroy_process_group`.

    A rank that comes back early would meet rank 0's old store, and read old addresses there or lose it midway. So the
    store stays open, and each process group has keys of its own.
    """
    store, rank, world_size = next(dist.rendezvous(url, rank, world_size, timeout=timeout))
    store.set_timeout(timeout)
    if isinstance(store, dist.TCPStore) and world_size > 1:
        connections = _connections[store.host, store.port, world_size]
        connections.append(store)
        store = dist.PrefixStore(f"dsbackend/{world_size} ranks/group {len(connections)}", store)
    return store, rank, world_size


def _default_timeout() -> timedelta:
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "10")
    try:
        return timedelta(minutes=float(minutes))
    except (ValueError, OverflowError):
        raise ConfigError(f'DEEPSPEED_TIMEOUT is "{minutes}". It should be a number of minutes.') from None
