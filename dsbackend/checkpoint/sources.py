"""Finding out what kind of checkpoint a path holds, and opening it."""

import re
from pathlib import Path

from dsbackend.checkpoint import background
from dsbackend.checkpoint.deepspeed_format.hints import Hints, ParameterGroups
from dsbackend.checkpoint.format import folder, latest, manifest, previous, ranges, sanity
from dsbackend.checkpoint.format.contents import Checkpoint, some
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.huggingface import trainer, weights
from dsbackend.errors import CheckpointError
from dsbackend.log import logger


def open_checkpoint(
    path: PathLike, tag: str | None = None, *, trust: bool = False, groups: ParameterGroups | None = None
) -> Checkpoint:
    """Like `open_description`, for a caller that will read the tensors: their files are there, at their sizes."""
    checkpoint = open_description(path, tag, trust, Hints(groups))
    Reader(check_members=False).check_files(checkpoint.files())
    return checkpoint


def open_description(path: PathLike, tag: str | None, trust: bool, hints: Hints) -> Checkpoint:
    """Open a save directory, the folder of one tag, or plain weights. No tensor is read yet.

    `trust` lets pickles run code.
    """
    background.wait()  # User code may read what it has just saved.
    path = as_path(path).expanduser()
    with ranges.reading(path):
        checkpoint = _open(path, tag, trust, hints)
    sanity.check_sizes(checkpoint)
    sanity.check_not_empty(checkpoint)
    if (path / trainer.ARGUMENTS).is_file() and (config := weights.model_config(path)):
        checkpoint.job.setdefault("model_config", config)
    return checkpoint


def _open(path: Path, tag: str | None, trust: bool, hints: Hints) -> Checkpoint:
    if path.is_file() and tag is None:
        if path.name.startswith("manifest") and path.suffix == ".json":
            return manifest.read(path)
        if path.name.endswith((".safetensors", ".bin", ".index.json")):
            return weights.open_weights(path, trust)
    if not path.is_dir():
        what = "is a file, not a checkpoint's folder or a model's weights" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {what}. Name the directory that was given to save_checkpoint.")
    if tag is not None or holds_checkpoint(path):
        return open_tag(path, (tag and previous.resolve(path, tag)) or "", trust, hints)
    tag = latest.read(path, folder.LATEST, folder.LATEST_UNIVERSAL)
    plain = weights.find(path)
    try:
        if tag := previous.resolve(path, tag or None, is_asked_for=False):
            return open_tag(path, tag, trust, hints)
        _check_no_tag_is_lost(path)
    except CheckpointError as error:
        if plain is None:
            raise
        raise CheckpointError(f"{error} To read the weights beside it, which have no masters, name {plain}.") from error
    if plain:
        return weights.open_weights(plain, trust)
    if folders := trainer.checkpoints_in(path):
        raise CheckpointError(
            f"{path} is a Trainer's output folder with no final model. Name one of its checkpoints, such as "
            f"{folders[-1]}; `dsbackend checkpoint inspect` says which are complete."
        )
    if (path / weights.ADAPTER_CONFIG_NAME).exists():
        raise CheckpointError(f"{path} is missing {weights.ADAPTER_NAMES[0]}. Restore it, or use another checkpoint.")
    if any(path.glob("model-*-of-*.safetensors")):
        raise CheckpointError(f"{path} is missing {weights.INDEX_NAME}: the save did not finish, or it was deleted.")
    return open_tag(path, "", trust, hints)


def _check_no_tag_is_lost(directory: Path) -> None:
    """Weights in a save directory with no `latest` may be rounded, older, or all that a killed save has left."""
    if tags := sorted(repr(entry.name) for entry in directory.iterdir() if looks_like_a_tag(entry)):
        state = "empty" if (directory / folder.LATEST).exists() else "missing"
        raise CheckpointError(
            f"{directory / folder.LATEST} is {state}: the save did not finish, or was made with save_latest=False. "
            f"Name one of these tags: {some(tags, 10)}."
        )
    if not trainer.is_checkpoint(directory):
        return
    if trainer.has_training_state(directory) and not trainer.has_own_optimizer(directory):
        raise CheckpointError(f"{directory} is missing `latest` and the engine's global_step folder. Restore them.")
    if not (directory / trainer.STATE).exists():
        raise CheckpointError(
            f"{directory} is missing {trainer.STATE}, `latest` and the engine's global_step folder: the Trainer did "
            "not finish this checkpoint. Use another."
        )


def looks_like_a_tag(path: Path) -> bool:
    """Whether a save has begun to write into this folder."""
    is_named_so = re.fullmatch(r"global_step\d+", path.name) and not weights.find(path)
    return path.is_dir() and bool(is_named_so or any(path.glob("shard-*.safetensors")) or folder.deepspeed_files(path))


def open_tag(directory: Path, tag: str, trust: bool, hints: Hints) -> Checkpoint:
    path = directory / tag
    if is_ours(path):
        return read_manifest(path)
    if folder.deepspeed_files(path):
        from dsbackend.checkpoint.deepspeed_format.read import open_deepspeed  # It imports torch.

        return open_deepspeed(path, trust, hints)
    if any(path.glob("shard-*.safetensors")):
        cause = f"{path / manifest.NAME} is missing: the save did not finish, or the file was deleted"
    else:
        cause = f"{path} holds no checkpoint" if path.is_dir() else f"{path} does not exist"
    tags = sorted(repr(entry.name) for entry in directory.glob("*/") if holds_checkpoint(entry))
    raise CheckpointError(f"{cause}. " + (f"Name one of these tags: {some(tags, 10)}." if tags else "Check the path."))


def read_manifest(path: Path) -> Checkpoint:
    """That of the save which counts in a tag's folder."""
    return manifest.read(folder.committed_manifest(path) or path / manifest.NAME)


def holds_checkpoint(path: Path) -> bool:
    return bool(_own_manifest(path) or folder.deepspeed_files(path))


def is_ours(path: Path) -> bool:
    if not (own := _own_manifest(path)):
        return False
    # DeepSpeed does not clear a tag that it saves to, and a crash may keep us from doing so.
    if theirs := folder.deepspeed_files(path):
        newest = max([own, *theirs], key=lambda file: file.stat().st_mtime_ns)
        logger.warning(f"{path} holds files of both dsbackend and DeepSpeed. Reading the newer, with {newest.name}.")
        return newest == own
    return True


def _own_manifest(path: Path) -> Path | None:
    # The name is a common one, and a save directory may be shared with a client's files.
    found = folder.committed_manifest(path)
    return found if found and (not (path / folder.LATEST).is_file() or any(path.glob("shard-*"))) else None
