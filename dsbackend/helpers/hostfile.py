"""The launcher's hostfile and filters, in the plain dicts that DeepSpeed gives them."""

import os
from collections.abc import Mapping
from pathlib import Path

from dsbackend.launch.resources import Node, first_slots, read_hostfile, select


def fetch_hostfile(hostfile_path: str | os.PathLike[str]) -> dict[str, int] | None:
    """Read a hostfile.

    Args:
        hostfile_path: A file with lines of the form `HOST slots=N`.

    Returns:
        Each host's number of slots, in the file's order. None if there is no such file.
    """
    if not os.path.isfile(hostfile_path):
        return None
    return {node.name: len(node.slots) for node in read_hostfile(Path(hostfile_path))}


def parse_inclusion_exclusion(resource_pool: Mapping[str, int], inclusion: str, exclusion: str) -> dict[str, list[int]]:
    """Apply the launcher's `--include` or `--exclude`.

    Args:
        resource_pool: Each host's number of slots.
        inclusion: A filter such as `a@b:0,2`, or an empty string.
        exclusion: Likewise. Give at most one of the two.

    Returns:
        The slots that are left, by host.
    """
    nodes = [Node(name, first_slots(count)) for name, count in resource_pool.items()]
    return {node.name: list(map(int, node.slots)) for node in select(nodes, inclusion, exclusion)}
