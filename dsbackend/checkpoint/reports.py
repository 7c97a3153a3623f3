"""`inspect` and `verify`: facts about a checkpoint as plain data."""

from math import prod
from typing import Any

from dsbackend.checkpoint import output, values
from dsbackend.checkpoint.contents import BUFFER, COUNTERS, FROZEN, TRAINED
from dsbackend.checkpoint.reader import Reader, locate
from dsbackend.checkpoint.sources import PathLike, open_checkpoint
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box


def inspect(source: PathLike, *, tag: str | None = None, trust: bool = False) -> dict[str, Any]:
    """Describe a checkpoint without reading its tensors."""
    checkpoint = open_checkpoint(source, tag, trust=trust)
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
        "has_pickles": checkpoint.format.startswith("deepspeed") or any(r.pickled for r in checkpoint.records.values()),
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
    """Read every piece and check that the pieces make up every tensor. Lists the first problem of each bad file."""
    checkpoint = open_checkpoint(source, tag, trust=trust)
    reader, problems = Reader(), {}
    nbytes = sum(array.nbytes for _, array in checkpoint.arrays())
    with output.progress_bar("verify", nbytes, progress) as bar:
        for what, array in checkpoint.arrays():
            try:
                list(locate(array, Box.whole(array.shape), what))
            except CheckpointError as error:
                problems[what] = str(error)
            for piece in array.pieces:
                where = str(getattr(piece.source, "path", what))
                if where not in problems:
                    try:
                        bar.update(reader.piece(array, piece, what).nbytes)
                    except CheckpointError as error:
                        problems[where] = str(error)
    files = checkpoint.files()
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "ok": not problems,
        "problems": list(problems.values()),
        "has_checksums": checkpoint.format != "safetensors" and all(f.member is None or f.member.crc32 for f in files),
        "files": len({file.path for file in files}),
        "bytes": nbytes,
    }
