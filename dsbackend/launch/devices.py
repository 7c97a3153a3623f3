"""Which devices a node's ranks get. They never leave those that CUDA_VISIBLE_DEVICES grants."""

import os
import socket
from collections.abc import Sequence
from itertools import takewhile

from dsbackend.errors import ConfigError
from dsbackend.launch.resources import LOCALHOST, MAX_SLOTS, Node, first_slots

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def granted() -> list[str] | None:
    """The devices that this process may use, by number or UUID. None means all of them."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return []
    if (text := os.environ.get(_VARIABLE)) is None:
        return None
    # CUDA reads up to the first entry that names no device, such as -1 or SLURM's NoDevFiles.
    entries = (entry.strip() for entry in text.split(","))
    return list(takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))


def are_numbers(devices: Sequence[str]) -> bool:
    return all(device.isdecimal() for device in devices)


def this_machine(include: str, num_gpus: int | None) -> Node:
    """What there is to choose from without a hostfile: the GPUs, or else as many CPU ranks as are asked for."""
    devices = granted()
    count = 0
    if devices != []:
        from dsbackend.device import cuda  # This imports torch, which takes seconds.

        count = cuda.device_count()
    if count == 0:
        return Node(LOCALHOST, first_slots(MAX_SLOTS if ":" in include else num_gpus or 1))
    if num_gpus and num_gpus > count:
        raise ConfigError(f"--num_gpus is {num_gpus}, but only {count} are visible. Lower it, or see {_VARIABLE}.")
    return Node(LOCALHOST, tuple(devices[:count]) if devices and are_numbers(devices) else first_slots(count))


def devices_for(node: Node) -> Sequence[str]:
    """The device of each of the node's ranks, judged by this process's variables. CPU ranks have none."""
    devices = granted()
    if not devices:
        return node.slots if devices is None else []
    setting = f"{_VARIABLE} grants only {','.join(devices)}"
    if not node.by_number:
        if len(node.slots) > len(devices):
            raise ConfigError(
                f"{node.name} is to run {len(node.slots)} ranks, but {setting}. "
                f"Give --num_gpus {len(devices)}, or unset the variable."
            )
        return devices[: len(node.slots)]
    # UUIDs do not tell the machine's numbers, so there a number is an index into the list.
    by_slot = dict(zip(devices if are_numbers(devices) else first_slots(len(devices)), devices, strict=True))
    if outside := [slot for slot in node.slots if slot not in by_slot]:
        raise ConfigError(
            f"--include or --exclude leaves device {outside[0]} of {node.name}, but {setting}. "
            "Choose among those, or unset the variable."
        )
    return [by_slot[slot] for slot in node.slots]


def inherit_devices(launching_host: str, launching_devices: str) -> None:
    """ssh drops the launching shell's variable. It holds on that machine, and on others that have none of their own."""
    is_same_machine = socket.gethostname() == launching_host
    if is_same_machine or (_VARIABLE not in os.environ and are_numbers(launching_devices.split(","))):
        os.environ[_VARIABLE] = launching_devices
