"""`merge`: a checkpoint's weights as Hugging Face style safetensors files."""

import glob
import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsbackend.checkpoint.deepspeed_format.hints import Hints, ParameterGroups
from dsbackend.checkpoint.format import dtypes, lfs, storage
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    FROZEN,
    TRAINED,
    Checkpoint,
    File,
    SavedTensor,
    is_in_model_order,
    is_unnamed,
)
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.format.shards import SafetensorsWriter
from dsbackend.checkpoint.huggingface import companions, pretrained, weights
from dsbackend.checkpoint.huggingface.pretrained import ADAPTER, MODEL, PretrainedFolder, Tensors
from dsbackend.checkpoint.sources import open_description
from dsbackend.checkpoint.tool import output
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.sharding.runs import bounded_runs

_WROTE_CONFIG_KEY = "dsbackend.wrote_config"  # In the metadata of weights whose config.json is from the same merge.
_SUFFIX = ".safetensors"
_WEIGHT_FILES = ["model-*-of-*.safetensors", weights.SINGLE_NAME, weights.INDEX_NAME]
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def merge(
    source: PathLike,
    out: PathLike,
    *,
    tag: str | None = None,
    dtype: object = None,
    max_shard_size: int | str = "5GB",
    exclude_frozen: bool = False,
    groups: ParameterGroups | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Write a checkpoint's full weights as a folder that `from_pretrained` loads.

    The folder gets the config and the tokenizer that lie beside the checkpoint. A LoRA run gives a PEFT adapter.

    Args:
        source: A save directory, the folder of one tag, or a model's weights.
        out: The folder to write into, or one file if its name ends in .safetensors. One file has all weights under
            their names in the checkpoint.
        tag: The tag to read. None takes the one that `latest` names.
        dtype: The dtype of floating-point tensors. With None each keeps the highest precision that was saved.
        max_shard_size: The most that one file may hold, in bytes or as text like "5GB".
        exclude_frozen: Whether to leave out the frozen parameters.
        groups: The names of the optimizer's parameters, group by group, for masters of DeepSpeed's stage 0 that cannot
            be told apart.
        overwrite: Whether to replace what `out` already holds under the same names.
        trust: Whether pickles in the source may run code.
        progress: Whether to show a progress bar.

    Returns:
        The files that hold weights.
    """
    precision = None if dtype is None else dtypes.parse_precision(dtype)
    limit = parse_size(max_shard_size)
    checkpoint = open_for_merging(source, tag, precision, trust, groups)
    out = as_path(out).expanduser()
    tensors = tensors_to_merge(checkpoint, exclude_frozen)
    is_one_file = out.suffix == _SUFFIX
    contents = (
        pretrained.as_saved(checkpoint, tensors) if is_one_file else pretrained.arrange(checkpoint, tensors, trust)
    )
    return write_merged(checkpoint, contents, out, precision, limit, overwrite, progress)


def write_merged(
    checkpoint: Checkpoint,
    contents: PretrainedFolder,
    out: Path,
    precision: str | None,
    limit: int,
    overwrite: bool,
    progress: bool = False,
    keeps_users_files: bool = False,
) -> list[Path]:
    """With `keeps_users_files`, `overwrite` replaces only the model's weights and the config of an earlier merge."""
    metadata = {"format": "pt"}
    if out.suffix == _SUFFIX:
        directory = out.parent
        claims = [glob.escape(out.name)]
        config = None
        contents = replace(contents, weights={Path(out.stem): contents.weights[MODEL]})
    else:
        directory = out
        config, claims = _config_and_claims(contents, out, overwrite, keeps_users_files)
        if config and contents.model_config:
            metadata[_WROTE_CONFIG_KEY] = "true"
    if not overwrite and companions.tokenizer_files([directory]):
        contents = replace(contents, tokenizer_files={})
    copies = contents.tokenizer_files | contents.other_files
    for path in copies.values():
        lfs.refuse_pointer(path)
    nbytes = sum(sum(_sizes(tensors, precision).values()) for tensors in contents.weights.values())
    nbytes += sum(path.stat().st_size for path in copies.values())

    written: list[Path] = []
    with output.staged(directory, claims, checkpoint, overwrite, nbytes) as folder:
        for name in (*contents.weights, *copies):
            (folder / name).parent.mkdir(exist_ok=True)
        for stem, tensors in contents.weights.items():
            # Only transformers reads an index of shards.
            room = limit if stem == MODEL and directory == out else sys.maxsize
            is_ordered = is_in_model_order(checkpoint)
            files = _write_weights(tensors, folder / stem, precision, room, metadata, is_ordered, progress)
            written += [directory / stem.parent / file for file in files]
        for name, path in copies.items():
            storage.copy(path, folder / name)
        configs = dict(contents.adapter_configs)
        if config:
            if dtype := _widest_dtype(contents.weights[MODEL], precision):
                config = _with_dtype(config, dtype) | {"dtype": dtype}
            configs[Path(weights.CONFIG_NAME)] = config
        for name, values in configs.items():
            (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    return written


def _config_and_claims(
    contents: PretrainedFolder, out: Path, overwrite: bool, keeps_users_files: bool
) -> tuple[dict[str, Any] | None, list[str]]:
    """The config.json to write, and patterns for the entries of `out` that must make way for the output."""
    is_from_a_merge = _has_merged_config(out)
    config = None
    claims = [] if keeps_users_files else [*weights.ADAPTER_NAMES, weights.ADAPTER_CONFIG_NAME]
    if MODEL not in contents.weights:
        # `from_pretrained` would take an earlier merge's model for the adapter's base.
        claims += [weights.CONFIG_NAME, *_WEIGHT_FILES] if is_from_a_merge else []
    elif overwrite and (is_from_a_merge or not keeps_users_files):
        config = contents.model_config or (None if is_from_a_merge else weights.model_config(out))
        claims += [weights.CONFIG_NAME, *_WEIGHT_FILES] if config or is_from_a_merge else _WEIGHT_FILES
    else:
        config = None if (out / weights.CONFIG_NAME).exists() else contents.model_config
        claims += _WEIGHT_FILES
    names = [stem.with_name(stem.name + _SUFFIX) for stem in contents.weights if stem not in (MODEL, ADAPTER)]
    if overwrite:
        names += contents.other_files
        claims = [*companions.TOKENIZER_FILES, *claims] if contents.tokenizer_files else claims
    return config, [*(glob.escape(name.parts[0]) for name in names), *claims]


def _sizes(tensors: Tensors, precision: str | None) -> dict[str, int]:
    return {
        alias: prod(tensor.shape) * dtypes.itemsize(output_dtype(tensor, precision))
        for name, tensor in tensors.items()
        for alias in (name, *tensor.aliases)
    }


def _write_weights(
    tensors: Tensors,
    stem: Path,
    precision: str | None,
    limit: int,
    metadata: dict[str, str],
    is_ordered: bool,
    progress: bool,
) -> list[str]:
    """Write one file, or shards with an index. Returns the names of the files that hold weights."""
    entries = {
        alias: (output_dtype(tensor, precision), tensor.shape)
        for name, tensor in tensors.items()
        for alias in (name, *tensor.aliases)
    }
    sizes = _sizes(tensors, precision)
    shards = name_shards(sizes, limit, stem.name, _SUFFIX)
    notes = _notes(tensors, is_ordered)
    writers: dict[str, SafetensorsWriter] = {}
    for file, names in shards.items():
        noted = {key: json.dumps({n: note[n] for n in names if n in note}) for key, note in notes.items()}
        writer = SafetensorsWriter(stem.parent / file, {n: entries[n] for n in names}, metadata | noted)
        writers |= dict.fromkeys(names, writer)
    _copy(tensors, precision, writers, progress)
    if len(shards) > 1:
        write_index(stem.parent / weights.INDEX_NAME, shards, sum(sizes.values()))
    return list(shards)


def open_for_merging(
    source: PathLike, tag: str | None, precision: str | None, trust: bool = False, groups: ParameterGroups | None = None
) -> Checkpoint:
    needs_masters = precision is None or dtypes.itemsize(precision) > 2
    checkpoint = open_description(source, tag, trust, Hints(groups, needs_masters=needs_masters))
    if groups is not None:
        if not is_unnamed(checkpoint):
            raise CheckpointError(f"{checkpoint.path} records the names of its weights. Leave --groups out.")
        checkpoint.require_optimizer()
    # Only the weights' files: a merge also rescues a checkpoint that has lost its optimizer's.
    pieces = (piece for tensor in checkpoint.tensors.values() for piece in tensor.best.pieces)
    Reader(check_members=False).check_files(piece.source for piece in pieces if isinstance(piece.source, File))
    _name_tied_head(checkpoint)
    if checkpoint.job.get("recorded_buffers"):
        _add_recorded_buffers(checkpoint, trust)
    return checkpoint


def _add_recorded_buffers(checkpoint: Checkpoint, trust: bool) -> None:
    from dsbackend.checkpoint.format import records, tensors  # They import torch.

    checkpoint.tensors |= tensors.as_dense(records.recorded_buffers(checkpoint, trust))


def _name_tied_head(checkpoint: Checkpoint) -> None:
    """Format 1 checkpoints of pipelines and of tensor-parallel jobs may have only the first name of a tied weight."""
    config = checkpoint.job.get("model_config") or {}
    embedding = checkpoint.tensors.get("model.embed_tokens.weight")
    has_head = str((config.get("architectures") or [""])[0]).endswith("ForCausalLM") and "ranks" in checkpoint.job
    if has_head and config.get("tie_word_embeddings") and embedding and not embedding.aliases:
        embedding.aliases = [] if "lm_head.weight" in checkpoint.tensors else ["lm_head.weight"]


def tensors_to_merge(checkpoint: Checkpoint, exclude_frozen: bool) -> Tensors:
    if checkpoint.job.get("frozen_excluded") and not exclude_frozen:
        logger.warning(f"{checkpoint.path} was saved with exclude_frozen_parameters, so it has no frozen weights.")
    tensors = {name: t for name, t in checkpoint.tensors.items() if not (exclude_frozen and t.kind == FROZEN)}
    if not tensors:
        raise CheckpointError(f"{checkpoint.path} holds no weights to merge. Check the path.")
    _mark_packed(checkpoint)
    return tensors


def _mark_packed(checkpoint: Checkpoint) -> None:
    """bitsandbytes may keep its 4-bit codes in a float tensor. The scales beside that give it away."""
    weights = {name.removesuffix(".absmax") for name in checkpoint.tensors if name.endswith(".absmax")}
    weights &= checkpoint.tensors.keys()
    for name, tensor in checkpoint.tensors.items():
        tensor.is_packed = name in weights or name.rpartition(".")[0] in weights


def output_dtype(tensor: SavedTensor, precision: str | None) -> str:
    is_cast = tensor.best.dtype in dtypes.CASTABLE and not tensor.is_packed
    return precision if precision and is_cast else tensor.best.dtype


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([kmgt]i?)?b?", str(size).strip().lower())
    nbytes = float(match[1]) * _UNITS[match[2] or ""] if match else 0
    if not 1 <= nbytes < float("inf"):
        raise CheckpointError(f"{size!r} is not a size. Give a positive number of bytes, or text like 500MB or 5GiB.")
    return int(nbytes)


def name_shards(sizes: dict[str, int], limit: int, stem: str, suffix: str) -> dict[str, list[str]]:
    """Deal tensors into files in order. One that is over the limit gets a file to itself."""
    shards = bounded_runs(sizes, sizes.__getitem__, limit) or [[]]
    if len(shards) == 1:
        return {stem + suffix: shards[0]}
    return {f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}": names for number, names in enumerate(shards, 1)}


def write_index(path: Path, shards: dict[str, list[str]], total_size: int) -> None:
    weight_map = {name: file for file, names in shards.items() for name in names}
    path.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2) + "\n")


def _notes(tensors: Tensors, is_ordered: bool) -> dict[str, dict[str, Any]]:
    return {
        weights.ORDER_KEY: {name: position for position, name in enumerate(tensors) if is_ordered},
        weights.TIED_KEY: {alias: name for name, tensor in tensors.items() for alias in tensor.aliases},
        weights.KINDS_KEY: {name: tensor.kind for name, tensor in tensors.items() if tensor.kind != TRAINED},
    }


def _copy(tensors: Tensors, precision: str | None, writers: dict[str, SafetensorsWriter], show: bool) -> None:
    reader = Reader()
    with output.progress_bar("merge", sum(tensor.best.nbytes for tensor in tensors.values()), show) as bar:
        for name, tensor in tensors.items():
            array = tensor.best
            dtype = output_dtype(tensor, precision)
            done = 0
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


def _widest_dtype(tensors: Tensors, precision: str | None) -> str | None:
    """The dtype in which from_pretrained, which goes by the config, rounds none of the parameters."""
    found = {
        output_dtype(tensor, precision) for tensor in tensors.values() if tensor.kind != BUFFER and not tensor.is_packed
    }
    if {"float16", "bfloat16"} <= found:
        found.add("float32")
    return next((dtype for dtype in dtypes.CASTABLE if dtype in found), None)


def _has_merged_config(out: Path) -> bool:
    """Whether the config.json in a folder came with its weights, and so is wrong for those of another run."""
    for path in (path for pattern in _WEIGHT_FILES[:2] for path in out.glob(pattern)):
        with suppress(SafetensorError, OSError):
            return _WROTE_CONFIG_KEY in (weights.read_header(path)[0].get("__metadata__") or {})
    return False


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a multimodal model have configs of their own. Older releases call the key torch_dtype."""
    changed = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    parts = {key: part for key, part in config.items() if isinstance(part, dict) and "model_type" in part}
    return config | changed | {key: _with_dtype(part, dtype) for key, part in parts.items()}
