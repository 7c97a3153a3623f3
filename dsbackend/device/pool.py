"""Idle buffers of a CPU rank, kept because fresh host memory costs a page fault per 4 KiB."""

from collections import defaultdict

import torch
from torch import Tensor

from dsbackend._torch_private import CAN_SWAP_STORAGE_MEMORY, swap_storage_memory

_Key = tuple[int, torch.dtype]


class Pool:
    """Idle flat tensors, by size and dtype. Without the `limit` in bytes, units of many sizes could fill memory."""

    def __init__(self) -> None:
        self.limit = self.nbytes = 0
        self._idle: dict[_Key, list[Tensor]] = defaultdict(list)
        self._emptied: dict[_Key, list[Tensor]] = defaultdict(list)  # Left by `fill`, and quicker than new tensors.

    def pop(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        if not (idle := self._idle[numel, dtype]):
            return None
        self.nbytes -= idle[-1].nbytes
        return idle.pop()

    def put(self, tensor: Tensor) -> None:
        if self._has_room_for(tensor):
            self.nbytes += tensor.nbytes
            self._idle[tensor.numel(), tensor.dtype].append(tensor)

    def fill(self, tensor: Tensor) -> bool:
        """Move an idle tensor's memory into this one's storage, which has none. False if there is no such memory."""
        source = self.pop(tensor.numel(), tensor.dtype) if CAN_SWAP_STORAGE_MEMORY else None
        if source is not None:
            swap_storage_memory(source, tensor)
            self._emptied[tensor.numel(), tensor.dtype].append(source)
        return source is not None

    def drain(self, tensor: Tensor) -> bool:
        """Keep the tensor's memory, and leave its storage without any. False if there is no room for it."""
        emptied = self._emptied[tensor.numel(), tensor.dtype]
        holder = emptied.pop() if emptied else None
        if not (CAN_SWAP_STORAGE_MEMORY and self._has_room_for(tensor)):
            return False
        if holder is None:
            with torch.inference_mode(False):
                holder = tensor.new_empty(0)
                swap_storage_memory(tensor, holder)
                holder.resize_(tensor.numel())
        else:
            swap_storage_memory(tensor, holder)
        self.put(holder)
        return True

    def clear(self) -> None:
        self._idle.clear()
        self._emptied.clear()
        self.nbytes = 0

    def _has_room_for(self, tensor: Tensor) -> bool:
        return 0 < tensor.nbytes <= self.limit - self.nbytes
