"""The gloo group over all ranks, on which hosts agree without waiting for their devices."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil
import torch.distributed as dist

from dsbackend._torch_private import default_process_group, timeout_of
from dsbackend.device.node import counted_shares
from dsbackend.distributed.failure import explained
from dsbackend.distributed.node_share import gather_node_share
from dsbackend.environment import address_towards, local_world_size
from dsbackend.errors import CommunicationError

_MAX_EAGER_RANKS = 64  # Beyond, a socket from each rank to every other would take too long and too many files.

# Weak, or a process group that user code has destroyed would keep its store, and the next one would hang.
_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def is_on_host(group: dist.ProcessGroup) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def host_group() -> dist.ProcessGroup:
    """The default group if it has gloo, else a gloo group of all ranks. They make their first call together."""
    world = default_process_group()
    if is_on_host(world):
        if world.size() > 1 and world not in counted_shares:
            with explained("the ranks' first exchange"):
                counted_shares[world] = gather_node_share(world)
        return world
    if world not in _host_groups:
        _host_groups[world] = new_host_group(world)
    return _host_groups[world]


def new_host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    # NCCL jobs have never had to set gloo up, and its own choice, the hostname's address, is often a loopback one.
    is_chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    if not is_chosen and (interface := _nccl_interface() or _interface_to_other_ranks(world.size())):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    if world.size() > _MAX_EAGER_RANKS:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    try:
        host = dist.new_group(backend="gloo", timeout=timeout_of(world))
        counted_shares[world] = gather_node_share(host)  # Lazy connections are made here, so they fail here too.
        return host
    except RuntimeError as error:
        raise CommunicationError(
            f"Rank {world.rank()} could not connect to the other ranks over TCP, which dsbackend needs beside NCCL. "
            f"Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes; it is "
            f"{os.environ.get('GLOO_SOCKET_IFNAME', 'unset')}. Gloo said: {error}"
        ) from error


def _nccl_interface() -> str | None:
    """The first interface that NCCL_SOCKET_IFNAME allows. It lists prefixes; `^` excludes them and `=` means names."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "").strip()
    excludes = setting.startswith("^")
    is_exact = setting.removeprefix("^").startswith("=")
    if not (listed := tuple(filter(None, (entry.partition(":")[0] for entry in setting.lstrip("^=").split(","))))):
        return None
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    allowed = [
        (_is_loopback(entry.address), entry.family != socket.AF_INET, name)
        for name, entries in psutil.net_if_addrs().items()
        if name in up and (name in listed if is_exact else name.startswith(listed)) != excludes
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return min(allowed, key=lambda found: found[:2])[2] if allowed else None


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _interface_to_other_ranks(num_ranks: int) -> str | None:
    """The interface on the way to the first node. If that is this node's loopback, the default route's."""
    is_one_node = local_world_size() == num_ranks
    with suppress(OSError, KeyError):
        own = address_towards(os.environ["MASTER_ADDR"])
        if is_one_node or not _is_loopback(own):
            named = psutil.net_if_addrs().items()
            return next((name for name, entries in named if own in [entry.address for entry in entries]), None)
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return next((name for name, destination, *_ in routes if destination == "00000000"), None)
    return None
