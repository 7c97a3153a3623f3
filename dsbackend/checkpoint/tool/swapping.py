"""Replacing several entries of a folder as if in one step.

A file system replaces one name at a time. So each file's name first becomes a link through `current`, which points at
the old files. One rename points `current` at the new ones, and the links then give way to those. Whenever the process
is killed, the names lead to all of the old files or to all of the new.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NEW, _OLD, _CURRENT = "new", "old", "current"


def swap(out: Path, old: list[str], new: list[str], workspace: Path) -> None:
    """Replace the entries `old` of `out` by the entries `new` of the folder NEW in `workspace`, which is in `out`."""
    with signals_deferred():
        (workspace / _OLD).mkdir()
        has_folders = any((out / name).is_dir() for name in old) or any((workspace / NEW / n).is_dir() for n in new)
        if len(new) == 1 and set(old) <= set(new) and not has_folders:
            os.replace(workspace / NEW / new[0], out / new[0])
        elif old and not has_folders and _link_old(out, old, workspace):
            _swap_through_links(out, list(dict.fromkeys([*old, *new])), workspace)
        else:
            _swap_by_moving(out, old, new, workspace)


def is_in_use(workspace: Path) -> bool:
    """Whether a swap has failed with names still leading through the workspace."""
    return (workspace / _CURRENT).is_symlink()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Ctrl-C and a scheduler's signals take effect once the block has ended."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # Handlers run in no other.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) is not None]
    handlers = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)


def _link_old(out: Path, old: list[str], workspace: Path) -> bool:
    """Give the old files second names behind `current`. False on a file system without links."""
    try:
        for name in old:
            if (out / name).is_symlink():
                (workspace / _OLD / name).symlink_to((out / name).resolve())
            else:
                os.link(out / name, workspace / _OLD / name)
        workspace.chmod(out.stat().st_mode)  # Whoever reads the folder will read through it.
        (workspace / _CURRENT).symlink_to(_OLD)
    except OSError:
        for path in (workspace / _OLD).iterdir():
            path.unlink()
        return False
    return True


def _swap_through_links(out: Path, names: list[str], workspace: Path) -> None:
    def link(path: Path, target: Path | str) -> None:
        (workspace / "link").unlink(missing_ok=True)
        (workspace / "link").symlink_to(target)
        os.replace(workspace / "link", path)

    try:
        for name in names:
            link(out / name, Path(workspace.name, _CURRENT, name))
        link(workspace / _CURRENT, NEW)
    finally:  # After a failure `current` still has the old files, and they move back.
        for name in names:
            if os.path.lexists(workspace / _CURRENT / name):
                os.replace(workspace / _CURRENT / name, out / name)
            else:
                (out / name).unlink(missing_ok=True)
        (workspace / _CURRENT).unlink()


def _swap_by_moving(out: Path, old: list[str], new: list[str], workspace: Path) -> None:
    """The entry that readers start from is last in both lists, so a killed swap never looks complete."""
    moves = [(out / name, workspace / _OLD / name) for name in reversed(old)]
    moves += [(workspace / NEW / name, out / name) for name in new]
    done = []
    try:
        for source, target in moves:
            os.rename(source, target)
            done.append((source, target))
    except OSError:
        for source, target in reversed(done):
            os.rename(target, source)
        raise
