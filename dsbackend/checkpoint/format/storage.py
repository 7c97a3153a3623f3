"""The storage that checkpoints lie on: all that a save does to files, and the ranged reads of a load.

What is written survives a crash once it is synced, and errors name the file. Names are looked up through `pathlib`.
"""

import errno
import os
import resource
import secrets
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsbackend.errors import CheckpointError

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_MAX_OPEN_FILES = 1024
RESTORE = "Restore it from a copy, or use another checkpoint."


def check_path(path: object, name: str) -> None:
    """Refuse what this storage cannot reach. `name` is the argument's."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"{name} must be the path of a directory, but it is {path!r}.")
    if "://" in str(path):
        raise CheckpointError(
            f"{name} is {path}, but checkpoints need a file system that can rename and rewrite files. Use a local or "
            "network folder, and copy finished checkpoints to and from object storage."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror or error}. {_advice(error)}") from error


def _advice(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or choose another folder."
    if error.errno in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV, errno.ESPIPE):
        refused = "rename a file" if error.filename2 else "write a file again or out of order"
        return (
            f"The file system refuses to {refused}, as mounts of object storage do. Save to a local or network file "
            "system, and copy the finished checkpoint from there."
        )
    return "Choose a folder that can be written."


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's names, on the disk. Some file systems have no such call."""
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED and not (error.errno == errno.EBADF and path.is_dir()):
                raise
        finally:
            os.close(descriptor)


def make_folder(path: Path) -> None:
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        sync(folder.parent)


def write(path: Path, data: bytes, must_exist: bool = False) -> None:
    with writing(path), path.open("r+b" if must_exist else "wb") as stream:
        stream.write(data)


def touch(path: Path) -> None:
    """Create an empty file, unless there is one."""
    with writing(path):
        path.open("ab").close()


def rename(source: Path, target: Path) -> None:
    """In one step, within a folder. It replaces any `target`."""
    with writing(target):
        os.replace(source, target)
    sync(target.parent)


def link(sources: Iterable[Path], folder: Path) -> None:
    """Give files second names in a new folder, in order. Raises OSError if the file system has no hard links."""
    folder.mkdir(parents=True)
    for path in sources:
        os.link(path, folder / path.name)
    sync(folder)


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # The next save tries again.
            path.unlink()


def delete_empty_folder(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def delete_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write. It takes the place of `path` in one step, unless the block raises."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with writing(path):
            yield temporary
            sync(temporary)
            os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


class RangeWriter:
    """Writes parts of an existing file in any order. It holds a descriptor from a write until `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def write(self, data: memoryview, offset: int) -> None:
        with writing(self._path):
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY)
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with writing(self._path):
                os.close(descriptor)


class RangeReader:
    """Reads parts of files. It keeps the last ones open, because on a network file system each open is a round trip."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = _MAX_OPEN_FILES if soft_limit < 0 else min(soft_limit // 4, _MAX_OPEN_FILES)
        weakref.finalize(self, _close_all, self._descriptors)

    def read_into(self, buffer: memoryview, path: Path, offset: int, mtime_ns: int = 0) -> None:
        """With `mtime_ns`, it raises if the file has been modified at another time."""
        # Not mmap: mapped pages count as resident memory, and a file that shrinks would end the process.
        try:
            descriptor = self._descriptor(path)
            while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
            if mtime_ns:
                check_unchanged(path, mtime_ns, os.fstat(descriptor))
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
        if buffer:
            raise CheckpointError(f"{path} ends at byte {offset:,}: it was cut short. {RESTORE}")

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
