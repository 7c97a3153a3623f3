"""The one way in which the library talks to other ranks.

The rule for every tensor that is handed to an operation: until its `Work` has been waited for, nobody reads the
outputs, changes the inputs, or frees either. All ranks start their operations in one order.
"""

import json
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend.distributed import backends
from dsbackend.distributed.failure import explain, explained
from dsbackend.distributed.host import host_group, is_on_host
from dsbackend.errors import CommunicationError, UsageError

# Each is called after every transfer with (operation, bytes, ranks in the group, seconds from start to end).
listeners: list[Callable[[str, int, int, float], None]] = []

_VOTE_TAG = 1 << 24
_NOTE_TAG = 1 << 23
_NOTE_BYTES = 2048  # A longer note sends its rest in a second message.
_UNUSED_TAG = _NOTE_TAG - 1

_Note = tuple[bytearray, int]  # Some bytes, and the rank in the group that they go to or come from.


class Work:
    """An operation in flight. `label` says what it moves, for the message if it fails."""

    def __init__(
        self, operation: str, label: str, tensor: Tensor, size: int, start: Callable[[], backends.Wait]
    ) -> None:
        self._operation, self._label, self._tensor, self._size = operation, label, tensor, size
        self._began = time.perf_counter()
        self._finish: backends.Wait | None = self._attempt(start)

    def wait(self) -> None:
        """From here on, this thread's stream sees the result and the buffers are the caller's again."""
        finish, self._finish = self._finish, None
        if finish is None:
            return
        self._attempt(finish)
        if listeners:
            if self._tensor.is_cuda:
                torch.cuda.current_stream().synchronize()
            for listener in listeners:
                listener(self._operation, self._tensor.nbytes, self._size, time.perf_counter() - self._began)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            if _is_device_error(error):
                raise
            raise explain(f"the {self._operation} of {self._label}", error) from error


class Group:
    """Some ranks, and the operations among them. Ranks are numbered within the group.

    `tag` tells operations apart on gloo, so that ranks that have diverged time out and never mix data.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        """Without a process group it is this rank alone."""
        self._process_group, self.device = process_group, device
        self.global_ranks = dist.get_process_group_ranks(process_group) if process_group else [dist.get_rank()]
        self.rank = process_group.rank() if process_group else 0
        self.size = len(self.global_ranks)
        self.host = host_group()  # Gloo, over all ranks of the job.
        self._backend = backends.pick_backend(process_group, device) if process_group else backends.SingleRank()

    @property
    def process_group(self) -> dist.ProcessGroup:
        # Never None, which torch.distributed would take for all ranks.
        if self._process_group is None:
            raise UsageError("This job has no such group. Ask after `initialize`, with a degree above 1 in the config.")
        return self._process_group

    @classmethod
    def world(cls, device: torch.device) -> "Group":
        """All ranks. Every rank makes this one before any other."""
        return cls(dist.distributed_c10d._get_default_group(), device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def connect(self) -> None:
        """Run each kind of collective once, on a few numbers. Every rank of the group calls it, at start-up.

        NCCL makes a communicator in a group's first call, which hangs unless all ranks take part, as they do not in a
        send. It also allocates buffers at each algorithm's first use, which fails once torch's cache fills the device.
        """
        full, shard = torch.zeros(self.size, device=self.device), torch.zeros(1, device=self.device)
        label = "the numbers that open a group's connections"
        self.all_reduce(shard, label).wait()
        self.all_gather(full, shard, label).wait()
        self.reduce_scatter(shard, full, label).wait()

    def all_gather(self, full: Tensor, shard: Tensor, label: str, tag: int = 0) -> Work:
        """Fill the flat `full` with every rank's `shard`, which may be this rank's part of it."""
        return Work("all_gather", label, full, self.size, lambda: self._backend.all_gather(full, shard, tag))

    def reduce_scatter(self, shard: Tensor, full: Tensor, label: str, scale: float = 1.0, tag: int = 0) -> Work:
        """Set `shard` to this rank's part of `scale` times the sum of the flat `full`, whose contents are lost."""
        return Work(
            "reduce_scatter", label, full, self.size, lambda: self._backend.reduce_scatter(shard, full, scale, tag)
        )

    def all_reduce(self, tensor: Tensor, label: str, scale: float = 1.0, tag: int = 0) -> Work:
        """Set the contiguous `tensor` to `scale` times its sum over the ranks."""
        return Work("all_reduce", label, tensor, self.size, lambda: self._backend.all_reduce(tensor, scale, tag))

    def broadcast(self, tensor: Tensor, label: str, source: int = 0) -> Work:
        return Work("broadcast", label, tensor, self.size, lambda: self._backend.broadcast(tensor, source))

    def all_to_all(
        self,
        out: Tensor,
        tensor: Tensor,
        label: str,
        out_sizes: list[int] | None = None,
        sizes: list[int] | None = None,
    ) -> Work:
        """Send `sizes[r]` rows of `tensor` to rank r and receive `out_sizes[r]` from it; equal parts by default."""
        return Work(
            "all_to_all", label, tensor, self.size, lambda: self._backend.all_to_all(out, tensor, out_sizes, sizes)
        )

    def send_and_receive(
        self, sends: Sequence[backends.Message], receives: Sequence[backends.Message], label: str, tag: int = 0
    ) -> Work:
        """Post (tensor, peer) messages together. NCCL ignores tags: a pair's messages match in the order posted."""
        operation, tensor = ("send", sends[0][0]) if sends else ("receive", receives[0][0])
        return Work(operation, label, tensor, self.size, lambda: self._backend.send_and_receive(sends, receives, tag))

    def all_reduce_flags(self, bits: int, num_bits: int, label: str) -> int:
        """The bitwise OR of all ranks' `bits`. It runs on the host in log2(size) rounds and waits for no device."""
        num_bytes = num_bits // 8 + 1
        for shift in range((self.size - 1).bit_length()):
            ours, theirs = bytearray(bits.to_bytes(num_bytes, "little")), bytearray(num_bytes)
            self._pass_on(ours, theirs, 1 << shift, label)
            bits |= int.from_bytes(theirs, "little")
        return bits

    def all_reduce_flags_if_same(self, call: str, bits: int, num_bits: int, label: str) -> int | None:
        """A vote that also checks where the ranks are. None, on all of them, unless all pass the same `call`."""
        key = zlib.crc32(call.encode())
        header = key << 32 | ~key % (1 << 32)  # Under OR, a key and its complement overlap unless all keys are equal.
        headers, result = divmod(self.all_reduce_flags(header << num_bits | bits, 64 + num_bits, label), 1 << num_bits)
        return result if headers == header else None

    def agree(self, call: str, bits: int, num_bits: int, advice: str = "") -> int:
        """A vote that raises, on all ranks, unless all of them are making this call."""
        result = self.all_reduce_flags_if_same(call, bits, num_bits, f"{call}, which every rank must call")
        if result is None:
            rank = self.global_ranks[self.rank]
            raise CommunicationError(
                f"The ranks have diverged: rank {rank} is in {call}, and another is not. {advice}".strip()
            )
        return result

    def checked_barrier(self, call: str, advice: str = "") -> None:
        """Check on the host that all ranks are making this call. NCCL would pair it with whatever they do instead."""
        self.agree(call, 0, 0, advice)

    def all_gather_json(self, value: Any, label: str) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold. It runs on the host; for set-up, not for steps."""
        known = {str(self.rank): value}
        for shift in range((self.size - 1).bit_length()):
            ours, length = bytearray(json.dumps(known).encode()), bytearray(8)
            self._pass_on(bytearray(len(ours).to_bytes(8, "little")), length, 1 << shift, label, tag=1)
            theirs = bytearray(int.from_bytes(length, "little"))
            self._pass_on(ours, theirs, 1 << shift, label, tag=2)
            known |= json.loads(theirs)
        return [known.get(str(rank)) for rank in range(self.size)]

    def send_metadata(self, text: bytes, peer: int, label: str, channel: int = 0) -> backends.Wait:
        """Start sending a few bytes on the host. Those of one channel arrive in order."""
        data = bytearray(len(text).to_bytes(8, "little") + text.ljust(_NOTE_BYTES - 8))
        parts = filter(None, (data[:_NOTE_BYTES], data[_NOTE_BYTES:]))
        tag = _NOTE_TAG + 2 * channel
        waits = [self._post([(part, peer)], [], tag + number, label) for number, part in enumerate(parts)]
        return lambda: [wait() for wait in waits]

    def expect_metadata(self, peer: int, label: str, channel: int = 0) -> Callable[[], bytes]:
        """Post the receive of a note. Call the functions that are returned in order: each waits for its text."""
        data, tag = bytearray(_NOTE_BYTES), _NOTE_TAG + 2 * channel
        wait = self._post([], [(data, peer)], tag, label)

        def read() -> bytes:
            wait()
            length = int.from_bytes(data[:8], "little")
            if rest := bytearray(max(8 + length - _NOTE_BYTES, 0)):
                self._post([], [(rest, peer)], tag + 1, label)()
            return bytes(data[8 : 8 + length] + rest)

        return read

    def abort(self) -> None:
        """Close this group's gloo connections for good, so that ranks that wait for this one fail at once."""
        backends.close_shm_channels()
        if self.size > 1 and is_on_host(self.process_group):
            _close_connections(self.process_group)
        if self.host.size() > 1:
            _close_connections(self.host)

    def _post(self, sends: Sequence[_Note], receives: Sequence[_Note], tag: int, label: str) -> backends.Wait:
        with explained(label):
            wait = backends.post(self.host, self._on_host(sends), self._on_host(receives), tag)
        return explained(label)(wait)

    def _on_host(self, notes: Sequence[_Note]) -> list[backends.Message]:
        return [(torch.frombuffer(data, dtype=torch.uint8), self.global_ranks[peer]) for data, peer in notes]

    def _pass_on(self, ours: bytearray, theirs: bytearray, distance: int, label: str, tag: int = 0) -> None:
        """Send to the rank `distance` ahead, and receive from the one as far behind."""
        ahead, behind = ((self.rank + step) % self.size for step in (distance, -distance))
        # A message of the wrong length aborts the process, so the length is part of the tag.
        sent_tag, received_tag = (_VOTE_TAG + tag + 4 * (len(data) % _VOTE_TAG) for data in (ours, theirs))
        with explained(label):
            received = backends.post(self.host, [], self._on_host([(theirs, behind)]), received_tag)
            sent = backends.post(self.host, self._on_host([(ours, ahead)]), [], sent_tag)
            received()
            sent()


def job_timeout() -> timedelta:
    """The timeout of torch's default group. Every group that the library makes has the same."""
    return backends.timeout_of(dist.distributed_c10d._get_default_group())


def _is_device_error(error: RuntimeError) -> bool:
    """A kernel's failure surfaces at some later call, which may be a collective. No other rank is to blame for it."""
    accelerator_error = getattr(torch, "AcceleratorError", ())  # Before torch 2.8 only the text tells.
    return isinstance(error, (torch.OutOfMemoryError, accelerator_error)) or str(error).startswith("CUDA error")


def _close_connections(group: dist.ProcessGroup) -> None:
    """Gloo has no call for this, but closes all of a group's connections when a wait times out.

    A receive from a rank that is not connected yet would first wait for that rank, for five times the job's timeout.
    """
    for peer in backends.connected_peers(group):  # Some may have gone, and their receives fail sooner.
        with suppress(RuntimeError):
            group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
