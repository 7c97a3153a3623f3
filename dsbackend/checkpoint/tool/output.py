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
from dsbackend.checkpoint.tool import swapping
from dsbackend.errors import CheckpointError


def progress_bar(description: str, nbytes: int, show: bool) -> tqdm:
    return tqdm(desc=description, total=nbytes, unit="B", unit_scale=True, disable=not show, leave=False)


@contextmanager
def staged(out: Path, claims: Sequence[str], source: Checkpoint, overwrite: bool, nbytes: int) -> Iterator[Path]:
    """Give an empty folder whose entries move into `out` once the block has ended well.

    `claims` are glob patterns for the entries of `out` that the new ones replace. Any other entry stays, even
    if a new one has its name. Entries move in the order of the claims, so the one that readers start from comes last.
    """
    out = out.expanduser().resolve()
    if out.exists() and not out.is_dir():
        raise CheckpointError(f"{out} is a file, but the output is a folder. Choose another path.")
    _check_replaceable(_claimed(out, claims), source, overwrite)
    home = next(folder for folder in (out, *out.parents) if folder.exists())
    with storage.writing(out):
        free = shutil.disk_usage(home).free
        if free < nbytes:
            raise CheckpointError(f"{out} needs {nbytes:,} bytes, but its disk has {free:,} free. Free some space.")
        workspace = Path(tempfile.mkdtemp(prefix=".dsbackend-", suffix=".partial", dir=home))
    try:
        new = workspace / swapping.NEW
        with storage.writing(out):
            new.mkdir()
            yield new
            for path in [*new.rglob("*"), new]:
                storage.sync(path)
            storage.make_folder(out.parent)
            with _one_at_a_time(out.parent):
                if out.exists():
                    old = _claimed(out, claims)
                    _check_replaceable(old, source, overwrite)  # Another run may have finished in the meantime.
                    names = [path.name for path in _claimed(new, claims)]
                    extras = {path.name for path in new.iterdir() if not (out / path.name).exists()}.difference(names)
                    swapping.swap(out, [path.name for path in old], [*extras, *names], workspace)
                else:
                    os.rename(new, out)
        storage.sync(out)
        storage.sync(out.parent)
    finally:
        with swapping.signals_deferred():
            if not swapping.is_in_use(workspace):
                shutil.rmtree(workspace, ignore_errors=True)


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
    entries = sorted(os.listdir(folder)) if folder.is_dir() else []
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
