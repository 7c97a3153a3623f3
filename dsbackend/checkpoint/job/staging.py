"""Moving pieces between files and live tensors, through host memory where a tensor is on a device."""

import mmap
from math import prod

import numpy as np
import torch

from dsbackend.checkpoint.format import boxes, dtypes, manifest
from dsbackend.checkpoint.format.contents import Array, Checkpoint, File
from dsbackend.checkpoint.format.reader import Reader, check_member, locate
from dsbackend.checkpoint.format.tensors import as_numpy
from dsbackend.device.current import is_accelerator
from dsbackend.device.memory import Memory
from dsbackend.errors import OffloadError
from dsbackend.log import logger
from dsbackend.sharding.layout import Box, Shape


def copy_to_host(target: torch.Tensor, tensor: torch.Tensor) -> np.ndarray:
    """Returns a view of `target`."""
    if not tensor.is_cpu or torch.get_num_threads() > 1:
        return as_numpy(target.copy_(tensor))
    np.copyto(array := as_numpy(target), as_numpy(tensor))  # On one thread the C library's copy beats torch's.
    return array


class Staging:
    """Host memory for one piece on its way to or from a device. Copies through it block, so it is free after each."""

    def __init__(self) -> None:
        self._bytes: dict[bool, torch.Tensor] = {}

    def take(self, shape: Shape, dtype: torch.dtype, pinned: bool) -> torch.Tensor:
        if pinned not in self._bytes:
            self._bytes[pinned] = torch.empty(boxes.MAX_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return self._bytes[pinned][: prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def download(self, piece: torch.Tensor) -> np.ndarray:
        if not piece.is_cpu:
            piece = self.take(tuple(piece.shape), piece.dtype, pinned=is_accelerator(piece.device)).copy_(piece)
        return as_numpy(piece)


class SnapshotMemory:
    """Host memory that is kept from one background save to the next, because touching new pages is the slow part."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.release()

    def release(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve(self, nbytes: int) -> None:
        if nbytes > len(self._bytes):
            self.release()  # First, so that the two are not held at once.
            self._bytes = self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> torch.Tensor:
        if not self._memory.host_is_device:  # A copy into pageable memory runs at a fraction of the link's speed.
            try:
                return self._memory.on_host(nbytes, torch.uint8, pinned=True, is_lasting=True)
            except OffloadError:
                logger.warning(f"Cannot pin {nbytes:,} bytes for background saves, so each stalls training for longer.")
        pageable = self._memory.on_host(nbytes, torch.uint8, pinned=False)
        with torch.inference_mode(False):
            pageable[:: mmap.PAGESIZE] = 0
        return pageable

    def tensors(self, wanted: list[tuple[Shape, str]]) -> list[torch.Tensor]:
        """A tensor of each shape and dtype."""
        sizes = [boxes.aligned(prod(shape) * dtypes.itemsize(dtype)) for shape, dtype in wanted]
        self.reserve(sum(sizes))
        blocks = zip(self._bytes[: sum(sizes)].split(sizes), wanted, strict=True)
        return [block.view(getattr(torch, dtype))[: prod(shape)].view(shape) for block, (shape, dtype) in blocks]


class TensorReader:
    """First `check` everything that will be read, so that a bad file is found before any state has changed."""

    def __init__(self, checkpoint: Checkpoint, data_rank: int, data_size: int) -> None:
        self._reader = Reader(check_members=False)
        self._staging = Staging()
        # DeepSpeed's checksums cover whole storages, and every rank reads from most. So the ranks divide them.
        self._own_members = [] if checkpoint.format == manifest.FORMAT else checkpoint.files()[data_rank::data_size]

    def check(self, wanted: list[tuple[Array, Box, str]], cache_bytes: int) -> None:
        """Up to `cache_bytes` of what is checked stay in host memory, and only the rest is read again."""
        pieces = {
            id(piece): (array, piece, what) for array, box, what in wanted for piece, _ in locate(array, box, what)
        }
        self._reader.check_files(piece.source for _, piece, _ in pieces.values() if isinstance(piece.source, File))
        for file in self._own_members:
            check_member(file)
        self._reader.check_pieces([entry for entry in pieces.values() if entry[1].checksum], cache_bytes)

    def close(self) -> None:
        self._reader.close()

    def read(self, array: Array, what: str, dtype: str | None = None) -> torch.Tensor:
        """A full array, on the host."""
        values = torch.empty(array.shape, dtype=getattr(torch, dtype or array.dtype), device="cpu")
        self.read_into(values, array, Box.full(array.shape), what)
        return values

    def read_into(self, target: torch.Tensor, array: Array, box: Box, what: str) -> None:
        target = target.detach()
        if target.is_cpu and target.dtype == getattr(torch, array.dtype):
            self._reader.read(array, what, box, as_numpy(target))
            return
        for part in boxes.cut(box, dtypes.itemsize(array.dtype)):
            staged = self._staging.take(part.sizes, getattr(torch, array.dtype), pinned=is_accelerator(target.device))
            self._reader.read(array, what, part, as_numpy(staged))
            target[part.slices(box)].copy_(staged)
