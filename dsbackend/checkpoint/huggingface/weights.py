"""Plain weights of a model or an adapter, in one file or in shards with an index, opened as a checkpoint."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dsbackend.checkpoint.format import dtypes, lfs, ranges, storage
from dsbackend.checkpoint.format.contents import TRAINED, WEIGHT, Array, Checkpoint, File, SavedTensor, some
from dsbackend.checkpoint.format.paths import is_visible_file
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.sharding.layout import Box

SINGLE_NAME, INDEX_NAME, CONFIG_NAME = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
# In the order in which from_pretrained looks for them.
MODEL_NAMES = (SINGLE_NAME, INDEX_NAME, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
FORMATS = ("safetensors", "torch")
# What `merge` notes in each file's metadata, so that `split` and `export` can undo it. Each is JSON, by tensor: the
# tensor that an alias is tied to, the kind if it is not trained, and the position in the model if that is known.
TIED_KEY, KINDS_KEY, ORDER_KEY = "dsbackend.tied", "dsbackend.kinds", "dsbackend.order"

_MAX_HEADER_BYTES = 100_000_008  # The library refuses a longer one.
_NAMES = {code: name for name, code in dtypes.SAFETENSORS_CODES.items()}


def find(directory: Path, names: tuple[str, ...] = MODEL_NAMES + ADAPTER_NAMES) -> Path | None:
    return next((directory / name for name in names if is_visible_file(directory / name)), None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        with ranges.reading(path):
            content = json.loads(ranges.read_bytes(path))
        if not isinstance(content, dict):
            raise ValueError("it holds no object")
    except (ValueError, RecursionError) as error:
        lfs.refuse_pointer(path)
        raise CheckpointError(f"{path} is cut short or is not valid JSON: {error}. Restore it from a copy.") from error
    return content


def model_config(directory: Path) -> dict[str, Any] | None:
    """The config of the transformers model that is saved in a folder, if there is one."""
    if not (directory / CONFIG_NAME).exists() or find(directory, ADAPTER_NAMES):
        return None
    try:
        config = read_json(directory / CONFIG_NAME)
    except CheckpointError as error:  # The weights are of use without it.
        logger.warning(f"{error} It is left out.")
        return None
    return config if "model_type" in config else None


def open_weights(path: Path, trust: bool = False) -> Checkpoint:
    """`path` is a safetensors file, a state dict from torch.save, or an index of either."""
    is_pickled = path.name.removesuffix(".index.json").endswith(".bin")
    checkpoint = Checkpoint(path, "torch" if is_pickled else "safetensors")
    index = _read_index(path) if path.suffix == ".json" else {}
    tied: dict[str, str] = {}
    order: dict[str, int] = {}
    for file in [path.parent / name for name in sorted(set(index.values()))] if index else [path]:
        tensors = _read_pickled(file, trust) if is_pickled else _read_safetensors(file, tied, order)
        if repeated := next((name for name in tensors if name in checkpoint.tensors), None):
            raise CheckpointError(
                f"{repeated!r} is in {file} and in another shard too. They are from different models."
            )
        checkpoint.tensors |= tensors
    names = checkpoint.names()
    if missing := [f"{name!r} in {file}" for name, file in index.items() if name not in names]:
        raise CheckpointError(f"{path} promises {some(missing)}, but the files do not hold that. They do not match.")
    for alias, name in tied.items():
        if name in checkpoint.tensors and alias in checkpoint.tensors:
            del checkpoint.tensors[alias]
            checkpoint.tensors[name].aliases.append(alias)
    if checkpoint.tensors.keys() <= order.keys():
        checkpoint.tensors = dict(sorted(checkpoint.tensors.items(), key=lambda item: order[item[0]]))
        checkpoint.job["in_model_order"] = True
    if config := model_config(path.parent):
        checkpoint.job["model_config"] = config
    return checkpoint


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise CheckpointError(f"{path} is not an index of shards: it has no weight_map from tensors to files.")
    outside = [name for name in index.values() if Path(name).name != name]
    if outside:
        raise CheckpointError(f"{path} points to {outside[0]!r}, which is outside its folder. Do not trust it.")
    return index


def _read_pickled(path: Path, trust: bool) -> dict[str, SavedTensor]:
    from dsbackend.checkpoint.deepspeed_format.model import read_state_dict  # It imports torch.

    return read_state_dict(path, trust)


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file, and where its data starts."""
    with path.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        # The library validates the header, but does not tell the offsets.
        with storage.on_local_disk(path, head=min(start, _MAX_HEADER_BYTES)) as local, safe_open(local, "numpy"):
            return json.loads(stream.read(start - 8)), start


def _read_safetensors(path: Path, tied: dict[str, str], order: dict[str, int]) -> dict[str, SavedTensor]:
    """Adds the file's notes to `tied` and `order`."""
    try:
        status = path.stat()
        header, start = read_header(path)
        metadata = header.pop("__metadata__", None) or {}
        kinds: dict[str, str] = {}
        for note, key in ((kinds, KINDS_KEY), (tied, TIED_KEY), (order, ORDER_KEY)):
            note.update(json.loads(metadata.get(key, "{}")))
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        lfs.refuse_pointer(path)
        raise CheckpointError(f"{path} is missing, cut short or not a safetensors file: {error}.") from error
    if metadata.get("format") == "dsbackend":
        raise CheckpointError(f"{path} is one shard of a checkpoint. Name the folder that holds it.")
    file, tensors = File(path, status.st_size, mtime_ns=status.st_mtime_ns), {}
    for name, entry in header.items():
        if entry["dtype"] not in _NAMES:
            raise CheckpointError(f"{name!r} in {path} has dtype {entry['dtype']}, which dsbackend cannot read.")
        array = Array(_NAMES[entry["dtype"]], tuple(entry["shape"]))
        array.add(Box.full(array.shape), file, start + entry["data_offsets"][0])
        tensors[name] = SavedTensor(array.shape, array.dtype, kinds.get(name, TRAINED), arrays={WEIGHT: array})
    return tensors
