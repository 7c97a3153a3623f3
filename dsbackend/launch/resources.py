"""Which machines and devices a job gets: the hostfile, narrowed by `--include`, `--exclude` and the counts."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dsbackend.errors import ConfigError

LOCALHOST = "localhost"
MAX_SLOTS = 1024  # Ranks on one machine.
MAX_FILE_BYTES = 2**20

# No leading dash, which ssh would read as an option. MPI's further fields, such as max_slots, may follow.
_HOST_LINE = re.compile(r"(?P<name>[^\s-]\S*)\s+slots\s*=\s*(?P<slots>[0-9]{1,9})(\s.*)?")


class Node(NamedTuple):
    """A machine, with one rank for each slot. A slot is a device as CUDA_VISIBLE_DEVICES names it."""

    name: str
    slots: tuple[str, ...]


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
    lines = enumerate((line.strip() for line in text.split("\n")), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_hostfile(path: Path) -> list[Node]:
    nodes: dict[str, Node] = {}
    for number, line in read_lines(path):
        match = _HOST_LINE.fullmatch(line.partition("#")[0].strip())
        if not match:
            raise ConfigError(f"{path}, line {number}: {line[:80]!r} is not of the form 'HOST slots=N'.")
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
        nodes = [
            Node(name, tuple(slot for slot in slots if (slot in named.get(name, ())) == bool(include)))
            for name, slots in nodes
        ]
    nodes = [node for node in nodes if node.slots]
    if not nodes:
        raise ConfigError(f"{include or exclude!r} leaves no slot to run on.")

    if num_nodes and num_nodes > len(nodes):
        raise ConfigError(f"--num_nodes is {num_nodes}, but only {len(nodes)} are known. List each in a --hostfile.")
    nodes = nodes[:num_nodes]
    if num_gpus:
        # As in DeepSpeed, the flag outranks a hostfile that lists fewer slots.
        nodes = [
            Node(name, slots[:num_gpus] if num_gpus <= len(slots) else first_slots(num_gpus)) for name, slots in nodes
        ]
    return nodes


def _read_filter(flag: str, text: str, nodes: list[Node]) -> dict[str, set[str]]:
    """`a@b:0,2` is all of host a, and two slots of host b."""
    known, named = dict(nodes), dict[str, set[str]]()
    for part in text.split("@"):
        name, has_slots, listed = (piece.strip() for piece in part.partition(":"))
        if name not in known:
            raise ConfigError(f"{flag} names the host {name!r}, but the hosts are: {', '.join(known)}.")
        slots = [slot.strip() for slot in listed.split(",")] if has_slots else known[name]
        if unknown := [slot for slot in slots if slot not in known[name]]:
            raise ConfigError(
                f"{flag} names slot {unknown[0]!r} of {name}, whose slots are 0 to {len(known[name]) - 1}."
            )
        named.setdefault(name, set()).update(slots)
    return named


def gpus_are_hidden() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def this_machine(include: str, exclude: str, num_gpus: int | None) -> Node:
    """What there is to choose from without a hostfile: the GPUs, or else as many CPU ranks as are asked for."""
    import torch

    if (include or exclude) and not gpus_are_hidden():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # These flags name devices by the machine's own numbers.
    count = 0 if gpus_are_hidden() else torch.cuda.device_count()
    if count == 0:
        return Node(LOCALHOST, first_slots(MAX_SLOTS if ":" in include else num_gpus or 1))
    if num_gpus and num_gpus > count:
        raise ConfigError(
            f"--num_gpus is {num_gpus}, but only {count} are visible. Lower it, or see CUDA_VISIBLE_DEVICES."
        )
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return Node(LOCALHOST, tuple(device.strip() for device in visible.split(",")[:count]))
    return Node(LOCALHOST, first_slots(count))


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
