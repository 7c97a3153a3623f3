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
from dsbackend.sharding.layout import Box, Shape

PAGE = 4096


class SafetensorsWriter:
    """A file whose entries are declared first and then filled in any order."""

    def __init__(self, path: Path, entries: Mapping[str, tuple[str, Shape]], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        starts, end = {}, 0
        # The format allows no gaps, so the widest dtypes go first to keep every entry aligned.
        for key, (dtype, shape) in sorted(entries.items(), key=lambda item: -dtypes.itemsize(item[1][0])):
            starts[key], end = end, end + prod(shape) * dtypes.itemsize(dtype)
            header[key] = {"dtype": dtypes.SAFETENSORS_CODES[dtype], "shape": shape, "data_offsets": (starts[key], end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + 8) % (PAGE if end > 256 * PAGE else 8))
        prefix = len(text).to_bytes(8, "little") + text

        self.file = File(path, len(prefix) + end, len(prefix), checksum(prefix))
        self.offsets = {key: len(prefix) + start for key, start in starts.items()}
        storage.write(path, prefix)
        self._writer = storage.RangeWriter(path)

    def write(self, key: str, data: memoryview, at: int = 0) -> None:
        self._writer.write(data, self.offsets[key] + at)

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
    """One rank's file. `items` gives the dtype of every piece that will be written; records go in at once."""

    def __init__(
        self,
        path: Path,
        save_id: str,
        items: Mapping[WriteItem, str],
        records: Mapping[str, tuple[bytes, bytes | None]],
    ) -> None:
        record_items = {
            name: write_items(name, "record", Box.full([len(data)]), "uint8") for name, (data, _) in records.items()
        }
        entries = {item.key: (dtype, item.box.sizes) for item, dtype in items.items()}
        entries |= {item.key: ("uint8", item.box.sizes) for parts in record_items.values() for item in parts}
        self._writer = SafetensorsWriter(path, entries, {"format": "dsbackend", "save": save_id})
        self.records: dict[str, Record] = {}
        try:
            for name, (data, pickled) in records.items():
                values = np.frombuffer(data, np.uint8)
                pieces = [self.write(item, values[item.box.slices()]) for item in record_items[name]]
                pickle_path = path.with_name(f"{name}-{save_id}.pt")
                self.records[name] = Record(
                    Array("uint8", (len(data),), pieces), _write_pickle(pickle_path, pickled) if pickled else None
                )
        finally:
            self.close()

    def write(self, item: WriteItem, values: np.ndarray) -> Piece:
        data = dtypes.bytes_of(values)
        key = item.key
        piece = Piece(item.box, self._writer.file, self._writer.offsets[key], checksum(data))
        self._writer.write(key, data)
        return piece

    def close(self) -> None:
        self._writer.close()

    def finish(self) -> None:
        self.close()
        storage.sync(self._writer.file.path)


def _write_pickle(path: Path, data: bytes) -> Array:
    storage.write(path, data)
    storage.sync(path)
    return Array("uint8", (len(data),), [Piece(Box.full([len(data)]), File(path, len(data)), 0, checksum(data))])
