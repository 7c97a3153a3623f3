"""A checkpoint folder on disk: tags, `latest`, and the steps that commit a save.

A directory cannot be replaced in one step, and some clients always save to the same tag. So each save writes files
whose names hold its own id, and then takes these steps. A crash between any two leaves a checkpoint that loads.

1. `claim` creates an empty pending manifest, before any other file of the save.
2. `stage` fills it and renames it to the staged manifest.
3. `commit` renames that to manifest.json.
4. `publish` points `latest` at the tag and deletes the files of other saves.

Two jobs may save to one tag at once, and many cluster file systems have no locks. So before a job deletes the files of
another save, it deletes that save's pending and staged manifest, without which it can never be committed, and then
checks that it has not been committed already.

When nodes have their own disks, all finish a step before any starts the next. So if one node has committed a save,
every node has at least staged it.
"""

import re
import secrets
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from dsbackend.checkpoint.format import lfs, manifest, storage
from dsbackend.errors import CheckpointError

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
DEEPSPEED_FILES = ("*mp_rank_*_model_states.pt", "*mp_rank_*optim_states.pt", "layer_*-model_states.pt")

_OF_A_SAVE = re.compile(
    r"(?:(?:shard|client|rank|job|state|optimizer)-\d+|manifest|pending)-(?P<save>[0-9a-f]{16})\.(?:safetensors|json|pt)"
)
SCRIPT_NAME = "zero_to_fp32.py"
_SCRIPT = b'''\
#!/usr/bin/env python
"""Writes this checkpoint's weights as one fp32 state dict. Run it with --help. It needs dsbackend."""

from dsbackend.checkpoint.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


def new_save_id() -> str:
    return secrets.token_hex(8)


def shard_path(folder: Path, rank: int, save_id: str) -> Path:
    return folder / f"shard-{rank:05d}-{save_id}.safetensors"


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


def read_latest(directory: Path, *names: str) -> str | None:
    """The tag in the first of these files that exists."""
    for path in (directory / name for name in names):
        if path.is_file():
            lfs.refuse_pointer(path)
            try:
                tag = path.read_text(encoding="utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise CheckpointError(f"Cannot read {path} as UTF-8 text: {error}. Name the tag yourself.") from error
            if not stays_inside(tag):
                raise CheckpointError(f"{path} points to {tag!r}, which is outside its folder. Name the tag yourself.")
            return tag
    return None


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
    path = pending_path(folder, save_id)
    storage.write(path, text, must_exist=True)  # If another job has deleted it, this save must fail.
    storage.sync(path)
    storage.rename(path, staged_path(folder, save_id))


def commit(folder: Path, save_id: str) -> None:
    storage.rename(staged_path(folder, save_id), folder / manifest.NAME)


def publish(directory: Path, tag: str, save_id: str, save_latest: bool = True) -> None:
    if save_latest:
        _put(directory / LATEST, tag.encode(), 0o666)
    _put(directory / SCRIPT_NAME, _SCRIPT, 0o777)
    folder = directory / tag
    others = _other_saves(folder, save_id)
    for save in others:
        storage.delete([pending_path(folder, save), staged_path(folder, save)])
    _delete_dead_saves(folder, others)
    storage.delete(path for pattern in (*DEEPSPEED_FILES, ".manifest-*.partial") for path in folder.glob(pattern))


def discard(folder: Path, save_id: str) -> None:
    """Delete what a save that was never committed has written."""
    storage.delete(folder.glob(f"*-{save_id}.*"))


def discard_unfinished(folder: Path, save_id: str) -> None:
    """Make room for a save by deleting what killed ones have left. One that is not staged here is committed nowhere.

    A killed save looks like one that is under way. Only those that began earlier go, so of two one survives.
    """
    others = _other_saves(folder, save_id)
    for save in others:
        with suppress(OSError):
            theirs, ours = ((pending_path(folder, each).stat().st_mtime_ns, each) for each in (save, save_id))
            if theirs < ours:
                storage.delete([pending_path(folder, save)])
    _delete_dead_saves(folder, others)


def delete_saves(folder: Path) -> None:
    """The manifests go first, so that what a kill leaves never passes for a checkpoint."""
    saves = _other_saves(folder, "")
    storage.delete(path(folder, save) for save in saves for path in (pending_path, staged_path))
    storage.delete([folder / manifest.NAME])
    _delete_dead_saves(folder, saves)


def committed_manifest(folder: Path) -> Path | None:
    return folder / manifest.NAME if (folder / manifest.NAME).is_file() else None


def files_of_saves(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _save_of(path)]


def deepspeed_files(folder: Path) -> list[Path]:
    return [file for pattern in DEEPSPEED_FILES for file in folder.glob(pattern)]


def ranks_in(folder: Path, save_id: str) -> list[int]:
    return [int(path.name.split("-")[1]) for path in folder.glob(f"shard-*-{save_id}.safetensors")]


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


def _save_of(path: Path) -> str | None:
    match = _OF_A_SAVE.fullmatch(path.name)
    return match["save"] if match else None


def _put(path: Path, content: bytes, mode: int) -> None:
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    with storage.replacing(path) as temporary:
        temporary.touch(mode)
        temporary.write_bytes(content)
