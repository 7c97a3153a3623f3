"""The machine that this rank shares with others: its cores, and what Linux says of its memory."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dsbackend.distributed.host import node_share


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
