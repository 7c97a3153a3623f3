"""Swap files: large, aligned, asynchronous reads and writes that bypass the page cache. They need Linux."""

import ctypes
import errno
import fcntl
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from torch import Tensor

from dsbackend.errors import OffloadError

BLOCK = 4096  # Direct I/O needs addresses, offsets and lengths that are multiples of the disk's block.
MAX_WRITES_BEHIND = 4
_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_open_files: WeakValueDictionary[Path, "SwapFile"] = WeakValueDictionary()


class SwapFile:
    """A file with no name, so that jobs can share a folder and the space comes back however the process ends."""

    def __init__(self, folder: Path) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "Disk offload needs Linux")
        self.folder = folder
        self._end = 0
        self._pid = os.getpid()
        self.reserved = 0
        self._reader = ThreadPoolExecutor(1, "dsbackend-swap-read")
        self._writer = ThreadPoolExecutor(1, "dsbackend-swap-write")
        self._writes: deque[Future[None]] = deque()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        finalize(self, self._file.close)
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, fcntl.fcntl(self._file, fcntl.F_GETFL) | os.O_DIRECT)
            self._is_direct = True
        except OSError:  # Some file systems have no direct I/O.
            self._is_direct = False

    @classmethod
    def of(cls, folder: Path) -> "SwapFile":
        """The process's one file in that folder."""
        return _open_files.get(folder) or _open_files.setdefault(folder, cls(folder))

    def reserve(self, nbytes: int) -> int:
        """Claim the space now, so that another job cannot fill the disk under this one. Returns the offset."""
        code = self._fallocate(0, self._end, nbytes)
        if code not in (0, errno.EOPNOTSUPP):
            self._fallocate(_PUNCH_HOLE, self._end, nbytes)  # A failed call keeps what it got.
            raise OSError(code, os.strerror(code))
        self._end += nbytes
        self.reserved += nbytes
        return self._end - nbytes

    def vacate(self, offset: int, nbytes: int) -> None:
        if os.getpid() == self._pid and not self._file.closed:  # A data loader's forked worker shares the file.
            self._fallocate(_PUNCH_HOLE, offset, nbytes)
            self.reserved -= nbytes

    def read_ahead(self, read: Callable[[], None]) -> Future[None]:
        return self._reader.submit(read)

    def write_behind(self, write: Callable[[], None]) -> Future[None]:
        # Each pending write holds its block, so a slow disk must hold the writer back.
        while self._writes and (self._writes[0].done() or len(self._writes) >= MAX_WRITES_BEHIND):
            self._writes.popleft().result()
        self._writes.append(self._writer.submit(write))
        return self._writes[-1]

    def move(self, call: Callable[..., int], block: Tensor, offset: int) -> None:
        """Read or write a whole block, by `os.preadv` or `os.pwritev`."""
        data, done, descriptor = memoryview(block.numpy()), 0, self._file.fileno()  # type: ignore[arg-type]
        try:
            while done < len(data):
                if not (moved := call(descriptor, [data[done:]], offset + done)):
                    raise OSError(errno.EIO, "It ends early")
                done += moved
            if not self._is_direct:
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, offset, done, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise OffloadError(
                f"The swap file in nvme_path {str(self.folder)!r}, which needs {self.reserved:,} bytes on this rank, "
                f"failed: {error.strerror}. The offloaded state is lost; resume from a checkpoint."
            ) from error

    def _fallocate(self, mode: int, offset: int, nbytes: int) -> int:
        # Not os.posix_fallocate: it cannot give space back, and its fallback writes in a way that direct I/O forbids.
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.fallocate(self._file.fileno(), mode, ctypes.c_int64(offset), ctypes.c_int64(nbytes))
        return ctypes.get_errno() if failed else 0


class Extent:
    """One buffer's part of the swap file in `folder`. It reads and writes whole blocks of `nbytes` bytes.

    Until its first write it reads as zeros, at no cost to the disk.
    """

    def __init__(self, folder: Path, nbytes: int) -> None:
        self.nbytes = max(-(-nbytes // BLOCK), 1) * BLOCK
        reserved = 0
        try:
            self._file = SwapFile.of(folder)
            reserved = self._file.reserved
            self._offset = self._file.reserve(self.nbytes)
        except OSError as error:
            raise OffloadError(
                f"nvme_path {str(folder)!r} cannot hold the offloaded state: {error.strerror}. This rank needs "
                f"{reserved + self.nbytes:,} bytes there so far; `dsbackend plan` gives the total for a model. "
                "Name a folder that can be written and has the room."
            ) from error
        self._last_write: Future[None] | None = None
        # Pending reads and writes hold the extent, so this comes after them.
        finalize(self, self._file.vacate, self._offset, self.nbytes).atexit = False

    def read(self, block: Tensor, start: int = 0) -> Future[None]:
        """Fill `block` from byte `start` on, which is a multiple of BLOCK."""
        last_write = self._last_write

        def read() -> None:
            if last_write is None:
                block.numpy().fill(0)
            else:
                last_write.result()
                self._file.move(os.preadv, block, self._offset + start)

        return self._file.read_ahead(read)

    def write(self, block: Tensor, wait_for_block: Callable[[], None] | None = None) -> None:
        def write() -> None:
            if wait_for_block:
                wait_for_block()
            self._file.move(os.pwritev, block, self._offset)

        self._last_write = self._file.write_behind(write)
