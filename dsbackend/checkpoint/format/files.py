"""Writing files so that they survive a crash, with errors that name the file."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsbackend.errors import CheckpointError

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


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


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
