"""The folder of one tag, and the steps that commit a save to it.

A directory cannot be replaced in one step, and some clients always save to the same tag. So each save writes files
whose names hold its own id, and then takes these steps. A crash between any two leaves a checkpoint that loads.

1. `claim` creates an empty pending file, before any other file of the save.
2. `stage` writes the manifest under the save's own name.
3. `commit` renames that to manifest.json. Where there is no rename, it creates an empty, numbered commit file. The
   staged manifest with the highest number then counts, and manifest.json is only a copy of it.
4. `delete_replaced` deletes the files of other saves.

Two jobs may save to one tag at once, and many kinds of storage have no locks. So a save looks for its pending file
after it has written its staged manifest or its commit file, and fails if that is gone. To delete another save, a job
goes the other way round: it deletes the pending file, and then looks how far that save has come.

When nodes have their own disks, all finish a step before any starts the next. So if one node has committed a save,
every node has at least staged it.
"""

import errno
import re
import secrets
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from dsbackend.checkpoint.format import manifest, storage
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
SCRIPT_NAME = "zero_to_fp32.py"
DEEPSPEED_FILES = ("*mp_rank_*_model_states.pt", "*mp_rank_*optim_states.pt", "layer_*-model_states.pt")

_OF_A_SAVE = re.compile(
    r"(?:(?:shard|client|rank|job|state|optimizer|probe|commit)-\d+|manifest|pending)"
    r"-(?P<save>[0-9a-f]{16})\.(?:safetensors|json|pt)"
)


class RevokedError(CheckpointError):
    """Another job has deleted this save's pending file."""


def new_save_id() -> str:
    return secrets.token_hex(8)


def shard_path(folder: Path, rank: int, save_id: str) -> Path:
    return folder / f"shard-{rank:05d}-{save_id}.safetensors"


def probe_path(folder: Path, rank: int, save_id: str) -> Path:
    return folder / f"probe-{rank:05d}-{save_id}.json"


def staged_path(folder: Path, save_id: str) -> Path:
    return folder / f"manifest-{save_id}.json"


def pending_path(folder: Path, save_id: str) -> Path:
    return folder / f"pending-{save_id}.json"


def stays_inside(tag: str) -> bool:
    return not Path(tag).is_absolute() and ".." not in Path(tag).parts and "\0" not in tag


def check_tag(tag: str) -> None:
    if not stays_inside(tag) or tag != tag.strip() or Path(tag).parts[:1] in ((LATEST,), (SCRIPT_NAME,)):
        raise CheckpointError(
            f"{tag!r} cannot be a checkpoint's tag. A tag names a folder inside the save directory, has no spaces at "
            f"its ends, and is not {LATEST!r}, which is the file that points to it. Use one like 'global_step100'."
        )


def claim(folder: Path, save_id: str) -> None:
    storage.make_folder(folder)
    storage.touch(pending_path(folder, save_id))


def is_revoked(folder: Path, save_id: str) -> bool:
    """Whether a save that was claimed has since been deleted, by another job or with its folder."""
    # In the order of the renames, so that a save that moves on meanwhile is seen in one of its places.
    if pending_path(folder, save_id).exists() or staged_path(folder, save_id).exists():
        return False
    return _committed_save(folder) != save_id


def stage(folder: Path, save_id: str, text: bytes) -> None:
    storage.write(staged_path(folder, save_id), text)
    storage.sync(folder)
    _check_claim(folder, save_id)


def commit(folder: Path, save_id: str) -> int:
    """Returns the commit's number: the time of the save, unless one that it replaces has a later one."""
    staged = staged_path(folder, save_id)
    earlier = [_saved_at(folder / manifest.NAME), *_commit_numbers(folder).values()]
    number = max(_saved_at(staged), max(earlier) + 1)
    if not storage.rename(staged, folder / manifest.NAME):
        storage.touch(folder / f"commit-{number}-{save_id}.json")
        storage.sync(folder)
        _check_claim(folder, save_id)
        try:
            storage.copy(staged, folder / manifest.NAME)
        except (CheckpointError, OSError) as error:
            logger.warning(f"{error} The checkpoint is whole, and loads from {staged.name}.")
    storage.delete([pending_path(folder, save_id)])
    return number


def _check_claim(folder: Path, save_id: str) -> None:
    if not storage.is_there(pending_path(folder, save_id)):
        raise RevokedError(f"{pending_path(folder, save_id)} was deleted during the save.")


def committed_manifest(folder: Path) -> Path | None:
    plain = folder / manifest.NAME
    for number, save in sorted(((number, save) for save, number in _commit_numbers(folder).items()), reverse=True):
        if staged_path(folder, save).is_file():
            # A later save may have been renamed into place, or copied into this folder.
            return plain if _saved_at(plain) > number else staged_path(folder, save)
    return plain if plain.is_file() else None


def delete_replaced(folder: Path, save_id: str, number: int) -> None:
    """Delete every other save, except one that was committed after this one."""
    others = _other_saves(folder, save_id)
    storage.delete(pending_path(folder, save) for save in others)
    numbers = _commit_numbers(folder)
    others = {save: paths for save, paths in others.items() if (numbers.get(save, 0), save) < (number, save_id)}
    storage.delete(staged_path(folder, save) for save in others)
    _delete_dead_saves(folder, others)
    storage.delete([*deepspeed_files(folder), *folder.glob(".manifest-*.partial")])


def discard(folder: Path, save_id: str) -> None:
    """Delete what a save that was never committed has written."""
    with suppress(OSError):
        storage.delete(folder.glob(f"*-{save_id}.*"))


def discard_unfinished(folder: Path, save_id: str) -> None:
    """Make room for a save by deleting what killed ones have left. One that is not staged here is committed nowhere.

    A killed save looks like one that is under way. Only those that began earlier go, so of two one survives.
    """
    others = _other_saves(folder, save_id)
    for save in others:
        with suppress(OSError):
            theirs, ours = ((pending_path(folder, each).stat().st_mtime_ns, each) for each in (save, save_id))
            if theirs < ours and not staged_path(folder, save).exists():
                storage.delete([pending_path(folder, save)])
    _delete_dead_saves(folder, others)


def delete_saves(folder: Path) -> None:
    """The manifests go first, so that what a kill leaves never passes for a checkpoint."""
    saves = _other_saves(folder, "")
    for path in (pending_path, staged_path):
        storage.delete(path(folder, save) for save in saves)
    storage.delete([folder / manifest.NAME])
    _delete_dead_saves(folder, saves)


def files_of_saves(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _save_of(path)]


def deepspeed_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*.pt") if any(fnmatchcase(file.name, each) for each in DEEPSPEED_FILES)]


def ranks_in(folder: Path, save_id: str) -> list[int]:
    return [int(path.name.split("-")[1]) for path in folder.glob(f"probe-*-{save_id}.json")]


def staged_saves(folder: Path) -> list[str]:
    return [save for path in folder.glob("manifest-*.json") if (save := _save_of(path))]


def _other_saves(folder: Path, save_id: str) -> dict[str, list[Path]]:
    saves = defaultdict(list)
    for path in folder.iterdir():
        if (save := _save_of(path)) and save != save_id:
            saves[save].append(path)
    return saves


def _delete_dead_saves(folder: Path, saves: dict[str, list[Path]]) -> None:
    """Of the listed files, delete those whose save is not committed and never can be."""
    for save, paths in saves.items():
        with suppress(CheckpointError):  # With a damaged manifest there is no telling which files are in use.
            if is_revoked(folder, save):
                storage.delete(paths)


def _committed_save(folder: Path) -> str | None:
    return manifest.read_head(path).save_id if (path := committed_manifest(folder)) else None


def _commit_numbers(folder: Path) -> dict[str, int]:
    return {save: int(path.name.split("-")[1]) for path in folder.glob("commit-*.json") if (save := _save_of(path))}


def _saved_at(path: Path) -> int:
    """It is 0 for a manifest that is missing or cut short."""
    try:
        return manifest.read_head(path).saved_at
    except CheckpointError as error:
        if isinstance(error.__cause__, OSError) and error.__cause__.errno != errno.ENOENT:
            raise  # One that cannot be read just now may be the newest.
        return 0


def _save_of(path: Path) -> str | None:
    match = _OF_A_SAVE.fullmatch(path.name)
    return match["save"] if match else None
