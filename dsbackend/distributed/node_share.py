"""Counting the ranks that run on this node, and the cores that each of them may use."""

import socket
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch
import torch.distributed as dist

from dsbackend.device.node import NodeShare
from dsbackend.environment import usable_cores

_MAX_CORES = 2048  # The width of the bit mask that a rank sends.


def gather_node_share(group: dist.ProcessGroup) -> NodeShare:
    """Every rank of the gloo `group` calls it."""
    node = _node_id()
    own = {core % _MAX_CORES for core in usable_cores()}
    mask = sum(1 << core for core in own).to_bytes(_MAX_CORES // 8, "little")
    sent = torch.frombuffer(bytearray(node + mask), dtype=torch.uint8)
    received = [bytearray(len(sent)) for _ in range(group.size())]
    dist.all_gather([torch.frombuffer(data, dtype=torch.uint8) for data in received], sent, group)
    masks = [int.from_bytes(data[len(node) :], "little") for data in received if data.startswith(node)]
    return NodeShare.among(own, [[core for core in range(_MAX_CORES) if bits >> core & 1] for bits in masks])


def _node_id() -> bytes:
    name = socket.gethostname()
    with suppress(OSError):  # Containers on different machines may have one hostname.
        name += Path("/proc/sys/kernel/random/boot_id").read_text()
    return sha256(name.encode()).digest()
