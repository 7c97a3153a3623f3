"""Plain safetensors weights, in one file or in shards with an index, opened as a checkpoint."""

import json
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from dsbackend.checkpoint import dtypes
from dsbackend.checkpoint.contents import TRAINED, WEIGHT, Array, Checkpoint, File, Tensor, some
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box

SINGLE_NAME, INDEX_NAME, CONFIG_NAME = "model.safetensors", "model.safetensors.index.json", "config.json"
# What `merge` notes in each file's metadata, so that `split` can undo it: {name: text} for ties and for kinds.
TIED_KEY, KINDS_KEY = "dsbackend.tied", "dsbackend.kinds"

_NAMES = {code: name for name, code in dtypes.SAFETENSORS_CODES.items()}


def open_weights(path: Path) -> Checkpoint:
    """`path` is a safetensors file or an index."""
    checkpoint = Checkpoint(path, "safetensors")
    index = _read_index(path) if path.suffix == ".json" else {}
    tied: dict[str, str] = {}
    for file in [path.parent / name for name in sorted(set(index.values()))] if index else [path]:
        tied |= _add_file(checkpoint, file)
    if missing := [f"{name!r} in {file}" for name, file in index.items() if name not in checkpoint.tensors]:
        raise CheckpointError(f"{path} promises {some(missing)}, but the files do not hold that. They do not match.")
    for alias, name in tied.items():
        if name in checkpoint.tensors and alias in checkpoint.tensors:
            del checkpoint.tensors[alias]
            checkpoint.tensors[name].aliases.append(alias)
    with suppress(OSError, ValueError):  # It is only a convenience for `merge`.
        config = json.loads((path.parent / CONFIG_NAME).read_bytes())
        if isinstance(config, dict) and "model_type" in config:
            checkpoint.job["model_config"] = config
    return checkpoint


def _read_index(path: Path) -> dict[str, str]:
    try:
        index = json.loads(path.read_bytes())["weight_map"]
        outside = [name for name in index.values() if Path(name).name != name]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is not an index of safetensors shards: {error!r}.") from error
    if outside:
        raise CheckpointError(f"{path} points to {outside[0]!r}, which is outside its folder. Do not trust it.")
    return index


def _add_file(checkpoint: Checkpoint, path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as library_view:  # It validates the header, but does not tell the offsets.
            metadata = library_view.metadata() or {}
        with path.open("rb") as stream:
            start = 8 + (length := int.from_bytes(stream.read(8), "little"))
            header = json.loads(stream.read(length))
        kinds, tied = (json.loads(metadata.get(key, "{}")) for key in (KINDS_KEY, TIED_KEY))
    except (SafetensorError, OSError, ValueError) as error:
        raise CheckpointError(f"{path} is missing, cut short or not a safetensors file: {error}.") from error
    if metadata.get("format") == "dsbackend":
        raise CheckpointError(f"{path} is one shard of a checkpoint. Name the folder that holds it.")
    file = File(path, path.stat().st_size)
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _NAMES:
            raise CheckpointError(f"{name!r} in {path} has dtype {entry['dtype']}, which dsbackend cannot read.")
        if name in checkpoint.tensors:
            raise CheckpointError(f"{name!r} is in {path} and in another shard too. They come from different models.")
        array = Array(_NAMES[entry["dtype"]], tuple(entry["shape"]))
        array.add(Box.whole(array.shape), file, start + entry["data_offsets"][0])
        checkpoint.tensors[name] = Tensor(array.shape, array.dtype, kinds.get(name, TRAINED), arrays={WEIGHT: array})
    return tied
