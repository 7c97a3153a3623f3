"""The machine that this rank shares with others: its cores, and what Linux says of its memory."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dsbackend.environment import local_world_size, usable_cores


class NodeShare(NamedTuple):
    num_ranks: int
    num_cores: int

    @classmethod
    def among(cls, own: Collection[int], affinities: Sequence[Collection[int]]) -> "NodeShare":
        """Each core is divided among the ranks that may use it, so a rank keeps the cores that are bound to it."""
        users = Counter(core for cores in affinities for core in cores)
        return cls(len(affinities), max(int(sum(Fraction(1, users[core]) for core in own)), 1))


counted_shares: WeakKeyDictionary[dist.ProcessGroup, NodeShare] = WeakKeyDictionary()  # By job.


def node_share() -> NodeShare:
    """This rank's share of its node. The ranks count themselves in `host_group`, because not every launcher does."""
    num_cores = len(usable_cores())
    if dist.group.WORLD is not None and (share := counted_shares.get(dist.group.WORLD)):
        return NodeShare(share.num_ranks, min(share.num_cores, num_cores))  # It may have been bound to cores since.
    num_ranks = local_world_size() or 1
    return NodeShare(num_ranks, max(num_cores // num_ranks, 1))


@contextmanager
def share_of_cores() -> Iterator[None]:
    """Run torch and the kernels on this rank's share of the cores. torchrun leaves a rank just one thread."""
    before = torch.get_num_threads()
    is_chosen = os.environ.get("OMP_NUM_THREADS", "1") != "1"
    share = before if is_chosen else node_share().num_cores
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def ranks_on_this_node() -> int:
    return node_share().num_ranks


def kernel_figure(path: str, name: str) -> int:
    (kibibytes,) = re.findall(rf"{name}:\s+(\d+) kB", Path(path).read_text())
    return int(kibibytes) * 1024
