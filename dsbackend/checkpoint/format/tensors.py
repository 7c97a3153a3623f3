"""Between torch's tensors and the NumPy arrays that files are read into and written from."""

import copy
import mmap
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dsbackend.checkpoint.format import boxes, dtypes
from dsbackend.device.memory import Memory
from dsbackend.errors import OffloadError
from dsbackend.log import logger
from dsbackend.sharding.layout import Shape


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A writable view of a host tensor, with any strides.

    `Tensor.numpy` refuses bfloat16, and forbids resizing the storage ever after, which is how ZeRO frees memory.
    """
    dtype = dtypes.numpy_dtype(dtypes.dtype_name(tensor.dtype, "A tensor"))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "typestr": f"<u{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def copy_to_host(room: torch.Tensor, tensor: torch.Tensor) -> np.ndarray:
    """Returns a view of `room`."""
    if not tensor.is_cpu or torch.get_num_threads() > 1:
        return as_numpy(room.copy_(tensor))
    np.copyto(array := as_numpy(room), as_numpy(tensor))  # On one thread the C library's copy beats torch's.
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
            piece = self.take(tuple(piece.shape), piece.dtype, pinned=piece.is_cuda).copy_(piece)
        return as_numpy(piece)


class Snapshot:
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

    def carve(self, wanted: list[tuple[Shape, str]]) -> list[torch.Tensor]:
        """A tensor of each shape and dtype."""
        sizes = [-(-prod(shape) * dtypes.itemsize(dtype) // 64) * 64 for shape, dtype in wanted]
        self.reserve(sum(sizes))
        rooms = zip(self._bytes[: sum(sizes)].split(sizes), wanted, strict=True)
        return [room.view(getattr(torch, dtype))[: prod(shape)].view(shape) for room, (shape, dtype) in rooms]


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy nested tensors out of the flat buffers that they are views of, which torch.save would write whole.

    Tied tensors get a copy each, as in DeepSpeed.
    """
    if isinstance(item, torch.Tensor):
        return item.detach().to(device, copy=True)
    if isinstance(item, dict):
        clone = copy.copy(item)  # Keeps the class, and a state dict's metadata.
        clone.update((key, clone_tensors_for_torch_save(value, device)) for key, value in item.items())
        return clone
    if isinstance(item, list | tuple):
        clones = [clone_tensors_for_torch_save(value, device) for value in item]
        return clones if isinstance(item, list) else tuple(clones)
    return item
