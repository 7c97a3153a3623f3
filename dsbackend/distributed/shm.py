"""The shared-memory transport, for CPU ranks of one machine. Over loopback TCP a message costs three times as much.

Each rank has a send buffer, which is a file in memory, and a pipe to each other rank. To send, it copies the tensor
into its buffer and writes a header to the pipe. The receiver reads from the sender's buffer when it waits, and answers
with an acknowledgement that frees the space. So a send never waits for its receiver, and no background thread competes
with the computation.
"""

import bisect
import ctypes
import mmap
import os
import select
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_SEND_BUFFER_BYTES = 64 << 30  # Address space only: pages exist once they are written.
# This much of a peer's send buffer is mapped, and read in place. The rest is copied out by the kernel, at a third of
# the speed, because mapped pages count towards the memory of both processes.
_MAPPED_BYTES = 32 << 20
_HEADER = struct.Struct("qqq")  # The tag, and the offset and length in the send buffer.
_ACK = -1  # In place of a tag.

Key = tuple[int, int, int]  # A message's peer and tag, and its number among those with these two.


class ReceivedView(NamedTuple):
    values: Tensor  # Only to be read, and only until `release`.
    release: Callable[[], None]


class ShmChannel:
    """One rank's end of the transport. A peer's messages with one tag match the calls of `expect` in order."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        self._timeout = timeout
        self._files = ExitStack()
        self._send_buffer_of: dict[int, int] = {}  # File descriptors, by peer.
        self._mapped_of: dict[int, Tensor] = {}
        self._pipe_to: dict[int, int] = {}
        self._pipe_from: dict[int, int] = {}
        self._num_expected: Counter[tuple[int, int]] = Counter()
        self._num_arrived: Counter[tuple[int, int]] = Counter()
        self._arrived: dict[Key, tuple[int, int]] = {}
        self._taken: list[tuple[int, int]] = []  # The ranges of the send buffer that are in use, in order.
        self._unread: dict[int, int] = {}  # By offset, how many acknowledgements are due.

    @classmethod
    def open(cls, group: dist.ProcessGroup, timeout: timedelta) -> "ShmChannel | None":
        """Every rank of the group calls it. None, on all of them, unless they can all reach one another's files."""
        channel = cls(group, timeout)
        endpoint = [0] * (3 + group.size())
        with ExitStack() as until_connected:
            with suppress(OSError, AttributeError):  # Not Linux, or a sandbox.
                endpoint = channel._create(group.size(), until_connected)
            endpoints = [torch.tensor(endpoint, device="cpu") for _ in range(group.size())]
            dist.all_gather(endpoints, endpoints[group.rank()].clone(), group)
            is_connected = torch.zeros(1, device="cpu", dtype=torch.int32)
            if endpoint[0] and all(other[0] == endpoint[0] for other in endpoints):
                with suppress(OSError):
                    channel._connect(group.rank(), [other.tolist() for other in endpoints])
                    is_connected += 1
            dist.all_reduce(is_connected, dist.ReduceOp.MIN, group)
        if not is_connected:
            channel.close()
        return channel if is_connected else None

    def send(self, tensor: Tensor, peers: Sequence[int], tag: int) -> None:
        """The tensor is copied, so the caller may reuse it at once."""
        _check_dense(tensor)
        for peer in self._peers:
            self._read_headers(peer)
        offset = self._take(tensor.nbytes)
        self._unread[offset] = len(peers)
        ctypes.memmove(self._address + offset, tensor.data_ptr(), tensor.nbytes)
        for peer in peers:
            self._notify(peer, tag, offset, tensor.nbytes)

    def expect(self, out: Tensor, peer: int, tag: int) -> Callable[[], None]:
        """Returns the function that blocks until the message is in `out`."""
        return partial(self._receive, out, self._next_message(peer, tag))

    def expect_in_place(self, spare: Tensor, peer: int, tag: int) -> Callable[[], ReceivedView]:
        """Like `expect`, but the result is a view of the sender's buffer if possible, and else a copy in `spare`."""
        return partial(self._receive_in_place, spare, self._next_message(peer, tag))

    def _next_message(self, peer: int, tag: int) -> Key:
        self._num_expected[peer, tag] += 1
        return peer, tag, self._num_expected[peer, tag]

    def _receive(self, out: Tensor, key: Key) -> None:
        peer = key[0]
        offset = self._await_message(key, out)
        self._copy(out, peer, offset)
        self._notify(peer, _ACK, offset, 0)

    def _receive_in_place(self, spare: Tensor, key: Key) -> ReceivedView:
        peer = key[0]
        offset = self._await_message(key, spare)
        if (end := offset + spare.nbytes) <= _MAPPED_BYTES:
            values = self._mapped_of[peer][offset:end].view(spare.dtype)
        else:
            values = self._copy(spare, peer, offset)
        return ReceivedView(values, partial(self._notify, peer, _ACK, offset, 0))

    def _await_message(self, key: Key, out: Tensor) -> int:
        _check_dense(out)
        while key not in self._arrived:
            self._await_header(key[0])
        offset, length = self._arrived.pop(key)
        if length != out.nbytes:
            raise RuntimeError(f"expected {out.nbytes} bytes, but {length} came")
        return offset

    def _copy(self, out: Tensor, peer: int, offset: int) -> Tensor:
        length = out.nbytes
        if done := max(min(length, _MAPPED_BYTES - offset), 0):
            ctypes.memmove(out.data_ptr(), self._mapped_of[peer].data_ptr() + offset, done)
        while done < length:
            rest = (ctypes.c_char * (length - done)).from_address(out.data_ptr() + done)
            done += os.preadv(self._send_buffer_of[peer], [rest], offset + done)
        return out

    def trim(self) -> None:
        """Return to the system the pages of the send buffer that lie past the last unread message."""
        for peer in self._peers:
            while self._read_headers(peer):
                pass
        with suppress(OSError):  # Some sandboxes lack it.
            self._mapping.madvise(mmap.MADV_REMOVE, self._taken[-1][1] if self._taken else 0)

    def close(self) -> None:
        """Ranks that wait for this one fail at once."""
        self._files.close()
        self._pipe_to.clear()
        self._pipe_from.clear()

    __del__ = close

    def _create(self, size: int, until_connected: ExitStack) -> list[int]:
        """Make this rank's files, and return what the others need to open them."""
        send_buffer = self._keep(os.memfd_create("dsbackend-send-buffer"))
        os.ftruncate(send_buffer, _SEND_BUFFER_BYTES)
        self._mapping = mmap.mmap(send_buffer, _SEND_BUFFER_BYTES)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        read_ends = [-1] * size
        for peer in self._peers:
            read_ends[peer], write_end = os.pipe()
            until_connected.callback(os.close, read_ends[peer])
            self._pipe_to[peer] = self._keep(write_end)
            os.set_blocking(write_end, False)
        # A process id means the same to two ranks only on one running kernel and in one namespace.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        return [1 + zlib.crc32(machine.encode()), os.getpid(), send_buffer, *read_ends]

    def _connect(self, rank: int, endpoints: list[list[int]]) -> None:
        for peer in self._peers:
            _, process, send_buffer, *read_ends = endpoints[peer]
            self._send_buffer_of[peer] = self._keep(os.open(f"/proc/{process}/fd/{send_buffer}", os.O_RDWR))
            mapped = mmap.mmap(self._send_buffer_of[peer], _MAPPED_BYTES)  # torch has no read-only tensors.
            self._mapped_of[peer] = torch.frombuffer(mapped, dtype=torch.uint8)
            pipe = os.open(f"/proc/{process}/fd/{read_ends[rank]}", os.O_RDONLY | os.O_NONBLOCK)
            self._pipe_from[peer] = self._keep(pipe)

    def _keep(self, descriptor: int) -> int:
        self._files.callback(os.close, descriptor)
        return descriptor

    def _take(self, length: int) -> int:
        """Reserve the lowest free range, which keeps the send buffer small and in the cache."""
        offset, length = 0, max(length, 1)
        for start, stop in self._taken:
            if start - offset >= length:
                break
            offset = stop
        if offset + length > _SEND_BUFFER_BYTES:
            raise RuntimeError(f"more than {_SEND_BUFFER_BYTES >> 30} GiB of messages are in flight")
        bisect.insort(self._taken, (offset, offset + -(-length // mmap.PAGESIZE) * mmap.PAGESIZE))
        return offset

    def _notify(self, peer: int, tag: int, offset: int, length: int) -> None:
        while True:
            try:
                os.write(self._pipe_to[peer], _HEADER.pack(tag, offset, length))
            except BlockingIOError:  # The peer may be just as stuck on its pipe to this rank.
                self._poll({self._pipe_to[peer]: select.POLLOUT, self._pipe_from[peer]: select.POLLIN})
                self._read_headers(peer)
                continue
            except (BrokenPipeError, KeyError):
                pass  # A rank that has gone shows when this one waits for it.
            return

    def _await_header(self, peer: int) -> None:
        if peer not in self._pipe_from:
            raise RuntimeError("the connection was closed after an earlier failure")
        self._poll({self._pipe_from[peer]: select.POLLIN})
        if not self._read_headers(peer):
            self.close()
            raise RuntimeError("connection closed by peer")

    def _poll(self, events: dict[int, int]) -> None:
        poller = select.poll()
        for descriptor, event in events.items():
            poller.register(descriptor, event)
        if not poller.poll(self._timeout / timedelta(milliseconds=1)):
            self.close()
            raise RuntimeError(f"timed out after {self._timeout.total_seconds():g} s")

    def _read_headers(self, peer: int) -> bool:
        try:
            headers = os.read(self._pipe_from[peer], 256 * _HEADER.size)
        except (BlockingIOError, KeyError):
            return False
        for tag, offset, length in _HEADER.iter_unpack(headers):
            if tag != _ACK:
                self._num_arrived[peer, tag] += 1
                self._arrived[peer, tag, self._num_arrived[peer, tag]] = (offset, length)
                continue
            self._unread[offset] -= 1
            if not self._unread[offset]:
                del self._unread[offset], self._taken[bisect.bisect_left(self._taken, (offset, 0))]
        return bool(headers)


def _check_dense(tensor: Tensor) -> None:
    """The copies work on addresses, where a mistake would corrupt memory."""
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() >= tensor.nbytes):
        raise ValueError("A message must be a contiguous host tensor that has storage.")
