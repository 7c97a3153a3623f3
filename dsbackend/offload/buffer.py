"""A flat tensor that may be offloaded. The code that uses it is the same for the device, the host and the disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch
from torch import Tensor

from dsbackend.device.memory import Copy, Memory
from dsbackend.device.targets import DEVICE, OffloadTarget, Tier
from dsbackend.offload.disk import BLOCK, Extent


class Buffer:
    """The contents can be reached in two ways, each with a prefetch that starts the slow part early.

    `opened` gives them where they can be computed on in place: the device for a device buffer, else the host.
    `to_device` and `store` move them to the device and back, and do not block the host unless they come from disk.
    """

    def __init__(
        self, memory: Memory, numel: int, dtype: torch.dtype, target: OffloadTarget, tensor: Tensor | None = None
    ):
        """The contents are undefined, unless `tensor`, which the buffer then uses in place, is given."""
        self.memory = memory
        self.numel = numel
        self.dtype = dtype
        self.target = memory.resolve(target)
        self.tensor = tensor  # The contents. For the disk, only while they are being read or are open.
        self.is_offloaded = False  # Whether it belongs on the device, and is on the host for a while.
        self.pending_update: Callable[[], None] | None = None  # Its wait. See Note [Updates in the background].
        self._copy: Copy | None = None  # The last copy between `tensor` and the device.
        self._upload: Tensor | None = None  # Its target, if it is a prefetch.
        self._extent: Extent | None = None
        self._block: Tensor | None = None  # The whole disk blocks in which `tensor` lies.
        self._read: Future[None] | None = None
        if self.target.folder is not None:
            self._extent = Extent(self.target.folder, numel * dtype.itemsize)
        elif tensor is None and self.on_device:
            self.tensor = memory.on_device(numel, dtype)
        elif tensor is None:
            self.tensor = memory.on_host(numel, dtype, target.pinned, is_lasting=True)

    @classmethod
    def around(cls, tensor: Tensor, memory: Memory) -> "Buffer":
        return cls(memory, tensor.numel(), tensor.dtype, DEVICE, tensor)

    @classmethod
    def zeros(cls, memory: Memory, numel: int, dtype: torch.dtype, target: OffloadTarget) -> "Buffer":
        buffer = cls(memory, numel, dtype, target)
        if buffer.tensor is not None:  # A new extent reads as zeros.
            buffer.tensor.zero_()
        return buffer

    @property
    def on_device(self) -> bool:
        return self.target.tier is Tier.DEVICE

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def prefetch(self) -> None:
        """Start reading from disk."""
        if self._extent and self.tensor is None:
            self._read = self._extent.read(self._new_block(self._extent))

    @contextmanager
    def opened(self, *, read: bool = True, write: bool = False) -> Iterator[Tensor]:
        """The contents, valid until the context ends. Without `read` they are undefined, and all must be written."""
        self.wait()
        try:
            yield self._in_memory(read)
            if write and self._extent and self._block is not None:
                self._extent.write(self._block)
        finally:
            self._leave_memory()

    def wait(self) -> None:
        """Block until neither an update nor a copy to or from the device is under way."""
        self.wait_for_update()
        self._drop_upload()
        if self._copy:
            self._copy.wait_on_host()
            self._copy = None

    def wait_for_update(self) -> None:
        if self.pending_update:
            self.pending_update()

    def prefetch_to_device(self) -> None:
        if self._extent:
            self.prefetch()
        elif not self.on_device and self._upload is None and not self.pending_update:
            self._start_upload()

    def to_device(self) -> Tensor:
        """The contents on the device: the buffer's own tensor if it lives there, else a copy."""
        if self.on_device or self.memory.host_is_device:
            tensor = self._in_memory(read=True)
        else:
            tensor = self._start_upload() if self._upload is None else self._upload
            self._drop_upload()
        self._leave_memory()
        return tensor

    def read_into(self, out: Tensor, part: slice) -> None:
        """Copy a range of the contents into a device tensor. Only that range leaves the host or the disk."""
        if self._extent:
            start = part.start * self.dtype.itemsize
            skipped = start % BLOCK
            block = self._aligned_bytes(-(-(skipped + out.nbytes) // BLOCK) * BLOCK)
            self._extent.read(block, start - skipped).result()
            self.memory.copy(out, block[skipped : skipped + out.nbytes].view(self.dtype)).wait_on_device()
        elif self.on_device:
            out.copy_(self._in_memory(read=True)[part])
        else:
            self._drop_upload()
            self._copy = self.memory.copy(out, self._in_memory(read=True)[part])
            self._copy.wait_on_device()

    def store(self, tensor: Tensor) -> None:
        """Replace the contents by a device tensor's, cast to the buffer's dtype. `tensor` may then only be dropped."""
        if self.on_device or self.memory.host_is_device:
            with self.opened(read=False, write=True) as contents:
                if contents is not tensor:
                    contents.copy_(tensor)
            return
        self._drop_upload()
        self._copy = self.memory.copy(self._in_memory(read=False), tensor.to(self.dtype))
        if self._extent and self._block is not None:
            self._extent.write(self._block, self._copy.wait_on_host)
        self._leave_memory()

    def copy_from(self, tensor: Tensor) -> None:
        """Like `store`, for a tensor that will be changed or resized. Later device work waits for the copy."""
        self.store(tensor)
        self._drop_upload()

    def moved(self, target: OffloadTarget) -> "Buffer":
        """A new buffer with these contents."""
        other = Buffer(self.memory, self.numel, self.dtype, target)
        if self.on_device or other.on_device:
            other.copy_from(self.to_device())
        else:
            with self.opened() as contents, other.opened(read=False, write=True) as copied:
                copied.copy_(contents)
        return other

    def offload(self, pinned: bool) -> None:
        """Move a device buffer to the host until `reload`. Views of `tensor` must be made anew after both."""
        if self.on_device and not self.memory.host_is_device:
            contents = self.to_device()
            self.tensor = self.memory.on_host(self.numel, self.dtype, pinned)
            self.target = OffloadTarget(Tier.HOST, pinned)
            self.is_offloaded = True
            self.copy_from(contents)

    def reload(self) -> None:
        if self.is_offloaded:
            self.tensor = self.to_device()
            self.target = DEVICE
            self.is_offloaded = False
            self._copy = None

    def _start_upload(self) -> Tensor:
        self._drop_upload()
        self._upload = self.memory.on_device(self.numel, self.dtype)
        self._copy = self.memory.copy(self._upload, self._in_memory(read=True))
        return self._upload

    def _drop_upload(self) -> None:
        """Make later device work wait for the last copy, so that its device tensor may be used or freed."""
        if self._copy:
            self._copy.wait_on_device()
        self._upload = None

    def _in_memory(self, read: bool) -> Tensor:
        self.wait_for_update()
        if read:
            self.prefetch()
        elif self._extent and self.tensor is None:
            self._new_block(self._extent)
        if self._read:
            self._read.result()
            self._read = None
        assert self.tensor is not None
        return self.tensor

    def _leave_memory(self) -> None:
        if self._extent:
            self.tensor = self._block = None

    def _new_block(self, extent: Extent) -> Tensor:
        self._block = self._aligned_bytes(extent.nbytes)
        self.tensor = self._block.view(self.dtype)[: self.numel]
        return self._block

    def _aligned_bytes(self, nbytes: int) -> Tensor:
        raw = self.memory.staging(nbytes + BLOCK, self.target.pinned)
        start = -raw.data_ptr() % BLOCK
        return raw[start : start + nbytes]
