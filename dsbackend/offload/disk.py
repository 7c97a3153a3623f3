"""Swap files: large, aligned, asynchronous reads and writes that bypass the page cache."""

import fcntl
import os
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from torch import Tensor

from dsbackend.errors import OffloadError

BLOCK = 4096  # Direct I/O needs addresses, offsets and lengths that are multiples of the disk's block.
_MAX_WRITES_BEHIND = 4

_open_files: WeakValueDictionary[Path, "SwapFile"] = WeakValueDictionary()


class SwapFile:
    """A file with no name, so that jobs can share a folder and the space comes back however the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._size = folder, 0
        self._vacant: dict[int, list[int]] = {}
        self._reader = ThreadPoolExecutor(1, "dsbackend-swap-read")
        self._writer = ThreadPoolExecutor(1, "dsbackend-swap-write")
        self._writes: deque[Future[None]] = deque()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        finalize(self, self._file.close)
        with suppress(OSError):  # Some file systems, such as ZFS, have no direct I/O.
            fcntl.fcntl(self._file, fcntl.F_SETFL, fcntl.fcntl(self._file, fcntl.F_GETFL) | os.O_DIRECT)

    def reserve(self, nbytes: int) -> int:
        """Claim the space now, so that a full disk shows at start-up and not in the middle of a step."""
        if self._vacant.get(nbytes):
            return self._vacant[nbytes].pop()
        os.posix_fallocate(self._file.fileno(), self._size, nbytes)
        self._size += nbytes
        return self._size - nbytes

    def vacate(self, offset: int, nbytes: int) -> None:
        self._vacant.setdefault(nbytes, []).append(offset)

    def read(self, block: Tensor, offset: int, after: Future[None] | None) -> Future[None]:
        return self._reader.submit(self._move, os.preadv, block, offset, after.result if after else None)

    def write(self, block: Tensor, offset: int, wait_for_block: Callable[[], None] | None) -> Future[None]:
        # Each pending write holds its block, so a slow disk must hold the writer back.
        while self._writes and (self._writes[0].done() or len(self._writes) >= _MAX_WRITES_BEHIND):
            self._writes.popleft().result()
        self._writes.append(self._writer.submit(self._move, os.pwritev, block, offset, wait_for_block))
        return self._writes[-1]

    def _move(self, call: Callable[..., int], block: Tensor, offset: int, wait: Callable[[], None] | None) -> None:
        if wait:
            wait()
        data, done = memoryview(block.numpy()), 0  # type: ignore[arg-type]
        try:
            while done < len(data):
                done += call(self._file.fileno(), [data[done:]], offset + done)
        except OSError as error:
            raise OffloadError(f"The swap file in nvme_path {str(self.folder)!r} failed: {error.strerror}.") from error


class Extent:
    """One buffer's part of the swap file in `folder`. It reads and writes whole blocks of `nbytes` bytes."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self.nbytes = max(-(-nbytes // BLOCK), 1) * BLOCK
        try:
            self._file = _open_files.get(folder) or _open_files.setdefault(folder, SwapFile(folder))
            self._offset = self._file.reserve(self.nbytes)
        except OSError as error:
            raise OffloadError(
                f"Cannot reserve {self.nbytes:,} more bytes in nvme_path {str(folder)!r}: {error.strerror}."
            ) from error
        self._last_write: Future[None] | None = None
        finalize(self, self._file.vacate, self._offset, self.nbytes)

    def read(self, block: Tensor) -> Future[None]:
        return self._file.read(block, self._offset, self._last_write)

    def write(self, block: Tensor, wait_for_block: Callable[[], None] | None = None) -> None:
        self._last_write = self._file.write(block, self._offset, wait_for_block)
