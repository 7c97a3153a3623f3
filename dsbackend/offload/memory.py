"""One engine's memory: allocation on the device and the host, and the copies between them."""

import ctypes
import mmap
import sys
from collections import defaultdict, deque
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class Tier(Enum):
    DEVICE = "none"
    HOST = "cpu"
    DISK = "nvme"


class Place(NamedTuple):
    tier: Tier = Tier.DEVICE
    pinned: bool = True
    folder: Path | None = None  # For the disk.


DEVICE = Place()


class Copy(Protocol):
    """A copy in flight. Until one of the waits, its source may be dropped but not changed, and its target neither."""

    def wait_on_device(self) -> None:
        """Work that is queued on the device from here on comes after the copy. The host does not block."""

    def wait_on_host(self) -> None:
        """Block until the copy is done."""


class Memory:
    """On a CPU the host is the device, so nothing is copied. `CudaMemory` is the general case."""

    host_is_device = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._idle: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A flat device tensor with any contents. Pooled, because fresh host memory costs a page fault per 4 KiB."""
        idle = self._idle[numel, dtype]
        tensor = idle.pop() if idle else self.on_device(numel, dtype)
        vars(tensor)["_is_pooled"] = True
        return tensor

    def give(self, tensor: Tensor) -> None:
        """Hand back a device tensor that no transfer is using, and of which nobody else holds a view."""
        if vars(tensor).pop("_is_pooled", False):  # Only what `take` gave, so that the pool cannot grow without end.
            self._idle[tensor.numel(), tensor.dtype].append(tensor)

    def trim(self) -> None:
        self._idle.clear()

    def on_device(self, numel: int, dtype: torch.dtype) -> Tensor:
        return _allocate(numel, dtype, self.device)

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool) -> Tensor:
        return _allocate(numel, dtype, torch.device("cpu"))

    def resolve(self, place: Place) -> Place:
        return DEVICE if place.tier is Tier.HOST and self.host_is_device else place

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        """Start a copy between host and device, after the work that is queued on the device."""
        out.copy_(tensor)
        return _Done()

    def refill(self, tensor: Tensor) -> None:
        """Give a flat tensor whose storage was freed new storage in place, so that its views stay valid."""
        tensor.untyped_storage().resize_(tensor.nbytes)
        _use_huge_pages(tensor)

    def free(self, tensor: Tensor) -> None:
        tensor.untyped_storage().resize_(0)


class CudaMemory(Memory):
    """Device memory is allocated and freed on the compute stream; copies run beside it, one stream per direction."""

    host_is_device = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._upload, self._download = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._downloading: deque[tuple[Copy, Tensor]] = deque()

    def give(self, tensor: Tensor) -> None:
        """torch's caching allocator is the pool."""

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool) -> Tensor:
        return _allocate(numel, dtype, torch.device("cpu"), pinned)

    def trim(self) -> None:
        self._forget_downloads(keep=0)

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        stream = self._upload if out.is_cuda else self._download
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            out.copy_(tensor, non_blocking=True)
        copy = _StreamCopy(stream.record_event(), self.device)
        if not out.is_cuda:
            self._downloading.append((copy, tensor))
            self._forget_downloads(keep=2)
        return copy

    def _forget_downloads(self, keep: int) -> None:
        # The allocator may reuse a source as soon as we drop it, so the compute stream first waits for its copy.
        while len(self._downloading) > keep:
            self._downloading[0][0].wait_on_device()
            self._downloading.popleft()


MEMORY_BY_DEVICE_TYPE: dict[str, type[Memory]] = {"cpu": Memory, "cuda": CudaMemory}


def memory_for(device: torch.device) -> Memory:
    return MEMORY_BY_DEVICE_TYPE[device.type](device)


def _allocate(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):  # Buffers outlive the call, and inference tensors cannot be written to later.
        return _use_huge_pages(torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned))


def _use_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux to back a large host tensor with huge pages, which makes first touching it several times faster."""
    if _libc and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and type(tensor) is Tensor:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


class _Done:
    def wait_on_device(self) -> None:
        pass

    def wait_on_host(self) -> None:
        pass


class _StreamCopy(NamedTuple):
    event: torch.cuda.Event
    device: torch.device

    def wait_on_device(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self.event)

    def wait_on_host(self) -> None:
        self.event.synchronize()
