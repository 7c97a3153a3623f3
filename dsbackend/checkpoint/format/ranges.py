"""Reading parts of files, on a disk or at a URL."""

import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsbackend.checkpoint.format.paths import is_remote
from dsbackend.checkpoint.format.remote import RemotePath
from dsbackend.checkpoint.format.retries import retrying
from dsbackend.errors import CheckpointError

_MAX_OPEN_FILES = 1024
RESTORE = "Restore it from a copy, or use another checkpoint."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def read_bytes(path: Path) -> bytes:
    """A whole file. A `RemotePath` retries by itself."""
    return path.read_bytes() if is_remote(path) else retrying(path.read_bytes, path)


class RangeReader:
    """Reads parts of files. It keeps the last ones open, because on a network file system each open is a round trip."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = _MAX_OPEN_FILES if soft_limit < 0 else min(soft_limit // 4, _MAX_OPEN_FILES)
        weakref.finalize(self, _close_all, self._descriptors)

    def read_into(self, buffer: memoryview, path: Path, offset: int, mtime_ns: int = 0) -> None:
        """With `mtime_ns`, it raises if the file has been modified at another time."""
        with reading(path):
            if isinstance(path, RemotePath):
                data = path.read_range(offset, offset + len(buffer))
                count = len(data)
                buffer[:count] = data
            else:
                count = retrying(lambda: self._read_local(buffer, path, offset), path)
            if mtime_ns:
                check_unchanged(path, mtime_ns, path.stat() if is_remote(path) else os.fstat(self._descriptor(path)))
        if count < len(buffer):
            raise CheckpointError(f"{path} ends at byte {offset + count:,}: it was cut short. {RESTORE}")

    def _read_local(self, buffer: memoryview, path: Path, offset: int) -> int:
        # Not mmap: mapped pages count as resident memory, and a file that shrinks would end the process.
        descriptor = self._descriptor(path)
        done = 0
        try:
            while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
                done += count
        except OSError:
            os.close(self._descriptors.pop(path))  # It may be stale.
            raise
        return done

    def is_in_page_cache(self, path: Path) -> bool:
        """Whether the kernel has kept the file's first byte. False where it cannot say, as on FUSE and at a URL."""
        if is_remote(path) or not hasattr(os, "RWF_NOWAIT"):
            return False
        try:
            return os.preadv(self._descriptor(path), [bytearray(1)], 0, os.RWF_NOWAIT) == 1
        except OSError:
            return False

    def close(self) -> None:
        _close_all(self._descriptors)

    def _descriptor(self, path: Path) -> int:
        descriptor = self._descriptors.pop(path, None)
        if descriptor is None:
            if len(self._descriptors) >= self._limit:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            descriptor = os.open(path, os.O_RDONLY)
        self._descriptors[path] = descriptor
        return descriptor


def _close_all(descriptors: dict[Path, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def check_unchanged(path: Path, mtime_ns: int, status: os.stat_result) -> None:
    if mtime_ns and status.st_mtime_ns != mtime_ns:
        raise CheckpointError(
            f"{path} changed while it was being read: another save is being written to it. Try again once that "
            "has ended."
        )
