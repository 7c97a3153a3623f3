"""`inspect` and `verify`: facts about a checkpoint as plain data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from dsbackend.checkpoint.deepspeed_format.hints import Hints
from dsbackend.checkpoint.format import lfs, values
from dsbackend.checkpoint.format.contents import BUFFER, COUNTERS, FROZEN, TRAINED, Checkpoint
from dsbackend.checkpoint.format.folder import LATEST
from dsbackend.checkpoint.format.paths import PathLike, as_path, is_visible_file
from dsbackend.checkpoint.format.reader import Reader, locate
from dsbackend.checkpoint.huggingface import adapters, trainer, weights
from dsbackend.checkpoint.sources import open_checkpoint, open_description
from dsbackend.checkpoint.tool import output
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box


def inspect(source: PathLike, *, tag: str | None = None, trust: bool = False) -> dict[str, Any]:
    """Describe a checkpoint without reading its tensors.

    Args:
        source: A save directory, the folder of one tag, or a model's weights.
        tag: The tag to read. None takes the one that `latest` names.
        trust: Whether pickles in the source may run code.

    Returns:
        What `dsbackend checkpoint inspect --json` prints. For a Trainer's output folder it also has "checkpoints", and
        "resume_from" with the newest that can resume.
    """
    path = as_path(source).expanduser()
    folders = trainer.checkpoints_in(path) if tag is None else []
    if not folders:
        facts = _describe(open_description(path, tag, trust, Hints()))
        if tag is None and trainer.is_checkpoint(path):
            facts["resume_problem"] = _resume_problem(path, trust)
        return facts
    facts = {"path": str(path), "format": "trainer"}
    try:
        facts |= _describe(open_description(path, None, trust, Hints())) if _has_final_model(path) else {}
    except CheckpointError as error:
        facts["model_problem"] = str(error)
    listed = [{"path": str(folder), "resume_problem": _resume_problem(folder, trust)} for folder in folders]
    newest = next((entry["path"] for entry in reversed(listed) if not entry["resume_problem"]), None)
    return facts | {"checkpoints": listed, "resume_from": newest}


def _has_final_model(run: Path) -> bool:
    return bool(weights.find(run)) or (run / LATEST).exists()


def _resume_problem(folder: Path, trust: bool) -> str | None:
    try:
        checkpoint = open_checkpoint(folder, trust=trust)
    except CheckpointError as error:
        return str(error)
    if checkpoint.format not in weights.FORMATS:
        return next(trainer.problems(folder, checkpoint), None)
    if trainer.has_own_optimizer(folder):
        return f"{folder} was saved without DeepSpeed or dsbackend, so only such a run resumes from it."
    return f"{folder} has only the model's weights, as with save_only_model."


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors = checkpoint.tensors
    files = {file.path: file.size for file in checkpoint.files()}
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "layout": checkpoint.layout,
        **{counter: checkpoint.job.get(counter) for counter in COUNTERS},
        "elements": {
            kind: sum(prod(tensor.shape) for tensor in tensors.values() if tensor.kind == kind)
            for kind in (TRAINED, FROZEN, BUFFER)
        },
        "optimizer": {
            "name": checkpoint.job.get("optimizer"),
            "state": sorted({role for tensor in tensors.values() for role in (*tensor.state_roles, *tensor.scalars)}),
            "groups": [values.encode(group.settings) for group in checkpoint.groups],
            "problem": checkpoint.unusable_optimizer,
        },
        "has_pickles": checkpoint.format.startswith(("deepspeed", "torch"))
        or any(r.pickled for r in checkpoint.records.values()),
        "bytes": sum(files.values()),
        "files": {str(path): size for path, size in sorted(files.items())},
        "missing_files": sorted(str(path) for path in files if not path.is_file()),
        "tensors": {
            name: {
                "shape": list(tensor.shape),
                "dtype": tensor.dtype,
                "kind": tensor.kind,
                "aliases": tensor.aliases,
                "stored": {role: array.dtype for role, array in tensor.arrays.items()},
            }
            for name, tensor in tensors.items()
        },
    }


def verify(source: PathLike, *, tag: str | None = None, trust: bool = False, progress: bool = False) -> dict[str, Any]:
    """Read every piece, and check that the pieces make up every tensor.

    In a folder, the weights and adapters beside the tag count too, and so do a Trainer's own files and checkpoints.

    Args:
        source: A save directory, the folder of one tag, or a model's weights.
        tag: The tag to read. None takes the one that `latest` names.
        trust: Whether pickles in the source may run code.
        progress: Whether to show a progress bar.

    Returns:
        What `dsbackend checkpoint verify --json` prints: "ok", and under "problems" the first one of each bad file.
    """
    path = as_path(source).expanduser()
    verifier = _Verifier(trust, progress)
    folders = trainer.checkpoints_in(path) if tag is None else []
    facts = {"path": str(path), "format": "trainer"}
    if not folders or _has_final_model(path):
        checkpoint = open_description(path, tag, trust, Hints())
        facts = {"path": str(checkpoint.path), "format": checkpoint.format}
        verifier.read(checkpoint)
        if tag is None and path.is_dir():
            verifier.check_beside(path, checkpoint)
    for folder in folders:
        with verifier.noting(folder):
            verifier.read(checkpoint := open_description(folder, None, trust, Hints()))
            verifier.check_beside(folder, checkpoint)
    problems = list(dict.fromkeys(verifier.problems.values()))
    counts = {"has_checksums": verifier.has_checksums, "files": len(verifier.files), "bytes": verifier.nbytes}
    return facts | {"ok": not problems, "problems": problems} | counts


class _Verifier:
    def __init__(self, trust: bool, progress: bool) -> None:
        self._trust = trust
        self._progress = progress
        self.problems: dict[object, str] = {}  # By file, or else by what they are about.
        self.files: set[Path] = set()
        self.nbytes = 0
        self.has_checksums = True

    @contextmanager
    def noting(self, where: object) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.problems.setdefault(where, str(error))

    def read(self, checkpoint: Checkpoint) -> None:
        reader = Reader()
        files = checkpoint.files()
        nbytes = sum(array.nbytes for _, array in checkpoint.arrays())
        self.nbytes += nbytes
        self.files.update(file.path for file in files)
        self.has_checksums &= checkpoint.format != "safetensors" and all(not f.member or f.member.crc32 for f in files)
        with output.progress_bar("verify", nbytes, self._progress) as bar:
            for what, array in checkpoint.arrays():
                with self.noting((checkpoint.path, what)):
                    list(locate(array, Box.full(array.shape), what))
                for piece in array.pieces:
                    if (where := getattr(piece.source, "path", what)) not in self.problems:
                        with self.noting(where):
                            bar.update(reader.piece(array, piece, what).nbytes)
        if checkpoint.path.name in weights.ADAPTER_NAMES:
            with self.noting(checkpoint.path):
                adapters.check_adapter(checkpoint)

    def check_beside(self, folder: Path, checkpoint: Checkpoint) -> None:
        """Check the other files of the folder in which `checkpoint` was found."""
        checks: dict[Path, Callable[[Path], object]] = dict.fromkeys(sorted(folder.iterdir()), lfs.refuse_pointer)
        if trainer.is_checkpoint(folder):
            tag = None if checkpoint.format in weights.FORMATS else checkpoint
            self.problems |= {problem: problem for problem in trainer.problems(folder, tag)}
            checks |= dict.fromkeys([*folder.glob(trainer.ARGUMENTS), *folder.glob("optimizer.pt")], trainer.check_zip)
        checks |= dict.fromkeys(folder.glob(weights.CONFIG_NAME), weights.read_json)
        checks |= dict.fromkeys(filter(None, [weights.find(folder, weights.MODEL_NAMES)]), self._read_weights)
        # PEFT puts every adapter but the default one into a folder of its own.
        runs = trainer.checkpoints_in(folder)
        for home in (folder, *(path for path in sorted(folder.iterdir()) if path.is_dir() and path not in runs)):
            if adapter := weights.find(home, weights.ADAPTER_NAMES):
                checks[adapter] = self._read_weights
            elif is_visible_file(home / weights.ADAPTER_CONFIG_NAME):
                checks[home / weights.ADAPTER_NAMES[0]] = self._read_weights
        for path, check in checks.items():
            if path != checkpoint.path and not path.is_dir():
                with self.noting(path):
                    check(path)

    def _read_weights(self, path: Path) -> None:
        had_checksums = self.has_checksums  # The report speaks of the checkpoint, not of the copy beside it.
        self.read(open_description(path, None, self._trust, Hints()))
        self.has_checksums = had_checksums
