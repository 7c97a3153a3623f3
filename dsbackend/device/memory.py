"""One engine's memory: allocation on the device and the host, and the copies between them."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from dsbackend._torch_private import set_storage_error
from dsbackend.device import cuda
from dsbackend.device.current import is_accelerator, module_of
from dsbackend.device.node import kernel_figure, ranks_on_this_node
from dsbackend.device.pages import StagingPool, use_huge_pages
from dsbackend.device.pool import Pool
from dsbackend.device.targets import DEVICE, OffloadTarget, Tier

_MIN_REGISTERED_BYTES = 1 << 20
_DOWNLOADS_IN_FLIGHT = 2
_FREED = (
    "This tensor is a view of a weight that ZeRO stage 3 has partitioned since the view was made. Keep a clone() "
    "instead, or read the weight within deepspeed.zero.GatheredParameters."
)


class Copy(Protocol):
    """A copy in flight. Either tensor may be dropped at any time.

    The device's tensor may be used, changed or resized after either wait; the host's only after `wait_on_host`.
    """

    def wait_on_device(self) -> None:
        """Work that is queued on the device from here on comes after the copy. The host does not block."""

    def wait_on_host(self) -> None:
        """Block until the copy is done."""


class Memory:
    """The memory of a CPU rank, where the host is the device. `AcceleratorMemory` is the general case."""

    host_is_device = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = Pool()  # It stays empty until an engine gives it a limit, and on a GPU for good.
        self._staging = StagingPool()

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Return a flat device tensor with undefined contents. Pass it to `give` after use."""
        if (tensor := self.pool.pop(numel, dtype)) is None:
            tensor = self.on_device(numel, dtype)
        vars(tensor)["_is_pooled"] = True
        return tensor

    def give(self, tensor: Tensor) -> None:
        """Hand back a device tensor that no transfer is using, and of which nobody else holds a view."""
        if vars(tensor).pop("_is_pooled", False):  # Only what `take` gave: others may have more owners.
            self.pool.put(tensor)

    def trim(self) -> None:
        """Free the buffers that are kept only for reuse."""
        self.pool.clear()
        self._staging.trim()

    def on_device(self, numel: int, dtype: torch.dtype) -> Tensor:
        return _allocate(numel, dtype, self.device)

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool, is_lasting: bool = False) -> Tensor:
        """A tensor that `is_lasting` lives for many steps, so it may be slow to make but must waste no space."""
        return _allocate(numel, dtype, torch.device("cpu"))

    def staging(self, nbytes: int, pinned: bool) -> Tensor:
        """At least `nbytes` bytes on the host, for a short while, on the way to or from disk."""
        return self._staging.take(nbytes)

    def resolve(self, target: OffloadTarget) -> OffloadTarget:
        is_device = target.tier is Tier.DEVICE or (target.tier is Tier.HOST and self.host_is_device)
        return DEVICE if is_device else target

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        """Start a copy between host and device, after the work that is queued on the device."""
        out.copy_(tensor)
        return _Done()

    def wait_for_copies(self) -> None:
        """Block until all that have been started are done."""

    def refill(self, tensor: Tensor) -> None:
        """Give a flat tensor whose storage was freed new storage in place, so that its views stay valid."""
        set_storage_error(tensor, None)
        if not self.pool.fill(tensor):
            tensor.untyped_storage().resize_(tensor.nbytes)
            use_huge_pages(tensor)

    def free(self, tensor: Tensor) -> None:
        """Take the memory from a tensor's storage. Until `refill`, a view raises where it would read a null pointer."""
        if not self.pool.drain(tensor):
            tensor.untyped_storage().resize_(0)
        set_storage_error(tensor, _FREED)

    def capacity(self) -> int:
        """The bytes that this rank could fill on the device."""
        return kernel_figure("/proc/meminfo", "MemAvailable") // ranks_on_this_node() + self.used()

    def used(self) -> int:
        return kernel_figure("/proc/self/status", "VmRSS")

    def peak(self) -> int:
        """The most that `used` has been since `reset_peak`."""
        return kernel_figure("/proc/self/status", "VmHWM")

    def reset_peak(self) -> None:
        with suppress(OSError):  # Some sandboxes lack it. The peak then errs on the safe side.
            Path("/proc/self/clear_refs").write_text("5")


class AcceleratorMemory(Memory):
    """Device memory is allocated and freed on the compute stream; copies run beside it, one stream per direction."""

    host_is_device = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module = module_of(device)
        self._upload, self._download = self._module.Stream(device), self._module.Stream(device)
        self._downloading: deque[Copy] = deque()

    def trim(self) -> None:
        super().trim()
        self._release_sources(keep=0)

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool, is_lasting: bool = False) -> Tensor:
        # torch's pinned allocator rounds up to a power of two and never frees, which can double the host's memory.
        nbytes = numel * dtype.itemsize
        if pinned and is_lasting and nbytes >= _MIN_REGISTERED_BYTES and cuda.is_cuda(self.device):
            return cuda.registered_bytes(nbytes, self.device).view(dtype)
        return _allocate(numel, dtype, torch.device("cpu"), pinned)

    def staging(self, nbytes: int, pinned: bool) -> Tensor:
        # That allocator does know when the copies from a dropped block have ended. Unpinned ones end at once.
        return self.on_host(nbytes, torch.uint8, pinned) if pinned else super().staging(nbytes, pinned)

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        compute = self._module.current_stream(self.device)
        stream = self._download if out.is_cpu else self._upload
        stream.wait_stream(compute)  # For an upload too: earlier work may still be using the target's memory.
        with self._module.stream(stream):
            out.copy_(tensor, non_blocking=True)
        copy = _StreamCopy(stream.record_event(), compute, tensor if out.is_cpu else out)
        if out.is_cpu:
            self._downloading.append(copy)
            self._release_sources(keep=_DOWNLOADS_IN_FLIGHT)
        return copy

    def wait_for_copies(self) -> None:
        self._upload.synchronize()
        self._download.synchronize()
        self._release_sources(keep=0)

    def capacity(self) -> int:
        return self._module.mem_get_info(self.device)[0] + self._module.memory_reserved(self.device)

    def used(self) -> int:
        return self._module.memory_allocated(self.device)

    def peak(self) -> int:
        return self._module.max_memory_allocated(self.device)

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats(self.device)

    def _release_sources(self, keep: int) -> None:
        while len(self._downloading) > keep:
            self._downloading.popleft().wait_on_device()


def memory_for(device: torch.device) -> Memory:
    return AcceleratorMemory(device) if is_accelerator(device) else Memory(device)


def _allocate(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):  # Buffers outlive the call, and inference tensors cannot be written to later.
        return use_huge_pages(torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned))


class _Done:
    def wait_on_device(self) -> None:
        pass

    def wait_on_host(self) -> None:
        pass


class _StreamCopy:
    """A copy on a side stream.

    The allocator would hand a dropped tensor out again while the copy still uses it. So this holds the device's tensor
    until the compute stream has been made to wait for the copy.
    """

    def __init__(self, event: torch.Event, compute: torch.Stream, on_device: Tensor) -> None:
        self._event = event
        self._compute = compute
        self._held: Tensor | None = on_device

    def wait_on_device(self) -> None:
        current = module_of(self._compute.device).current_stream(self._compute.device)
        if current != self._compute:
            current.wait_event(self._event)
        self._release()

    def wait_on_host(self) -> None:
        self._event.synchronize()
        self._held = None

    def _release(self) -> None:
        if self._held is not None:
            self._compute.wait_event(self._event)
            self._held = None

    __del__ = _release  # An unused prefetch is never waited for.


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as a flat view of its real and imaginary parts, which collectives and kernels take."""
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
