"""Which machines and devices a job gets: the hostfile, narrowed by `--include`, `--exclude` and the counts."""

import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from dsbackend.errors import ConfigError

LOCALHOST = "localhost"
MAX_SLOTS = 1024  # Ranks on one machine.
MAX_FILE_BYTES = 2**20

# No leading dash, which ssh would read as an option. MPI's further fields, such as max_slots, may follow,
# but nothing that could be another host.
_HOST_LINE = re.compile(
    r"(?P<name>(?!-)[^\s,;=\[\]{}\"']+)\s+slots\s*=\s*(?P<slots>[0-9]{1,9})(\s+(?!slots\b)[\w-]+\s*=\s*[^\s=]+)*",
    re.IGNORECASE,
)
# Joined files and text that was pasted from a page have these in the middle.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


class Node(NamedTuple):
    """A machine, with one rank for each slot."""

    name: str
    slots: tuple[str, ...]
    by_number: bool = False  # A filter named the slots, so they are these devices and not just so many.


def first_slots(count: int) -> tuple[str, ...]:
    if count > MAX_SLOTS:
        raise ConfigError(f"{count} ranks on one machine are more than the limit of {MAX_SLOTS}.")
    return tuple(map(str, range(count)))


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines of a small text file, less blank ones and comments."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Is it the right file?")
    lines = enumerate((line.strip() for line in text.translate(_INVISIBLE).splitlines()), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_hostfile(path: Path) -> list[Node]:
    nodes: dict[str, Node] = {}
    for number, line in read_lines(path):
        match = _HOST_LINE.fullmatch(line.partition("#")[0].strip())
        if not match:
            raise ConfigError(
                f"{path}, line {number}: {line[:80]!r} is not of the form 'HOST slots=N'. "
                "Give each host a line of its own, and start a comment with #."
            )
        if match["name"] in nodes:
            raise ConfigError(f"{path}, line {number}: {match['name']} is listed twice. Give each host one line.")
        nodes[match["name"]] = Node(match["name"], first_slots(int(match["slots"])))
    if not any(node.slots for node in nodes.values()):
        raise ConfigError(f"{path} lists no slots. Give each host a line of the form 'HOST slots=N'.")
    return list(nodes.values())


def select(
    nodes: list[Node], include: str = "", exclude: str = "", num_nodes: int | None = None, num_gpus: int | None = None
) -> list[Node]:
    """The nodes and slots that the flags leave, in the hostfile's order."""
    if include and exclude:
        raise ConfigError("--include and --exclude cannot be combined. Give one of them.")
    if (include or exclude) and (num_nodes or num_gpus):
        raise ConfigError("--num_nodes and --num_gpus cannot be combined with --include or --exclude.")

    if include or exclude:
        named = _read_filter("--include" if include else "--exclude", include or exclude, nodes)
        nodes = [_filtered(node, named, keep=bool(include)) for node in nodes]
    nodes = [node for node in nodes if node.slots]
    if not nodes:
        raise ConfigError(f"{include or exclude!r} leaves no slot to run on.")

    if num_nodes and num_nodes > len(nodes):
        raise ConfigError(f"--num_nodes is {num_nodes}, but only {len(nodes)} are known. List each in a --hostfile.")
    nodes = nodes[:num_nodes]
    if num_gpus:
        # As in DeepSpeed, the flag outranks a hostfile that lists fewer slots.
        nodes = [Node(node.name, first_slots(num_gpus)) for node in nodes]
    return nodes


def _filtered(node: Node, named: dict[str, set[str] | None], *, keep: bool) -> Node:
    listed = named.get(node.name, set())
    slots = tuple(slot for slot in node.slots if (listed is None or slot in listed) == keep)
    return Node(node.name, slots, by_number=bool(listed))


def _read_filter(flag: str, text: str, nodes: list[Node]) -> dict[str, set[str] | None]:
    """`a@b:0,2` is all of host a (None), and two slots of host b."""
    known = {node.name: node.slots for node in nodes}
    named = dict[str, set[str] | None]()
    for part in text.split("@"):
        name, has_slots, listed = (piece.strip() for piece in part.partition(":"))
        if name not in known:
            raise ConfigError(f"{flag} names the host {name!r}, but the hosts are: {', '.join(known)}.")
        slots = [slot.strip() for slot in listed.split(",")] if has_slots else []
        if unknown := [slot for slot in slots if slot not in known[name]]:
            count = len(known[name])
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            there = f"0 to {count - 1}" if known[name] == first_slots(count) else ", ".join(known[name])
            hint = f" CUDA_VISIBLE_DEVICES is {visible}." if visible else ""
            raise ConfigError(f"{flag} names slot {unknown[0]!r} of {name}, whose slots are {there}.{hint}")
        earlier = named.get(name, set())
        named[name] = earlier | set(slots) if has_slots and earlier is not None else None
    return named


def is_this_machine(host: str) -> bool:
    own_name = socket.gethostname().lower()
    if host.lower() in (LOCALHOST, own_name, own_name.partition(".")[0]):
        return True
    try:
        addresses = {str(address[0]) for *_, address in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):  # A name that only ssh knows, or one with a user in it.
        return False
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return any(address in own or ipaddress.ip_address(address).is_loopback for address in addresses)


def read_core_list(text: str) -> list[int]:
    """`1,3-5` gives 1, 3, 4 and 5."""
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ConfigError(f"--bind_core_list has {part!r}. Give core numbers and rising ranges, such as 1,3-5.")
        cores.update(span)
    return sorted(cores)
