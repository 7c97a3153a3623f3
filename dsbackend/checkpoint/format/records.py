"""Nested Python state, such as a client's or a scheduler's, as bytes.

A record is a small safetensors document: the entry "json" holds the tree, and the others hold its tensors and arrays.
Only objects that have no such form are pickled, into a second string of bytes that most records do not have.
"""

import argparse
import io
import json
import pathlib
from collections import defaultdict, deque
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dsbackend.checkpoint.format import dtypes, pickles, values
from dsbackend.checkpoint.format.contents import Array, Checkpoint, File, Record
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.errors import CheckpointError

Packed = tuple[bytes, bytes | None]

_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}
_TORCH_DTYPES = {getattr(torch, name) for name in dtypes.SAFETENSORS_CODES if name != "float8_e8m0fnu"}


def pack(value: Any, what: str) -> Packed:
    tensors: dict[str, torch.Tensor] = {}
    objects: list[Any] = []

    def keep(tensor: torch.Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return key

    def encode(leaf: Any) -> Any:
        kind = type(leaf)
        if kind is torch.Tensor and leaf.dtype in _TORCH_DTYPES and leaf.layout is torch.strided and not leaf.is_meta:
            return {"$tensor": keep(leaf)}
        if (kind is np.ndarray or isinstance(leaf, np.generic)) and _is_numeric(leaf.dtype):
            return {"$array" if kind is np.ndarray else "$scalar": keep(torch.from_numpy(np.array(leaf, order="C")))}
        if kind is argparse.Namespace:
            return {"$namespace": values.encode(vars(leaf), encode)}
        if kind is pathlib.PosixPath:
            return {"$path": str(leaf)}
        if kind is deque:
            return {"$deque": values.encode([list(leaf), leaf.maxlen], encode)}
        if kind is defaultdict and leaf.default_factory in _FACTORIES.values():
            return {"$defaultdict": values.encode([leaf.default_factory.__name__, dict(leaf)], encode)}
        objects.append(leaf)
        return {"$pickled": len(objects) - 1}

    try:
        tree = values.encode(value, encode)
    except RecursionError:  # It contains itself, which only a pickle can say.
        tensors, objects, tree = {}, [value], {"$pickled": 0}
    tensors["json"] = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors), _pickle(objects, what) if objects else None


def in_memory(value: Any, what: str) -> Record:
    data, pickled = pack(value, what)
    return Record(Array.of_bytes(data), Array.of_bytes(pickled) if pickled else None)


def unpack(checkpoint: Checkpoint, name: str, *, trust: bool = False, inert: bool = False) -> Any:
    """The value of a record, or an empty dict if the checkpoint has none of that name."""
    record, reader, what = checkpoint.records.get(name), Reader(), f"the record {name!r}"
    if record is None:
        return {}
    tensors = safetensors.torch.load(reader.read(record.data, what).tobytes())
    objects = []
    if record.pickled:
        source = record.pickled.pieces[0].source
        where = source.path if isinstance(source, File) else checkpoint.path
        objects = pickles.load(io.BytesIO(reader.read(record.pickled, what).data), where, trust=trust, inert=inert)

    def decode(tag: str, content: Any) -> Any:
        content = values.decode(content, decode)
        match tag:
            case "$tensor":
                return tensors[content]
            case "$array":
                return tensors[content].numpy()
            case "$scalar":
                return tensors[content].numpy()[()]
            case "$namespace":
                return argparse.Namespace(**content)
            case "$path":
                return pathlib.Path(content)
            case "$deque":
                return deque(*content)
            case "$defaultdict":
                return defaultdict(_FACTORIES[content[0]], content[1])
            case "$pickled":
                return objects[content]
        raise CheckpointError(f"{checkpoint.path} has a value of the unknown kind {tag} in {what}. Upgrade dsbackend.")

    return values.decode(json.loads(tensors["json"].numpy().tobytes()), decode)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8


def _pickle(objects: list[Any], what: str) -> bytes:
    buffer = io.BytesIO()
    try:
        pickles.save(objects, buffer)
    except Exception as error:  # A class decides for itself what pickling it raises.
        raise CheckpointError(f"Cannot save {what}: {error}. Keep only data in it.") from error
    return buffer.getvalue()


def recorded_buffers(checkpoint: Checkpoint, trust: bool = False) -> dict[str, torch.Tensor]:
    """The buffers that lie in records and not in shards, of all pipeline stages. The first rank's copy counts."""
    buffers: dict[str, torch.Tensor] = {}
    for name in checkpoint.records:
        if name.startswith("job-") and checkpoint.job.get("recorded_buffers"):
            buffers = unpack(checkpoint, name, trust=trust, inert=True).get("buffers", {}) | buffers
    return buffers
