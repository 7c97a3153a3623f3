"""The tool's output: it appears complete or not at all, and replaces nothing unless it is told to."""

import fcntl
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from dsbackend.checkpoint.format import storage
from dsbackend.checkpoint.format.contents import Checkpoint, some
from dsbackend.checkpoint.format.paths import is_remote
from dsbackend.checkpoint.tool import swapping, uploading
from dsbackend.errors import CheckpointError


def progress_bar(description: str, nbytes: int, show: bool) -> tqdm:
    return tqdm(desc=description, total=nbytes, unit="B", unit_scale=True, disable=not show, leave=False)


@contextmanager
def staged(out: Path, claims: Sequence[str], source: Checkpoint, overwrite: bool, nbytes: int) -> Iterator[Path]:
    """Give an empty folder whose entries move into `out` once the block has ended well.

    `claims` are glob patterns for the entries of `out` that the new ones replace. Any other entry stays, even
    if a new one has its name. Entries move in the order of the claims, so the one that readers start from comes last.

    The folder is on a local disk if `out` is a URL, or on a mount that cannot rename and rewrite.
    """
    out = out.expanduser().resolve()
    if out.exists() and not out.is_dir():
        raise CheckpointError(f"{out} is a file, but the output is a folder. Choose another path.")
    _check_replaceable(_claimed(out, claims), source, overwrite)
    with storage.writing(out):
        home = out if is_remote(out) else next(folder for folder in (out, *out.parents) if folder.exists())
        is_in_place = storage.can_rewrite(home)
        home = home if is_in_place else Path(tempfile.gettempdir())
        if (free := shutil.disk_usage(home).free) < nbytes:
            disk = "its disk" if is_in_place else f"it is built in {home} (TMPDIR), whose disk"
            raise CheckpointError(f"{out} needs {nbytes:,} bytes, but {disk} has {free:,} free. Free some space.")
        workspace = storage.make_workspace(home)
    try:
        new = workspace / swapping.NEW
        with storage.writing(out):
            new.mkdir()
            yield new
            if is_in_place:
                _move_into_place(workspace, out, claims, source, overwrite)
            else:
                uploading.upload(new, out, *_old_and_new(new, out, claims, source, overwrite))
    finally:
        with swapping.signals_deferred():
            if not swapping.is_in_use(workspace):
                shutil.rmtree(workspace, ignore_errors=True)


def _move_into_place(workspace: Path, out: Path, claims: Sequence[str], source: Checkpoint, overwrite: bool) -> None:
    new = workspace / swapping.NEW
    for path in [*new.rglob("*"), new]:
        storage.sync(path)
    storage.make_folder(out.parent)
    with _one_at_a_time(out.parent):
        if out.exists():
            swapping.swap(out, *_old_and_new(new, out, claims, source, overwrite), workspace)
        else:
            os.rename(new, out)
    storage.sync(out)
    storage.sync(out.parent)


def _old_and_new(
    new: Path, out: Path, claims: Sequence[str], source: Checkpoint, overwrite: bool
) -> tuple[list[str], list[str]]:
    """The names of the entries of `out` that go, and of those of `new` that come."""
    old = _claimed(out, claims)
    _check_replaceable(old, source, overwrite)  # Another run may have finished in the meantime.
    names = [path.name for path in _claimed(new, claims)]
    extras = {path.name for path in new.iterdir() if not (out / path.name).exists()}.difference(names)
    return [path.name for path in old], [*extras, *names]


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Scripts often convert a checkpoint on every rank, into one folder. Not every file system can lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _claimed(folder: Path, claims: Sequence[str]) -> list[Path]:
    entries = sorted(entry.name for entry in folder.iterdir()) if folder.is_dir() else []
    return [
        folder / name for name in dict.fromkeys(name for claim in claims for name in fnmatch.filter(entries, claim))
    ]


def _check_replaceable(old: list[Path], source: Checkpoint, overwrite: bool) -> None:
    inputs = {source.path.resolve(), *(file.path.resolve() for file in source.files())}
    inputs |= {parent for used in inputs for parent in used.parents}
    for path in old:
        if path.resolve() in inputs:
            raise CheckpointError(f"The output would replace {path}, which is its own input. Choose another path.")
    if old and not overwrite:
        raise CheckpointError(
            f"{some([str(path) for path in old])} already exists. Choose another path, or replace it with --force "
            "(overwrite=True in Python)."
        )
