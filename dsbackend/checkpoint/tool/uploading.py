"""Copying a finished output from a local disk to storage that has no rename."""

import secrets
from pathlib import Path

from dsbackend.checkpoint.format import folder, latest, manifest, storage
from dsbackend.checkpoint.tool.swapping import signals_deferred
from dsbackend.errors import CheckpointError


def upload(source: Path, out: Path, old: list[str], new: list[str]) -> None:
    """Replace the entries `old` of `out` by the entries `new` of `source`. Readers start from the last of each list.

    A tag in our format is committed as a job's save is. Other files have fixed names, so the old ones go only once the
    storage holds all of the new ones, in a hidden folder.
    """
    tags = [name for name in new if (source / name / manifest.NAME).is_file()]
    in_steps = {*tags, folder.LATEST} if tags else set()
    old = [name for name in old if name not in in_steps]
    storage.make_folder(out)
    if not old:
        _put(source, out, new, tags)
        return

    spare = out / f".dsbackend-{secrets.token_hex(4)}.partial"
    try:
        storage.copy_tree(source, spare)
    except BaseException:
        storage.delete_folder(spare)
        raise
    with signals_deferred():
        try:
            for path in (out / name for name in reversed(old)):
                if path.is_dir():
                    storage.delete_folder(path)
                    if path.exists():  # Its files would mix with the new ones.
                        raise CheckpointError(f"Cannot delete {path}. Allow deletion there, or choose another path.")
                else:
                    path.unlink()
            _put(source, out, new, tags)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{error} The new output is whole in {spare}.") from error
        storage.delete_folder(spare)


def _put(source: Path, out: Path, names: list[str], tags: list[str]) -> None:
    for name in names:
        if name in tags:
            _commit(source / name, out / name)
        elif tags and name == folder.LATEST:
            latest.publish(out, tags[0])
        else:
            storage.copy_tree(source / name, out / name)


def _commit(source: Path, target: Path) -> None:
    save_id = manifest.read_head(source / manifest.NAME).save_id
    folder.claim(target, save_id)
    try:
        for path in source.iterdir():
            if path.name != manifest.NAME:
                storage.copy_tree(path, target / path.name)
        folder.stage(target, save_id, (source / manifest.NAME).read_bytes())
    except BaseException:
        folder.discard(target, save_id)
        raise
    folder.delete_replaced(target, save_id, folder.commit(target, save_id))
