"""One torch.save file, seen as a zip of storages that are read and written in place.

Going through torch would hold a whole file in memory, and a rank's file is far larger than any one tensor.
"""

import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dsbackend.checkpoint.format import dtypes, lfs, pickles
from dsbackend.checkpoint.format.contents import Array, File, ZipMember
from dsbackend.checkpoint.format.reader import check_member, crc32
from dsbackend.checkpoint.format.storage import RangeWriter, on_local_disk
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box, Shape, boxes_of_range

_STORAGE = re.compile(r"[^/]*/data/(\d+)")
# Sizes of the zip format's fixed headers, and where their checksums and the lengths of their further fields lie.
_LOCAL_HEADER_SIZE, _LOCAL_CRC_AT, _LOCAL_LENGTHS_AT = 30, 14, 26
_DIRECTORY_ENTRY_SIZE, _DIRECTORY_CRC_AT, _DIRECTORY_LENGTHS_AT = 46, 16, 28
# With this flag a member's checksum is in a descriptor after its data, and not in its local header.
_HAS_DESCRIPTOR, _DESCRIPTOR_CRC_AT = 0x08, 4
# A tensor that repeats its elements, as `expand` makes it, is copied into memory.
_MAX_EXPANDED_BYTES = 1 << 30
_SMALL_STORAGE_BYTES = 1 << 16


class Stored(NamedTuple):
    """A tensor in a file. `tensor` is mapped, so touching its values costs resident memory."""

    tensor: torch.Tensor
    source: File | bytes
    offset: int

    @property
    def dtype(self) -> str:
        return dtypes.dtype_name(self.tensor.dtype, str(getattr(self.source, "path", "a tensor")))

    def array(self) -> Array:
        array = Array(self.dtype, tuple(self.tensor.shape))
        array.add(Box.full(array.shape), self.source, self.offset)
        return array


class Run(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor lie in `flat`, from element `at` on."""

    start: int
    stop: int
    flat: Stored
    at: int


def array_of_runs(shape: Shape, runs: Iterable[Run], dtype: str) -> Array:
    array = Array(dtype, tuple(shape))
    for run in runs:
        offset = run.flat.offset + run.at * dtypes.itemsize(dtype)
        for box in boxes_of_range(shape, run.start, run.stop):
            offset = array.add(box, run.flat.source, offset)
    return array


class Archive:
    def __init__(self, path: Path, trust: bool) -> None:
        self.path = path
        if not path.is_file():
            raise CheckpointError(
                f"The checkpoint is missing {path}. If nodes saved to their own disks, copy their files into one "
                "folder."
            )
        status = path.stat()
        members = _members(path)
        self._file = File(path, status.st_size, mtime_ns=status.st_mtime_ns)
        for name, member in members.items():
            if name.endswith("/data.pkl"):
                check_member(self._file._replace(member=member))
        addresses = []

        def note(storage: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
            if storage.nbytes():
                addresses.append(storage.data_ptr())
            return storage

        with on_local_disk(path) as local:
            self.content = pickles.load(local, path, trust=trust, inert=True, mmap=True, map_location=note)
        # The storages are slices of one mapping of the file, so they lie in memory in the file's order.
        stored = sorted(member for name, member in members.items() if _STORAGE.fullmatch(name) and member.size)
        base = min(addresses) - stored[0].offset if addresses else 0
        self._files = {base + member.offset: self._file._replace(member=member) for member in stored}

    def __getitem__(self, key: str) -> Any:
        if not isinstance(self.content, dict) or key not in self.content:
            raise CheckpointError(f"{self.path} has no {key!r}, so it is not what DeepSpeed writes under that name.")
        return self.content[key]

    def get(self, key: str) -> Any:
        return self.content.get(key)

    def find(self, tensor: torch.Tensor) -> Stored:
        tensor = tensor.detach()
        file = self._files.get(tensor.untyped_storage().data_ptr()) if tensor.numel() else None
        if file is None or file.member is None or not tensor.is_contiguous():
            if tensor.nbytes > self._file.size + _MAX_EXPANDED_BYTES:
                raise CheckpointError(
                    f"{self.path} describes a tensor of the shape {list(tensor.shape)}, which is far more than it "
                    "holds. Use another checkpoint."
                )
            if file is not None:
                check_member(file)
            return Stored(tensor, tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes(), 0)
        return Stored(tensor, file, file.member.offset + int(tensor.storage_offset()) * tensor.element_size())

    def check_small_storages(self) -> None:
        """Step counts and the like are read through the mapping, where no reader would check them."""
        for file in self._files.values():
            if file.member and file.member.size <= _SMALL_STORAGE_BYTES:
                check_member(file)


class ArchiveWriter:
    """A torch.save file whose large tensors are left as zeros, to be filled in afterwards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._placeholders: dict[int, torch.Tensor] = {}
        self._offsets: dict[int, int] = {}
        self._writer = RangeWriter(path)
        # By a storage's offset, the size and checksum of what was written from its start without a gap.
        self._in_order: dict[int, tuple[int, int]] = {}

    def tensor(self, shape: Shape, dtype: str) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")  # Untouched, it takes no memory.
        self._placeholders[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def save(self, content: Any) -> None:
        try:
            with torch.serialization.skip_data():
                storages = pickles.save(content, self.path)
        except RuntimeError as error:
            raise CheckpointError(f"Cannot write {self.path}: {error}") from error
        members = {int(m[1]): member for name, member in _members(self.path).items() if (m := _STORAGE.fullmatch(name))}
        if [storage.nbytes() for storage in storages] != [members[number].size for number in sorted(members)]:
            raise CheckpointError("Cannot export client or scheduler state with sparse or quantized tensors in it.")
        for number, storage in enumerate(storages):
            if storage.data_ptr() in self._placeholders:
                self._offsets[storage.data_ptr()] = members[number].offset
            else:
                self._write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data, members[number].offset, 0)

    def fill(self, placeholder: torch.Tensor, at: int, values: np.ndarray) -> None:
        if values.size:
            start = self._offsets[placeholder.untyped_storage().data_ptr()]
            self._write(dtypes.bytes_of(values), start, at * placeholder.element_size())

    def finish(self) -> None:
        """Put the checksums of what was filled in into the zip's directory."""
        file = File(self.path, 0)
        members = _members(self.path)
        with zipfile.ZipFile(self.path) as archive, self.path.open("r+b") as stream:
            position = archive.start_dir
            for entry in archive.infolist():
                member = members[entry.filename]
                size, known = self._in_order.get(member.offset, (0, 0))
                crc = struct.pack("<I", known if size == member.size else crc32(file, member.offset, member.size))
                os.pwrite(stream.fileno(), crc, position + _DIRECTORY_CRC_AT)
                if entry.flag_bits & _HAS_DESCRIPTOR:
                    os.pwrite(stream.fileno(), crc, member.offset + member.size + _DESCRIPTOR_CRC_AT)
                else:
                    os.pwrite(stream.fileno(), crc, entry.header_offset + _LOCAL_CRC_AT)
                lengths = struct.unpack("<3H", os.pread(stream.fileno(), 6, position + _DIRECTORY_LENGTHS_AT))
                position += _DIRECTORY_ENTRY_SIZE + sum(lengths)

    def _write(self, data: memoryview, start: int, at: int) -> None:
        size, crc = self._in_order.get(start, (0, 0))
        self._in_order[start] = (size + len(data), zlib.crc32(data, crc)) if at == size else (-1, 0)
        with closing(self._writer):  # An export has more files than a process may keep open.
            self._writer.write(data, start + at)


def _members(path: Path) -> dict[str, ZipMember]:
    try:
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            members = {}
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise CheckpointError(f"{path} was compressed after torch.save wrote it. Use the original.")
                stream.seek(entry.header_offset + _LOCAL_LENGTHS_AT)
                lengths = struct.unpack("<2H", stream.read(4))
                offset = entry.header_offset + _LOCAL_HEADER_SIZE + sum(lengths)
                members[entry.filename] = ZipMember(offset, entry.file_size, entry.CRC)
            return members
    except (zipfile.BadZipFile, struct.error, OSError, ValueError, NotImplementedError) as error:
        lfs.refuse_pointer(path)
        raise CheckpointError(
            f"{path} is cut short, damaged, or not a file of torch.save: {error}. Restore it from a copy."
        ) from error
