"""One engine's memory: allocation on the device and the host, and the copies between them."""

import mmap
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dsbackend.errors import OffloadError
from dsbackend.offload.pages import StagingPool, bytes_of, use_huge_pages

_MIN_REGISTERED_BYTES = 1 << 20
_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable
_DOWNLOADS_IN_FLIGHT = 2
_MAX_IDLE_BYTES = 1 << 30  # Units of many different sizes would otherwise leave a whole model in the pool.
_CAN_SWAP_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # Not in older releases of torch.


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
    """A copy in flight. Either tensor may be dropped at any time.

    The device's tensor may be used, changed or resized after either wait; the host's only after `wait_on_host`.
    """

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
        self._emptied: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)  # Without storage, for `free`.
        self._staging = StagingPool()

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
        """Let go of what is kept only for reuse."""
        self._idle.clear()
        self._emptied.clear()
        self._staging.trim()

    def on_device(self, numel: int, dtype: torch.dtype) -> Tensor:
        return _allocate(numel, dtype, self.device)

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool, is_lasting: bool = False) -> Tensor:
        """A lasting tensor is one that lives for many steps: it may be slow to make, and must waste no space."""
        return _allocate(numel, dtype, torch.device("cpu"))

    def staging(self, nbytes: int, pinned: bool) -> Tensor:
        """At least `nbytes` bytes on the host, for a short while, on the way to or from disk."""
        return self._staging.take(nbytes)

    def resolve(self, place: Place) -> Place:
        is_device = place.tier is Tier.DEVICE or (place.tier is Tier.HOST and self.host_is_device)
        return DEVICE if is_device else place

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        """Start a copy between host and device, after the work that is queued on the device."""
        out.copy_(tensor)
        return _Done()

    def wait_for_copies(self) -> None:
        """Block until all that have been started are done."""

    def refill(self, tensor: Tensor) -> None:
        """Give a flat tensor whose storage was freed new storage in place, so that its views stay valid."""
        kind = tensor.numel(), tensor.dtype
        if _CAN_SWAP_STORAGE and self._idle[kind]:
            self._emptied[kind].append(_move_storage(self._idle[kind].pop(), to=tensor))
        else:
            tensor.untyped_storage().resize_(tensor.nbytes)
            use_huge_pages(tensor)

    def free(self, tensor: Tensor, may_pool: bool = False) -> None:
        """Take a flat tensor's storage away. If it `may_pool`, the next `refill` or `take` of its size may get it."""
        if not (may_pool and _CAN_SWAP_STORAGE and self.host_is_device and self._idle_bytes() < _MAX_IDLE_BYTES):
            tensor.untyped_storage().resize_(0)
            return
        kind = tensor.numel(), tensor.dtype
        heir = self._emptied[kind].pop() if self._emptied[kind] else _allocate(0, tensor.dtype, self.device)
        _move_storage(tensor, to=heir)
        self._idle[kind].append(heir if heir.numel() else heir.resize_(tensor.numel()))

    def _idle_bytes(self) -> int:
        return sum(numel * dtype.itemsize * len(idle) for (numel, dtype), idle in self._idle.items())

    def capacity(self) -> int:
        """The bytes that this rank could fill on the device."""
        return _kernel_figure("/proc/meminfo", "MemAvailable") // _ranks_on_this_node() + self.used()

    def used(self) -> int:
        return _kernel_figure("/proc/self/status", "VmRSS")

    def peak(self) -> int:
        """The most that `used` has been since `reset_peak`."""
        return _kernel_figure("/proc/self/status", "VmHWM")

    def reset_peak(self) -> None:
        with suppress(OSError):  # Some sandboxes lack it. The peak then errs on the safe side.
            Path("/proc/self/clear_refs").write_text("5")


class CudaMemory(Memory):
    """Device memory is allocated and freed on the compute stream; copies run beside it, one stream per direction."""

    host_is_device = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._upload, self._download = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._downloading: deque[Copy] = deque()

    def give(self, tensor: Tensor) -> None:
        """torch's caching allocator is the pool."""

    def trim(self) -> None:
        super().trim()
        self._release_sources(keep=0)

    def on_host(self, numel: int, dtype: torch.dtype, pinned: bool, is_lasting: bool = False) -> Tensor:
        # torch's pinned allocator rounds up to a power of two and never frees, which can double the host's memory.
        if pinned and is_lasting and numel * dtype.itemsize >= _MIN_REGISTERED_BYTES:
            return _registered(numel * dtype.itemsize, self.device).view(dtype)
        return _allocate(numel, dtype, torch.device("cpu"), pinned)

    def staging(self, nbytes: int, pinned: bool) -> Tensor:
        # That allocator does know when the copies from a dropped block have ended. Unpinned ones end at once.
        return self.on_host(nbytes, torch.uint8, pinned) if pinned else super().staging(nbytes, pinned)

    def copy(self, out: Tensor, tensor: Tensor) -> Copy:
        compute, stream = torch.cuda.current_stream(self.device), self._upload if out.is_cuda else self._download
        stream.wait_stream(compute)  # For an upload too: earlier work may still be using the target's memory.
        with torch.cuda.stream(stream):
            out.copy_(tensor, non_blocking=True)
        copy = _StreamCopy(stream.record_event(), compute, out if out.is_cuda else tensor)
        if not out.is_cuda:
            self._downloading.append(copy)
            self._release_sources(keep=_DOWNLOADS_IN_FLIGHT)
        return copy

    def wait_for_copies(self) -> None:
        self._upload.synchronize()
        self._download.synchronize()

    def capacity(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def used(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def _release_sources(self, keep: int) -> None:
        while len(self._downloading) > keep:
            self._downloading.popleft().wait_on_device()


MEMORY_BY_DEVICE_TYPE: dict[str, type[Memory]] = {"cpu": Memory, "cuda": CudaMemory}


def memory_for(device: torch.device) -> Memory:
    return MEMORY_BY_DEVICE_TYPE[device.type](device)


@contextmanager
def share_of_cores() -> Iterator[None]:
    """Run torch and the kernels on this rank's share of the cores. torchrun leaves a rank just one thread."""
    before = torch.get_num_threads()
    is_chosen = os.environ.get("OMP_NUM_THREADS", "1") != "1"
    share = before if is_chosen else max(len(os.sched_getaffinity(0)) // _ranks_on_this_node(), 1)
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _kernel_figure(path: str, name: str) -> int:
    (kibibytes,) = re.findall(rf"{name}:\s+(\d+) kB", Path(path).read_text())
    return int(kibibytes) * 1024


def _allocate(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):  # Buffers outlive the call, and inference tensors cannot be written to later.
        return use_huge_pages(torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned))


def _move_storage(source: Tensor, to: Tensor) -> Tensor:
    """`to` has no memory, and gets the source's. Returns the source, which then has none."""
    to.untyped_storage()._swap_data_ptr_(source.untyped_storage())  # type: ignore[attr-defined]
    return source


def _registered(nbytes: int, device: torch.device) -> Tensor:
    """Pinned bytes of just this size. The mapping is shared, so that forking a data loader does not copy it."""
    runtime, pid = torch.cuda.cudart(), os.getpid()

    def unregister(_region: mmap.mmap) -> None:
        if is_registered and os.getpid() == pid:
            torch.cuda.synchronize(device)  # A copy may still be using it.
            runtime.cudaHostUnregister(address)

    tensor = bytes_of(mmap.mmap(-1, nbytes, flags=mmap.MAP_SHARED), unregister)
    address = tensor.data_ptr()
    status = int(runtime.cudaHostRegister(address, nbytes, _REGISTER_PORTABLE))
    is_registered = status == 0
    if not is_registered:
        raise OffloadError(
            f"Cannot pin {nbytes:,} more bytes of host memory (CUDA error {status}). "
            'Set "pin_memory" to false, or offload to "nvme".'
        )
    return tensor


class _Done:
    def wait_on_device(self) -> None:
        pass

    def wait_on_host(self) -> None:
        pass


class _StreamCopy:
    """It holds the device's tensor until a wait, because the allocator would hand a dropped one out again at once."""

    def __init__(self, event: torch.cuda.Event, compute: torch.cuda.Stream, on_device: Tensor) -> None:
        self._event, self._compute = event, compute
        self._held: Tensor | None = on_device

    def wait_on_device(self) -> None:
        current = torch.cuda.current_stream(self._compute.device)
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
