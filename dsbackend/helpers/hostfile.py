"""The launcher's hostfile and filters, in the plain dicts that DeepSpeed gives them."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsbackend.launch.resources import Node, read_hostfile, select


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
    return parse_resource_filter({name: range(count) for name, count in resource_pool.items()}, inclusion, exclusion)


def parse_resource_filter(
    host_info: Mapping[str, Sequence[int]], include_str: str = "", exclude_str: str = ""
) -> dict[str, list[int]]:
    """Like `parse_inclusion_exclusion`, given each host's slots and not their number."""
    nodes = [Node(name, tuple(map(str, slots))) for name, slots in host_info.items()]
    return {node.name: list(map(int, node.slots)) for node in select(nodes, include_str, exclude_str)}


def encode_world_info(world_info: Mapping[str, Sequence[int]]) -> str:
    """Write each host's slots as JSON in base64, which can pass through a remote shell."""
    return base64.urlsafe_b64encode(json.dumps(world_info).encode()).decode()
