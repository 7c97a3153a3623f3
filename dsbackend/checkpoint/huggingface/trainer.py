"""The folders of the Hugging Face Trainer: a run's output folder, and the checkpoint-N folders in it.

The Trainer writes the model's weights and training_args.bin, then the engine's tag, then the scheduler and the random
generators, and trainer_state.json last. It resumes from the highest N, whether or not that folder is complete.
"""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from dsbackend.checkpoint.format import lfs
from dsbackend.checkpoint.format.contents import Checkpoint, some
from dsbackend.checkpoint.huggingface.weights import read_json
from dsbackend.errors import CheckpointError

STATE, ARGUMENTS, SCHEDULER = "trainer_state.json", "training_args.bin", "scheduler.pt"
_NAME = re.compile(r"checkpoint-(\d+)")


def is_checkpoint(path: Path) -> bool:
    """Other programs name their folders checkpoint-N too, and the output folder has some of the same files."""
    if _NAME.fullmatch(path.resolve().name):
        return any(_has_own_files(folder) for folder in (path, *_numbered(path.resolve().parent)))
    return _has_own_files(path) and has_training_state(path)


def has_training_state(path: Path) -> bool:
    """With save_only_model there is none."""
    return (path / SCHEDULER).exists() or any(path.glob("rng_state*.pth"))


def has_own_optimizer(path: Path) -> bool:
    """Then the run used DDP or FSDP, and has no tag."""
    return any(path.glob("optimizer*")) or any(path.glob("rank*-optimizer.pt"))


def checkpoints_in(path: Path) -> list[Path]:
    """The checkpoints of the run whose output folder this is, oldest first."""
    folders = _numbered(path)
    return folders if any(map(_has_own_files, [path, *folders])) else []


def generator_files(world_size: int) -> list[str]:
    return ["rng_state.pth"] if world_size == 1 else [f"rng_state_{rank}.pth" for rank in range(world_size)]


def problems(path: Path, tag: Checkpoint | None) -> Iterator[str]:
    """What is missing or damaged among the files that the Trainer reads itself when it resumes from `path`."""
    needed = [STATE]
    if tag is not None:
        # With either section in the config, the engine has the scheduler.
        needed += [] if {"optimizer", "scheduler"} & set(tag.job.get("config") or ()) else [SCHEDULER]
        needed += generator_files(tag.layout["world_size"])
    if missing := [name for name in needed if not (path / name).is_file()]:
        yield (
            f"{path} is missing {some(missing)}: the Trainer did not finish this checkpoint, or it was not copied "
            "whole. Resume from another."
        )
    for file in (path / STATE, path / SCHEDULER, *sorted(path.glob("rng_state*.pth"))):
        try:
            if file.is_file():
                _check_step(file, tag) if file.name == STATE else check_zip(file)
        except CheckpointError as error:
            yield str(error)


def check_zip(path: Path) -> None:
    """Check a file of torch.save without unpickling it."""
    try:
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            # The checksums are zero if the writer had them turned off.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile("it does not match its checksum")
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, NotImplementedError) as error:
        lfs.refuse_pointer(path)
        raise CheckpointError(f"{path} is cut short or damaged: {error}. Restore it from a copy.") from error


def _check_step(file: Path, tag: Checkpoint | None) -> None:
    state = read_json(file)
    step, epoch = state.get("global_step"), state.get("epoch") or 0
    if not isinstance(step, int) or not isinstance(epoch, int | float) or not math.isfinite(epoch):
        raise CheckpointError(f"{file} does not give the Trainer's global_step and epoch. Restore it from a copy.")
    saved = None if tag is None else tag.job.get("global_steps")
    # Some releases of the Trainer count a step at the end of an epoch that the engine has not taken.
    if saved is not None and saved < step - math.floor(epoch):
        raise CheckpointError(
            f"{file} is at step {step}, but the engine's state beside it is at step {saved}, so they are from two "
            "saves. Resume from another checkpoint."
        )


def _has_own_files(path: Path) -> bool:
    return (path / ARGUMENTS).exists() or (path / STATE).exists()


def _numbered(path: Path) -> list[Path]:
    matches = (
        match for entry in path.glob("checkpoint-*") if entry.is_dir() and (match := _NAME.fullmatch(entry.name))
    )
    return [path / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
