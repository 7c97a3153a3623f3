"""Where Triton keeps what it compiles.

Its default is in the home folder. On a network file system, ranks that compile at once fail there with stale handles.
"""

import atexit
import contextlib
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path


def use_local_cache() -> None:
    """Point Triton at a private folder among the node's temporary files, unless the user has chosen a place."""
    if os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME") or os.name != "posix":
        return
    with contextlib.suppress(OSError):  # Without temporary files, Triton's default is all there is.
        parent = Path(tempfile.gettempdir())
        if _can_hold_code(parent):
            os.environ["TRITON_CACHE_DIR"] = str(_private_folder(parent))


def _can_hold_code(parent: Path) -> bool:
    """Triton loads shared libraries from its cache, so nobody else may be able to put another folder in its place."""
    status = parent.stat()
    protects_entries = status.st_mode & stat.S_ISVTX or not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    allows_execution = not os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0)
    return bool(protects_entries and status.st_uid in (0, os.getuid()) and allows_execution)


def _private_folder(parent: Path) -> Path:
    # TMPDIR may itself be shared between nodes.
    folder = parent / f"dsbackend-triton-{os.getuid()}-{socket.gethostname()}"
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and stat.S_IMODE(status.st_mode) & 0o777 == 0o700:
        return folder
    # Somebody else was first to that name, so this process gets a cache for its own lifetime.
    folder = Path(tempfile.mkdtemp(prefix="dsbackend-triton-", dir=parent))
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)
