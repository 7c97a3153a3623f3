"""Writing safetensors files piece by piece.

The safetensors library needs all of a file's tensors in memory at once, so the header is written here.
"""

import json
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from dsbackend.checkpoint.format import boxes, dtypes, files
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
        self._descriptor: int | None = None
        with files.writing(path):
            path.write_bytes(prefix)

    def write(self, key: str, data: memoryview, at: int = 0) -> None:
        with files.writing(self.file.path):
            if self._descriptor is None:
                self._descriptor = os.open(self.file.path, os.O_WRONLY)
            files.write_at(self._descriptor, data, self.offsets[key] + at)

    def close(self) -> None:
        """Give the descriptor back. A later write opens the file again."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with files.writing(self.file.path):
                os.close(descriptor)


class Slot(NamedTuple):
    """Room for one piece in a shard."""

    name: str
    role: str
    box: Box

    @property
    def key(self) -> str:
        spans = (f"{start}:{start + size}" for start, size in zip(*self.box, strict=True))
        return f"{self.name}/{self.role}[{','.join(spans)}]"


def slots_of(name: str, role: str, box: Box, dtype: str) -> list[Slot]:
    return [Slot(name, role, part) for part in boxes.cut(box, dtypes.itemsize(dtype))]


class ShardWriter:
    """One rank's file. `slots` gives the dtype of every piece that will be written; records go in at once."""

    def __init__(
        self, path: Path, save_id: str, slots: Mapping[Slot, str], records: Mapping[str, tuple[bytes, bytes | None]]
    ) -> None:
        record_slots = {
            name: slots_of(name, "record", Box.whole([len(data)]), "uint8") for name, (data, _) in records.items()
        }
        entries = {slot.key: (dtype, slot.box.sizes) for slot, dtype in slots.items()}
        entries |= {slot.key: ("uint8", slot.box.sizes) for parts in record_slots.values() for slot in parts}
        self._writer = SafetensorsWriter(path, entries, {"format": "dsbackend", "save": save_id})
        self.records: dict[str, Record] = {}
        try:
            for name, (data, pickled) in records.items():
                values = np.frombuffer(data, np.uint8)
                pieces = [self.write(slot, values[slot.box.slices()]) for slot in record_slots[name]]
                pickle_path = path.with_name(f"{name}-{save_id}.pt")
                self.records[name] = Record(
                    Array("uint8", (len(data),), pieces), _write_pickle(pickle_path, pickled) if pickled else None
                )
        finally:
            self.close()

    def write(self, slot: Slot, values: np.ndarray) -> Piece:
        data, key = dtypes.bytes_of(values), slot.key
        piece = Piece(slot.box, self._writer.file, self._writer.offsets[key], checksum(data))
        self._writer.write(key, data)
        return piece

    def close(self) -> None:
        self._writer.close()

    def finish(self) -> None:
        self.close()
        files.sync(self._writer.file.path)


def _write_pickle(path: Path, data: bytes) -> Array:
    with files.writing(path):
        path.write_bytes(data)
    files.sync(path)
    return Array("uint8", (len(data),), [Piece(Box.whole([len(data)]), File(path, len(data)), 0, checksum(data))])
