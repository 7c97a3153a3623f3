"""`merge`: a checkpoint's weights as Hugging Face style safetensors files."""

import glob
import json
import re
from math import prod
from pathlib import Path

from dsbackend.checkpoint import dtypes, output, weights
from dsbackend.checkpoint.contents import FROZEN, TRAINED, Checkpoint, Tensor
from dsbackend.checkpoint.reader import Reader
from dsbackend.checkpoint.shards import SafetensorsWriter
from dsbackend.checkpoint.sources import PathLike, open_checkpoint
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def merge(
    source: PathLike,
    out: PathLike,
    *,
    tag: str | None = None,
    dtype: object = None,
    max_shard_size: int | str = "5GB",
    exclude_frozen: bool = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Write the weights into the folder `out`, or into one file if its name ends in .safetensors.

    Without `dtype` each tensor keeps the highest precision that was saved. Returns the files that hold weights.
    """
    precision, limit = None if dtype is None else dtypes.parse_precision(dtype), parse_size(max_shard_size)
    checkpoint = open_checkpoint(source, tag, trust=trust)
    tensors = tensors_to_merge(checkpoint, exclude_frozen)
    entries = {
        alias: (output_dtype(tensor, precision), tensor.shape)
        for name, tensor in tensors.items()
        for alias in (name, *tensor.aliases)
    }
    sizes = {name: prod(shape) * dtypes.itemsize(kind) for name, (kind, shape) in entries.items()}

    out = Path(out).expanduser()
    if is_one_file := out.suffix == ".safetensors":
        directory, shards, claims = out.parent, {out.name: list(entries)}, [glob.escape(out.name)]
    else:
        directory, shards = out, name_shards(sizes, limit, "model", ".safetensors")
        claims = ["model-*-of-*.safetensors", weights.SINGLE_NAME, weights.INDEX_NAME]

    with output.staged(directory, claims, checkpoint, overwrite, sum(sizes.values())) as folder:
        writers: dict[str, SafetensorsWriter] = {}
        notes = _notes(tensors)
        for file, names in shards.items():
            metadata = {key: json.dumps({n: note[n] for n in names if n in note}) for key, note in notes.items()}
            writer = SafetensorsWriter(folder / file, {n: entries[n] for n in names}, {"format": "pt", **metadata})
            writers |= dict.fromkeys(names, writer)
        _copy(tensors, precision, writers, progress)
        if len(shards) > 1:
            write_index(folder / weights.INDEX_NAME, shards, sum(sizes.values()))
        if not is_one_file:
            _write_model_config(checkpoint, folder, precision)
    return [directory / file for file in shards]


def tensors_to_merge(checkpoint: Checkpoint, exclude_frozen: bool) -> dict[str, Tensor]:
    if checkpoint.job.get("frozen_excluded") and not exclude_frozen:
        logger.warning(f"{checkpoint.path} was saved with exclude_frozen_parameters, so it has no frozen weights.")
    tensors = {name: t for name, t in checkpoint.tensors.items() if not (exclude_frozen and t.kind == FROZEN)}
    if not tensors:
        raise CheckpointError(f"{checkpoint.path} holds no weights to merge. Check the path.")
    return tensors


def output_dtype(tensor: Tensor, precision: str | None) -> str:
    return precision if precision and tensor.best.dtype in dtypes.CASTABLE else tensor.best.dtype


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([kmgt]i?)?b?", str(size).strip().lower())
    nbytes = float(match[1]) * _UNITS[match[2] or ""] if match else 0
    if not 1 <= nbytes < float("inf"):
        raise CheckpointError(f"{size!r} is not a size. Give a positive number of bytes, or text like 500MB or 5GiB.")
    return int(nbytes)


def name_shards(sizes: dict[str, int], limit: int, stem: str, suffix: str) -> dict[str, list[str]]:
    """Deal tensors into files in order. One that is over the limit gets a file to itself."""
    shards: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if shards[-1] and size and used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    if len(shards) == 1:
        return {stem + suffix: shards[0]}
    return {f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}": names for number, names in enumerate(shards, 1)}


def write_index(path: Path, shards: dict[str, list[str]], total_size: int) -> None:
    weight_map = {name: file for file, names in shards.items() for name in names}
    path.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2) + "\n")


def _notes(tensors: dict[str, Tensor]) -> dict[str, dict[str, str]]:
    return {
        weights.TIED_KEY: {alias: name for name, tensor in tensors.items() for alias in tensor.aliases},
        weights.KINDS_KEY: {name: tensor.kind for name, tensor in tensors.items() if tensor.kind != TRAINED},
    }


def _copy(tensors: dict[str, Tensor], precision: str | None, writers: dict[str, SafetensorsWriter], show: bool) -> None:
    reader = Reader()
    with output.progress_bar("merge", sum(tensor.best.nbytes for tensor in tensors.values()), show) as bar:
        for name, tensor in tensors.items():
            array, dtype, done = tensor.best, output_dtype(tensor, precision), 0
            targets = {alias: writers[alias] for alias in (name, *tensor.aliases)}
            try:
                for values in reader.in_order(array, repr(name)):
                    data = dtypes.bytes_of(dtypes.cast(values, array.dtype, dtype, name))
                    for alias, writer in targets.items():
                        writer.write(alias, data, done)
                    done += len(data)
                    bar.update(values.nbytes)
            finally:
                for writer in targets.values():
                    writer.close()


def _write_model_config(checkpoint: Checkpoint, folder: Path, precision: str | None) -> None:
    """With a transformers model's config beside the weights, `from_pretrained` needs nothing else."""
    if config := checkpoint.job.get("model_config"):
        config = config | {"dtype": precision} if precision else config
        (folder / weights.CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
