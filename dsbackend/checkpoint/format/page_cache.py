"""Hints to Linux that make a large file quicker to write. None changes what the file holds, so errors are ignored."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from dsbackend.checkpoint.format.paths import is_remote

_BATCH_BYTES = 8 << 20
_FALLOC_FL_KEEP_SIZE, _SYNC_FILE_RANGE_WRITE = 1, 2
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def reserve(descriptor: int, nbytes: int) -> None:
    """Allocate the blocks at once. `os.posix_fallocate` would write zeros where the file system cannot do that."""
    if _libc and nbytes >= _BATCH_BYTES:
        _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(nbytes))


class WriteBack:
    """Has the disk work while a file is still being written, so that `fsync` waits only for the last bytes."""

    def __init__(self) -> None:
        self._waiting = 0

    def after_write(self, descriptor: int, nbytes: int) -> None:
        self._waiting += nbytes
        if _libc and self._waiting >= _BATCH_BYTES:
            self._waiting = 0
            _libc.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def evict(path: Path) -> None:
    """Free the cached pages of a file that a new one supersedes. That then takes these, and not the data set's."""
    if _libc and not is_remote(path):
        with suppress(OSError), path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
