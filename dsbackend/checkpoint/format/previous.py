"""Keeping the checkpoint before a background save until that save is committed.

User code may delete the older checkpoint as soon as `save_checkpoint` returns. So its files get hard links in
`<new tag>/.previous/<older tag>`. That copy never stands in for the new save: it loads only under its own tag.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dsbackend.checkpoint.format import folder, latest, manifest, storage
from dsbackend.checkpoint.format.paths import is_remote
from dsbackend.errors import CheckpointError

NAME = ".previous"


def keep(candidates: Iterable[Path], directory: Path, tag: str) -> Path | None:
    """Link the first of these tag folders that holds a checkpoint. Returns the copy, or None if none is needed.

    After them comes the directory's latest. Raises OSError if the checkpoint cannot be kept.
    """
    with suppress(CheckpointError):
        if (latest_tag := latest.read(directory, folder.LATEST)) is not None:
            candidates = [*candidates, directory / latest_tag]
    source = next((path for path in candidates if _is_saved(path)), None)
    new = directory / tag
    if source is None or _is_same(source, new):
        return None
    if not folder.committed_manifest(source):
        raise OSError(f"{source} was not written by dsbackend")
    if len(Path(tag).parts) > 1:
        raise OSError(f"a load would not find it under the nested tag {tag!r}")
    copy = new / NAME / source.name
    if copy.exists() and _is_same(copy, source):
        return copy
    drop(new)
    storage.link([*folder.files_of_saves(source), source / manifest.NAME], copy)  # It counts once it has its manifest.
    storage.sync(copy.parent)
    storage.sync(new)
    return copy


def drop(tag_folder: Path) -> None:
    storage.delete_folder(tag_folder / NAME)


def resolve(directory: Path, tag: str | None, is_asked_for: bool = True) -> str | None:
    """The tag to open for one that was asked for, or that `latest` holds. None stands for a directory without `latest`.

    That is the tag itself, unless a background save did not finish. Then the older tag gives the path of its kept copy
    if it was asked for. Every other way to that folder gives an error that names the older tag.
    """
    if tag is not None and _is_saved(directory / tag):
        return tag
    copies = _kept_copies(directory)
    unfinished = [copy for copy in copies if tag is None or copy.parent.parent == directory / tag]
    kept = [copy for copy in copies if copy.name == tag]
    if kept and is_asked_for and not unfinished:
        return str(kept[0].relative_to(directory))
    if unfinished or kept:
        copy = (unfinished or kept)[0]
        is_ambiguous = copy.name == copy.parent.parent.name or (directory / copy.name).exists()
        older = str(copy.relative_to(directory)) if is_ambiguous else copy.name
        raise CheckpointError(
            f"The background save of {copy.parent.parent} did not finish. The checkpoint before it was kept there: "
            f"load it with the tag {older!r}. Other files in {directory} may belong to the newer step."
        )
    return tag


def _is_same(first: Path, second: Path) -> bool:
    return first == second if is_remote(first) or is_remote(second) else first.samefile(second)


def _is_saved(path: Path) -> bool:
    return bool(folder.committed_manifest(path) or folder.deepspeed_files(path))


def _kept_copies(directory: Path) -> list[Path]:
    """The newest first."""
    found = []
    for pattern in (f"{NAME}/*/{manifest.NAME}", f"*/{NAME}/*/{manifest.NAME}"):
        for path in directory.glob(pattern):
            with suppress(OSError):  # Its save has just been committed.
                found.append((path.stat().st_mtime_ns, path.parent))
    return [copy for _, copy in sorted(found, reverse=True)]
