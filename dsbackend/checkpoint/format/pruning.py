"""Deleting all but the newest checkpoints of a save directory. Only files that our saves wrote are ever deleted."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dsbackend.checkpoint.format import folder, latest, manifest, previous, storage
from dsbackend.checkpoint.format.contents import BUFFER
from dsbackend.errors import CheckpointError
from dsbackend.log import logger


def prune(directory: Path, tag: str, keep: int) -> None:
    """Call it once `tag` is committed on every node. That counts as the newest, whatever the clocks say."""
    try:
        for path in _outdated(directory, directory / tag, keep):
            folder.delete_saves(path)
            previous.drop(path)
            storage.delete_empty_folder(path)
            if left := folder.files_of_saves(path):
                logger.warning(f"Cannot delete {left[0]}, which is of an old checkpoint. The next save tries again.")
    except (CheckpointError, OSError) as error:  # The new checkpoint is whole, so training goes on.
        logger.warning(f"Cannot delete the old checkpoints in {directory}: {error}")


def _outdated(directory: Path, new: Path, keep: int) -> list[Path]:
    """The tags beyond the count, and those that hold only what a save which was killed before them has left."""
    pointers = (latest.read(directory, name) for name in (folder.LATEST, folder.LATEST_UNIVERSAL))
    pointed_at = {(directory / tag).resolve() for tag in pointers if tag is not None}
    new_manifest = folder.committed_manifest(new) or new / manifest.NAME
    model = _model_of(new_manifest)
    saved_at, last_written = {}, {}
    for path in (directory if new == directory else new.parent).iterdir():
        with suppress(CheckpointError, OSError):  # What cannot be read as ours is left alone.
            if path == new or path.is_symlink() or not path.is_dir() or folder.deepspeed_files(path):
                continue
            if committed := folder.committed_manifest(path):
                if _model_of(committed) == model:
                    saved_at[path] = _saved_at(committed)
            elif files := folder.files_of_saves(path):
                last_written[path] = max(file.stat().st_mtime_ns for file in files)

    newest_first = sorted(saved_at, key=saved_at.__getitem__, reverse=True)
    kept = [saved_at[path] for path in newest_first[: keep - 1]]
    oldest_kept = min([*kept, _saved_at(new_manifest)])
    unfinished = [path for path, time in last_written.items() if time < oldest_kept]
    return [path for path in (*unfinished, *reversed(newest_first[keep - 1 :])) if path.resolve() not in pointed_at]


def _model_of(path: Path) -> int:
    """Tells whose weights a checkpoint has. One with other weights, such as a critic's, is no older copy of these."""
    return _weights_hash(path, manifest.read_head(path).save_id)


@lru_cache(maxsize=4096)  # A large manifest takes seconds to parse.
def _weights_hash(path: Path, save_id: str) -> int:
    tensors = manifest.read(path).tensors
    return hash(frozenset((name, tensor.shape) for name, tensor in tensors.items() if tensor.kind != BUFFER))


def _saved_at(path: Path) -> int:
    """A copy changes a file's time, so that counts only if the manifest gives none."""
    return manifest.read_head(path).saved_at or path.stat().st_mtime_ns
