"""The device that this rank computes on, and the calls on it that are the same for every kind of device.

As in FSDP2, the calls go through torch's module for the device type, such as `torch.cuda` or `torch.xpu`.
`torch.accelerator` only finds that type, because in torch 2.6 it has no generators or memory statistics. What only CUDA
has is in cuda.py.
"""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import torch
import torch.distributed as dist

from dsbackend.errors import UnsupportedError


def device_type() -> str:
    """`DS_ACCELERATOR` if it is set, else this machine's accelerator, else "cpu"."""
    chosen = os.environ.get("DS_ACCELERATOR") or _find_accelerator() or "cpu"
    if chosen not in ("cpu", "cuda") and chosen != _find_accelerator():
        raise UnsupportedError(
            f'DS_ACCELERATOR is "{chosen}", but torch has no such device here with a backend for collectives. '
            f'Unset it, or set it to "{_find_accelerator() or "cpu"}".'
        )
    return chosen


def _find_accelerator() -> str | None:
    # CUDA comes first, because `torch.accelerator` prefers any plug-in device that a library has registered.
    if torch.cuda.is_available():
        return "cuda"
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # Apple's MPS has no collectives of its own, so such a machine trains on its CPU.
    has_collectives = found is not None and dist.Backend.default_device_backend_map.get(found.type, "gloo") != "gloo"
    return found.type if found and has_collectives else None


def accelerator_properties() -> Iterator[Any]:
    """torch's description of each of this machine's accelerators, with its `name` and `total_memory`."""
    if found := _find_accelerator():
        module = torch.get_device_module(found)
        yield from map(module.get_device_properties, range(module.device_count()))


def is_accelerator(device: torch.device) -> bool:
    """Whether the device has memory and streams of its own."""
    return device.type not in ("cpu", "meta")


def module_of(device: torch.device) -> ModuleType:
    return torch.get_device_module(device.type)


def select_device() -> torch.device:
    """Make this rank's device the current one, and return it."""
    device = torch.device(device_type())
    if not is_accelerator(device):
        return device
    module = module_of(device)
    if "LOCAL_RANK" in os.environ:
        # A scheduler may show each rank only its own GPU, and gloo ranks may share one.
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
    return torch.device(device.type, module.current_device())


def set_device_index(index: int) -> None:
    """Make that accelerator the current one. A CPU rank has no choice to make."""
    if is_accelerator(device := torch.device(device_type())):
        module_of(device).set_device(index)


def device_in_use() -> torch.device:
    """The accelerator if this process has started to use it, else the CPU. Asking does not initialize the device."""
    device = torch.device(device_type())
    return device if is_accelerator(device) and module_of(device).is_initialized() else torch.device("cpu")


def synchronize(device: torch.device) -> None:
    """Block until all streams of the device are idle."""
    if is_accelerator(device):
        module_of(device).synchronize(device)


def synchronize_current_stream(device: torch.device) -> None:
    if is_accelerator(device):
        module_of(device).current_stream(device).synchronize()


def empty_cache(device: torch.device) -> None:
    if is_accelerator(device):
        module_of(device).empty_cache()


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that dropout on `device` draws from."""
    if not is_accelerator(device):
        return torch.default_generator
    module = module_of(device)
    module.init()  # This makes the generators.
    return module.default_generators[module.current_device() if device.index is None else device.index]


def fork_generators(device: torch.device) -> AbstractContextManager[None]:
    """When the block ends, the default generators of the host and of `device` are as they were before it."""
    return (
        torch.random.fork_rng([device], device_type=device.type)
        if is_accelerator(device)
        else torch.random.fork_rng([])
    )


class TimingEvent(Protocol):
    """The part of `torch.Event` that timers use."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Any) -> float:
        """The milliseconds until `end`, which is an event of the same kind."""


class _HostEvent:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1000


def record_timing_event(device: torch.device) -> TimingEvent:
    """Mark the time at which the work that is queued on the current stream ends. The host does not wait."""
    if not is_accelerator(device):
        return _HostEvent()
    module = module_of(device)
    return module.current_stream().record_event(module.Event(enable_timing=True))
