"""Writing safetensors files piece by piece.

The safetensors library needs all of a file's tensors in memory at once, so the header is written here.
"""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from dsbackend.checkpoint.format import boxes, dtypes, storage
from dsbackend.checkpoint.format.contents import Array, File, Piece, Record
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box, Shape

PAGE = 4096


class Layout(NamedTuple):
    """Where the entries of a safetensors file lie."""

    file: File
    header: bytes
    offsets: dict[str, int]


def lay_out(path: Path, entries: Mapping[str, tuple[str, Shape]], metadata: dict[str, str]) -> Layout:
    """Keeps the entries' order. The format allows no gaps, so what aligns an entry is an entry too."""
    header: dict[str, object] = {"__metadata__": metadata}
    starts, end = {}, 0

    def add(key: str, dtype: str, shape: Shape) -> int:
        stop = end + prod(shape) * dtypes.itemsize(dtype)
        header[key] = {"dtype": dtypes.SAFETENSORS_CODES[dtype], "shape": shape, "data_offsets": (end, stop)}
        return stop

    for key, (dtype, shape) in entries.items():
        if gap := -end % dtypes.itemsize(dtype):
            end = add(f"padding@{end}", "uint8", (gap,))
        starts[key], end = end, add(key, dtype, shape)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % (PAGE if end > 256 * PAGE else 8))
    prefix = len(text).to_bytes(8, "little") + text
    file = File(path, len(prefix) + end, len(prefix), checksum(prefix))
    return Layout(file, prefix, {key: len(prefix) + start for key, start in starts.items()})


class SafetensorsWriter:
    """A model's file on a local disk, whose entries are declared first and then filled in any order."""

    def __init__(self, path: Path, entries: Mapping[str, tuple[str, Shape]], metadata: dict[str, str]) -> None:
        # With the widest dtypes first, no entry needs padding.
        widest_first = dict(sorted(entries.items(), key=lambda item: -dtypes.itemsize(item[1][0])))
        _, header, self._offsets = lay_out(path, widest_first, metadata)
        storage.write(path, header)
        self._writer = storage.RangeWriter(path)

    def write(self, key: str, data: memoryview, at: int = 0) -> None:
        self._writer.write(data, self._offsets[key] + at)

    def close(self) -> None:
        """Give the descriptor back. A later write opens the file again."""
        self._writer.close()


class WriteItem(NamedTuple):
    """One piece that is to be written into a shard."""

    name: str
    role: str
    box: Box

    @property
    def key(self) -> str:
        spans = (f"{start}:{start + size}" for start, size in zip(*self.box, strict=True))
        return f"{self.name}/{self.role}[{','.join(spans)}]"


def write_items(name: str, role: str, box: Box, dtype: str) -> list[WriteItem]:
    return [WriteItem(name, role, part) for part in boxes.cut(box, dtypes.itemsize(dtype))]


class ShardWriter:
    """One rank's file, from its start to its end. `items` gives the dtype of every piece, in the order of writing."""

    def __init__(
        self,
        path: Path,
        save_id: str,
        items: Mapping[WriteItem, str],
        records: Mapping[str, tuple[bytes, bytes | None]],
    ) -> None:
        self._records = records
        self._record_items = {
            name: write_items(name, "record", Box.full([len(data)]), "uint8") for name, (data, _) in records.items()
        }
        self._pickles = {
            name: _write_pickle(path.with_name(f"{name}-{save_id}.pt"), pickled)
            for name, (_, pickled) in records.items()
            if pickled
        }
        entries = {item.key: ("uint8", item.box.sizes) for parts in self._record_items.values() for item in parts}
        entries |= {item.key: (dtype, item.box.sizes) for item, dtype in items.items()}
        self.file, self._header, self._offsets = lay_out(path, entries, {"format": "dsbackend", "save": save_id})

    def begin(self, append: storage.Append) -> dict[str, Record]:
        """Write the header and the records into an empty file. The pieces then go there too."""
        self._append = append
        self._end = len(self._header)
        append(memoryview(self._header))
        written = {}
        for name, (data, _) in self._records.items():
            values = np.frombuffer(data, np.uint8)
            pieces = [self.write(item, values[item.box.slices()]) for item in self._record_items[name]]
            written[name] = Record(Array("uint8", (len(data),), pieces), self._pickles.get(name))
        return written

    def write(self, item: WriteItem, values: np.ndarray) -> Piece:
        data = dtypes.bytes_of(values)
        offset = self._offsets[item.key]
        if not 0 <= offset - self._end < values.itemsize:
            raise CheckpointError(f"{item.key} is out of order in {self.file.path}. This is a fault of dsbackend.")
        if offset > self._end:
            self._append(memoryview(bytes(offset - self._end)))
        piece = Piece(item.box, self.file, offset, checksum(data))
        self._append(data)
        self._end = offset + len(data)
        return piece


def _write_pickle(path: Path, data: bytes) -> Array:
    storage.write(path, data)
    return Array("uint8", (len(data),), [Piece(Box.full([len(data)]), File(path, len(data)), 0, checksum(data))])
