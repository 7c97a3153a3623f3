"""Host memory straight from the system, where an allocator would round it up, keep it, or map it afresh each time."""

import ctypes
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def use_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux to back a large host tensor with huge pages, which makes first touching it several times faster."""
    if _libc and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and type(tensor) is Tensor:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def release_free_heap() -> None:
    """glibc keeps freed tensors of up to 32 MiB resident, and seldom reuses them. They add up to the whole model."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)


def bytes_of(region: mmap.mmap, when_dropped: Callable[[mmap.mmap], None]) -> Tensor:
    """The region as a tensor. Once that and all its views are gone, `when_dropped` gets the region, still mapped."""
    view = memoryview(region)  # The tensor's storage holds the only reference.
    weakref.finalize(view, when_dropped, region).atexit = False
    with torch.inference_mode(False):
        return torch.frombuffer(view, dtype=torch.uint8)


class StagingPool:
    """Blocks for disk I/O. A step streams all the state through them, and a new block costs the zeroing of its pages.

    A block comes back when its last view is dropped, on whichever thread; only a deque is safe to touch from there.
    """

    _MAX_IDLE_BYTES = 256 << 20
    _RELEASE_EVERY_BYTES = 256 << 20  # What streams through here has mostly just been freed on the heap.

    def __init__(self) -> None:
        self._returned: deque[mmap.mmap] = deque()
        self._idle: list[mmap.mmap] = []  # The longest idle comes first.
        self._since_release = 0

    def take(self, nbytes: int) -> Tensor:
        self._since_release += nbytes
        if self._since_release >= self._RELEASE_EVERY_BYTES:
            self._since_release = 0
            release_free_heap()
        while self._returned:
            self._idle.append(self._returned.popleft())
        region = min((idle for idle in self._idle if nbytes <= len(idle) <= 1.5 * nbytes), key=len, default=None)
        if region is not None:
            self._idle.remove(region)
        while sum(map(len, self._idle)) > self._MAX_IDLE_BYTES:
            del self._idle[0]
        if region is None:
            region = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        return use_huge_pages(bytes_of(region, self._returned.append))

    def trim(self) -> None:
        self._returned.clear()
        self._idle.clear()
