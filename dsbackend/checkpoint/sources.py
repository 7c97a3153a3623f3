"""Finding out what kind of checkpoint a path holds, and opening it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dsbackend.checkpoint import background, folder, manifest, weights
from dsbackend.checkpoint.contents import Checkpoint, some
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.sharding.layout import TensorShard

PathLike = str | os.PathLike[str]
ParameterGroups = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Hints:
    """What a job knows about itself and DeepSpeed's files may not record."""

    groups: ParameterGroups | None = None  # The names of the optimizer's parameters.
    tensor_rank: int = 0
    tensor_degree: int = 1
    slices: dict[str, TensorShard] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    tied_layers: dict[int, str] = field(default_factory=dict)  # The keys of a pipeline's tied layers, by index.


def open_checkpoint(
    path: PathLike, tag: str | None = None, *, trust: bool = False, groups: ParameterGroups | None = None
) -> Checkpoint:
    """Open a save directory, the folder of one tag, or plain safetensors weights. No tensor is read yet.

    `trust` lets pickles in DeepSpeed's files run code. `groups` names the optimizer's parameters, group by group,
    which DeepSpeed's stage 0 does not record.
    """
    background.wait()  # A program may read what it has just saved.
    path = Path(path).expanduser()
    if path.is_file() and tag is None:
        if path.name == manifest.NAME:
            return manifest.read(path)
        if path.suffix == ".safetensors" or path.name.endswith(".index.json"):
            return weights.open_weights(path)
    if not path.is_dir():
        what = "is a file, not a checkpoint's folder or safetensors weights" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {what}. Name the directory that was given to save_checkpoint.")
    if tag is None and not holds_checkpoint(path):
        tag = folder.read_latest(path, folder.LATEST, folder.LATEST_UNIVERSAL)
        for name in (weights.INDEX_NAME, weights.SINGLE_NAME):
            if tag is None and (path / name).is_file():
                return weights.open_weights(path / name)
    return open_tag(path, tag or "", trust, Hints(groups))


def open_tag(directory: Path, tag: str, trust: bool, hints: Hints) -> Checkpoint:
    path = directory / tag
    if is_ours(path):
        return manifest.read(path / manifest.NAME)
    if _deepspeed_files(path):
        from dsbackend.checkpoint.deepspeed_format.read import open_deepspeed  # It imports torch.

        return open_deepspeed(path, trust, hints)
    if any(path.glob("shard-*.safetensors")):
        cause = f"{path / manifest.NAME} is missing: the save did not finish, or the file was deleted"
    else:
        cause = f"{path} holds no checkpoint" if path.is_dir() else f"{path} does not exist"
    tags = sorted(repr(entry.name) for entry in directory.glob("*/") if holds_checkpoint(entry))
    raise CheckpointError(f"{cause}. " + (f"Name one of these tags: {some(tags, 10)}." if tags else "Check the path."))


def holds_checkpoint(path: Path) -> bool:
    return _has_manifest(path) or bool(_deepspeed_files(path))


def is_ours(path: Path) -> bool:
    if not _has_manifest(path):
        return False
    # DeepSpeed does not clear a tag that it saves to, and a crash may keep us from doing so.
    if theirs := _deepspeed_files(path):
        newest = max([path / manifest.NAME, *theirs], key=lambda file: file.stat().st_mtime_ns)
        logger.warning(f"{path} holds files of both dsbackend and DeepSpeed. Reading the newer, with {newest.name}.")
        return newest.name == manifest.NAME
    return True


def _has_manifest(path: Path) -> bool:
    # The name is a common one, and a save directory may be shared with a client's files.
    return (path / manifest.NAME).is_file() and (not (path / folder.LATEST).is_file() or any(path.glob("shard-*")))


def _deepspeed_files(path: Path) -> list[Path]:
    return [file for pattern in folder.DEEPSPEED_FILES for file in path.glob(pattern)]
