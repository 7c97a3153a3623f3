"""A GPU's memory, acted out on the CPU as badly as CUDA may behave, so that a missing wait fails without a GPU.

Host and device tensors are told apart. New memory holds NaN. A copy poisons its target and runs only once it is
waited for. A wait on the device does nothing for the host: a download stays poisoned, and the host may not change the
source of an upload, until the host itself has waited.
"""

import threading
import weakref
from contextlib import contextmanager
from unittest import mock

import torch

from dsbackend.offload import memory as memory_module
from dsbackend.offload.memory import Memory


def _bytes(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


def _poison(tensor):
    _bytes(tensor).fill_(0xFF)  # NaN in every float type.
    return tensor


class DelayedCopy:
    def __init__(self, memory, out, tensor, is_upload):
        self.memory, self.out, self.is_upload = memory, out, is_upload
        self.source, self.values = tensor, None
        self.host_side = (tensor if is_upload else out).untyped_storage()._cdata
        self.is_ordered = False
        _poison(out)

    def run(self):
        """Read the source, as late as CUDA may, and let go of the device's tensor."""
        if self.is_ordered:
            return
        assert self.source.untyped_storage().nbytes() >= self.source.nbytes, "the source of a copy was freed"
        self.values, self.is_ordered = self.source.clone(), True
        if self.is_upload:
            self.out.copy_(self.values)
            self.out = None
        else:
            self.source = None

    def finish(self):
        self.run()
        if not self.is_upload:
            self.out.copy_(self.values)
        elif not torch.equal(_bytes(self.source), _bytes(self.values)):
            self.memory.faults.append("the host changed the source of an upload that it had not waited for")
        self.values = None

    def wait_on_device(self):
        with self.memory.lock:
            self.memory.order_up_to(self)

    def wait_on_host(self):
        with self.memory.lock:
            self.memory.order_up_to(self)
            # Whatever the compute stream had waited for before this copy started is done too.
            for copy in [copy for copy in self.memory.pending if copy in self.earlier or copy is self]:
                copy.finish()
                self.memory.pending.remove(copy)
            self.earlier = ()
        assert not self.memory.faults, self.memory.faults


class DelayedMemory(Memory):
    host_is_device = False

    def __init__(self, device):
        super().__init__(device)
        self.lock, self.pending, self.faults = threading.RLock(), [], []
        self.uploaded = self.downloaded = 0
        self._host_storages, self._device_storages = weakref.WeakSet(), weakref.WeakSet()
        self._peak = self.activation_bytes = 0  # A test sets the latter.

    def is_on_host(self, tensor):
        return tensor.untyped_storage() in self._host_storages

    def on_device(self, numel, dtype):
        tensor = _poison(super().on_device(numel, dtype))
        self._device_storages.add(tensor.untyped_storage())
        self._peak = max(self._peak, self.used())
        return tensor

    def used(self):
        """Only what the engine has allocated."""
        return sum(storage.nbytes() for storage in self._device_storages)

    def peak(self):
        return self._peak + self.activation_bytes

    def reset_peak(self):
        self._peak = self.used()

    def staging(self, nbytes, pinned):
        return self.on_host(nbytes, torch.uint8, pinned)

    def on_host(self, numel, dtype, pinned, is_lasting=False):
        tensor = _poison(super().on_host(numel, dtype, pinned))
        self._host_storages.add(tensor.untyped_storage())
        return tensor

    def refill(self, tensor):
        super().refill(tensor)
        _poison(tensor)
        self._peak = max(self._peak, self.used())

    def copy(self, out, tensor):
        is_upload = self.is_on_host(tensor)
        assert is_upload != self.is_on_host(out), "a copy must cross between host and device"
        assert (out.dtype, out.shape) == (tensor.dtype, tensor.shape), "a copy that casts would block the host"
        self.uploaded += tensor.nbytes * is_upload
        self.downloaded += tensor.nbytes * (not is_upload)
        with self.lock:
            host_side = (tensor if is_upload else out).untyped_storage()._cdata
            for other in [other for other in self.pending if other.host_side == host_side]:
                if other.is_upload != is_upload:
                    assert other.is_ordered, "two streams use one host buffer in no order"
                if other.is_ordered or not is_upload:
                    other.finish()
                    self.pending.remove(other)
            copy = DelayedCopy(self, out, tensor, is_upload)
            copy.earlier = {other for other in self.pending if other.is_ordered or other.is_upload == is_upload}
            self.pending.append(copy)
            for older in [other for other in self.pending if not other.is_upload][:-2]:
                older.run()  # As CudaMemory does, to free their sources.
        return copy

    def wait_for_copies(self):
        for copy in self.pending.copy():
            copy.wait_on_host()

    def order_up_to(self, copy):
        if copy in self.pending:
            for other in self.pending[: self.pending.index(copy) + 1]:
                if other.is_upload == copy.is_upload:
                    other.run()


@contextmanager
def delayed_memory():
    """Engines and checkpoints made within it use DelayedMemory on the CPU. A GPU stays as it is."""
    with mock.patch.dict(memory_module.MEMORY_BY_DEVICE_TYPE, cpu=DelayedMemory):
        yield
