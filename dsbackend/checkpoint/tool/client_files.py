"""The files that user code keeps beside and inside a tag. A converted checkpoint needs them to resume."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsbackend.checkpoint import sources
from dsbackend.checkpoint.format import folder, lfs, manifest, previous, storage
from dsbackend.checkpoint.format.contents import Checkpoint
from dsbackend.checkpoint.huggingface import trainer, weights
from dsbackend.checkpoint.tool import output
from dsbackend.errors import CheckpointError

_BESIDE_A_TAG = (folder.LATEST, folder.LATEST_UNIVERSAL, folder.SCRIPT_NAME, "zero_to_torch.py")


def tag_of(checkpoint: Checkpoint) -> str:
    """Clients find a checkpoint by its tag, so a converted one keeps it."""
    return "global_step0" if checkpoint.format in weights.FORMATS else _tag_folder(checkpoint).name


@contextmanager
def converted(
    source: Path, checkpoint: Checkpoint, out: Path, world_size: int, overwrite: bool, to_deepspeed: bool = False
) -> Iterator[Path]:
    """Give the empty folder of a tag. It becomes a save directory in `out`, together with the client's files."""
    tag = tag_of(checkpoint)
    folder.check_tag(tag)
    copies = _find(source.expanduser().resolve(), checkpoint, out.expanduser().resolve(), world_size)
    for path in copies.values():
        lfs.refuse_pointer(path)
    nbytes = sum(array.nbytes for _, array in checkpoint.arrays()) + sum(
        path.stat().st_size for path in copies.values()
    )
    names = dict.fromkeys([*(name.parts[0] for name in copies), tag, folder.LATEST])
    last = sorted(names, key=lambda name: name == trainer.STATE)  # It marks a Trainer's checkpoint as finished.
    with output.staged(out, [glob.escape(name) for name in last], checkpoint, overwrite, nbytes) as directory:
        (directory / tag).mkdir()
        yield directory / tag
        for name, path in copies.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            storage.copy(path, directory / name)
        if to_deepspeed and {Path(trainer.SCHEDULER), Path(trainer.STATE)} <= copies.keys():
            from dsbackend.checkpoint.deepspeed_format import schedulers  # It imports torch.

            schedulers.convert_file(directory / trainer.SCHEDULER, checkpoint)


def _find(source: Path, checkpoint: Checkpoint, out: Path, world_size: int) -> dict[Path, Path]:
    """Each file's place in the output, and where it is now."""
    if checkpoint.format in weights.FORMATS:  # With a Trainer's state, bare weights would pass for a whole checkpoint.
        return {}
    tag = _tag_folder(checkpoint)
    own = [manifest.NAME, "zero", *(path.name for path in folder.files_of_saves(tag) + folder.deepspeed_files(tag))]
    copies = {tag.name / path.relative_to(tag): path for path in _files(tag, {*own, *_BESIDE_A_TAG}, out, deep=True)}
    if source.is_file() or source == tag or tag.parent.name == previous.NAME:  # Then the rest is of a newer step.
        return copies
    # Any other save directory may be a project's folder, with data sets and environments below it.
    is_trainers = trainer.is_checkpoint(source)
    beside = {path.relative_to(source): path for path in _files(source, {*_BESIDE_A_TAG}, out, deep=is_trainers)}
    if is_trainers:
        if problem := next(trainer.problems(source, checkpoint), None):
            raise CheckpointError(f"{problem} To convert only the engine's state, name {tag}.")
        saved = [source / name for name in trainer.generator_files(checkpoint.layout["world_size"])]
        for rank, name in enumerate(trainer.generator_files(world_size)):  # The Trainer seeds all ranks alike.
            beside.setdefault(Path(name), saved[rank % len(saved)])
    return beside | copies


def _files(directory: Path, skipped: set[str], out: Path, deep: bool) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name in skipped or path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif deep and path.is_dir() and not (path.is_symlink() or path == out or sources.looks_like_a_tag(path)):
            yield from _files(path, set(), out, deep)


def _tag_folder(checkpoint: Checkpoint) -> Path:
    return (checkpoint.path.parent if checkpoint.format == manifest.FORMAT else checkpoint.path).resolve()
