"""The storage that checkpoints lie on: all that a save does to files.

A file is written once, from its start to its end, which is all that object stores and their mounts allow. It then
survives a crash. Errors name the file, and those that may pass are retried. Names are looked up through the paths.
"""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dsbackend.checkpoint.format import page_cache
from dsbackend.checkpoint.format.boxes import MAX_PIECE_BYTES
from dsbackend.checkpoint.format.paths import is_remote
from dsbackend.checkpoint.format.ranges import RangeReader
from dsbackend.checkpoint.format.remote import RemoteError, RemotePath, for_each
from dsbackend.checkpoint.format.retries import may_pass, retrying
from dsbackend.errors import CheckpointError

T = TypeVar("T")
Append = Callable[[memoryview], object]

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# How mounts of object storage answer a rename, or a second write to a file.
_REFUSED = {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EEXIST, errno.ESPIPE, errno.EBADF}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror or error}. {_advice(error)}") from error


def _advice(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or choose another folder."
    if isinstance(error, RemoteError):
        return "Check the URL, the credentials and the network."
    return "Choose a folder that can be written."


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's names, on the disk."""
    if is_remote(path):
        return
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _fsync(descriptor)
        finally:
            os.close(descriptor)


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):  # Some file systems have no such call.
            raise


def make_folder(path: Path) -> None:
    new = [] if is_remote(path) else [folder for folder in (path, *path.parents) if not folder.exists()]
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        sync(folder.parent)


def create(path: Path, fill: Callable[[Append], T], nbytes: int, mode: int = 0o666) -> T:
    """Write a file of `nbytes`. `fill` appends its content, and is called anew after an error that may pass."""

    def attempt() -> T:
        with path.uploading(nbytes) if isinstance(path, RemotePath) else _appending(path, nbytes, mode) as append:
            return fill(append)

    with writing(path):
        return retrying(attempt, path)


@contextmanager
def _appending(path: Path, nbytes: int, mode: int) -> Iterator[Append]:
    def append(data: memoryview) -> None:
        while data:
            count = os.writev(descriptor, [data])
            write_back.after_write(descriptor, count)
            data = data[count:]

    write_back = page_cache.WriteBack()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        try:
            page_cache.reserve(descriptor, nbytes)
            yield append
            _fsync(descriptor)
        finally:
            os.close(descriptor)
    except BaseException:
        delete([path])
        raise


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    create(path, lambda append: append(memoryview(data)), len(data), mode)


def touch(path: Path) -> None:
    """Create an empty file, unless there is one. Several ranks may do so at once."""

    def attempt() -> None:
        if not isinstance(path, RemotePath):
            path.open("xb").close()
            return
        with path.uploading(0):
            pass

    with writing(path):
        try:
            if not (is_remote(path) and path.exists()):
                retrying(attempt, path)
        except OSError:
            if not path.exists():
                raise


def is_there(path: Path) -> bool:
    """NFS answers `exists` from a cache, but asks the server when a file is opened."""
    if not is_remote(path):
        with suppress(OSError):
            path.open("rb").close()
    return path.exists()


def copy(source: Path, target: Path, mode: int = 0o666) -> None:
    """An object store replaces `target` in one step. Elsewhere it is missing or cut short for a while."""

    def fill(append: Append) -> None:
        for start in range(0, nbytes, len(buffer)):
            reader.read_into(part := buffer[: nbytes - start], source, start)
            append(part)

    nbytes = source.stat().st_size
    buffer = memoryview(bytearray(min(nbytes, MAX_PIECE_BYTES) or 1))
    reader = RangeReader()
    if not is_remote(target):
        delete([target])
    with closing(reader):
        create(target, fill, nbytes, mode)


def copy_tree(source: Path, target: Path) -> None:
    """Copy a file, or a folder with all that is in it."""
    if source.is_file():
        copy(source, target)
        return
    make_folder(target)
    for path in source.iterdir():
        copy_tree(path, target / path.name)


def rename(source: Path, target: Path) -> bool:
    """In one step, within a folder. It replaces any `target`. Returns False if the storage cannot do that."""
    if is_remote(source):
        return False
    with writing(target):
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno in _REFUSED:
                return False
            raise
    sync(target.parent)
    return True


def move(source: Path, target: Path, mode: int = 0o666) -> None:
    """Rename a file, or else copy it. Then `source` stays until `target` is whole."""
    if not rename(source, target):
        copy(source, target, mode)
        delete([source])


def make_workspace(folder: Path) -> Path:
    """A new hidden folder in a local one, whose name says that it may be deleted after a kill."""
    return Path(tempfile.mkdtemp(prefix=".dsbackend-", suffix=".partial", dir=folder))


def can_rewrite(folder: Path) -> bool:
    """Whether files in this folder can be written again and renamed, and its subfolders too."""
    if is_remote(folder):
        return False
    probe = make_workspace(folder)
    try:
        (probe / "old").mkdir()
        for mode in ("wb", "r+b"):
            with (probe / "old/file").open(mode) as stream:
                stream.write(b"0")
        os.replace(probe / "old/file", probe / "old/renamed")
        os.rename(probe / "old", probe / "new")
    except OSError as error:
        if error.errno in _REFUSED:
            return False
        raise
    finally:
        delete_folder(probe)
    return True


def link(sources: Iterable[Path], folder: Path) -> None:
    """Give files second names in a new folder, in order. Raises OSError if the file system has no hard links."""
    sources = list(sources)
    if any(map(is_remote, [folder, *sources])):
        raise OSError("a URL has no hard links")
    folder.mkdir(parents=True)
    for path in sources:
        os.link(path, folder / path.name)
    sync(folder)


def delete(paths: Iterable[Path]) -> None:
    """In any order. What cannot be deleted stays, and the next save tries again."""

    def unlink(path: Path) -> None:
        try:
            path.unlink()
        except OSError as error:
            if is_remote(path) and may_pass(error):  # The store is down, and every other file would wait as long.
                raise

    paths = list(paths)
    with suppress(OSError):
        for_each(unlink, paths, in_parallel=any(map(is_remote, paths)))


def delete_empty_folder(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def delete_folder(folder: Path) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with suppress(OSError):
        entries = {path: path.is_dir() for path in folder.iterdir()}
        delete(path for path, is_folder in entries.items() if not is_folder)
        for path in filter(entries.get, entries):
            delete_folder(path)
    delete_empty_folder(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a local path to write in any way. It takes the place of `path`, unless the block raises.

    That is one step with rename and on an object store. Elsewhere a kill may leave the new file under a hidden name.
    """
    hidden = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        if can_rewrite(path.parent):
            page_cache.evict(path)
            try:
                yield hidden
                sync(hidden)
                os.replace(hidden, path)
            except BaseException:
                delete([hidden])
                raise
            sync(path.parent)
            return
        with tempfile.TemporaryDirectory(prefix="dsbackend-") as scratch:
            yield (local := Path(scratch, path.name))
            if (isinstance(path, RemotePath) and path.is_on_object_store()) or not path.exists():
                copy(local, path)
            else:
                copy(local, hidden)
                move(hidden, path)


@contextmanager
def on_local_disk(path: Path, head: int | None = None) -> Iterator[Path]:
    """Give a path for a library that maps its file. With `head`, only that many bytes need be real."""
    if not isinstance(path, RemotePath):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dsbackend-") as scratch:
        local = Path(scratch, path.name)
        if head is None:
            copy(path, local)
        else:
            size = path.stat().st_size
            local.write_bytes(path.read_range(0, min(head, size)))
            os.truncate(local, size)
        yield local


class RangeWriter:
    """Writes parts of an existing local file in any order. It holds a descriptor from a write until `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._write_back = page_cache.WriteBack()

    def write(self, data: memoryview, offset: int) -> None:
        with writing(self._path):
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY)
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)
            self._write_back.after_write(self._descriptor, done)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with writing(self._path):
                os.close(descriptor)
