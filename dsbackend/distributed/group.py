"""Collectives on tensors among a group of ranks. What ranks agree on the host is in control.py.

Note [Buffers in flight]: an operation runs beside the computation, on another stream or thread. So until its `Work` has
been waited for, nobody may read its outputs, change its inputs, or free either. NCCL matches operations by their order
alone, so all ranks must start them in the same order.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend._torch_private import default_process_group, timeout_of
from dsbackend.device.current import synchronize_current_stream
from dsbackend.device.memory import as_real
from dsbackend.distributed import backends
from dsbackend.distributed.failure import explain
from dsbackend.distributed.host import host_group
from dsbackend.distributed.waits import Waiting
from dsbackend.errors import UsageError

# Each is called after every transfer with (operation, bytes, ranks in the group, seconds from start to end).
listeners: list[Callable[[str, int, int, float], None]] = []

_ALONE = nullcontext()


class Work:
    """An operation in flight. `label` says what it moves, for the message if it fails."""

    def __init__(
        self, operation: str, label: str, tensor: Tensor, size: int, start: Callable[[], backends.Wait]
    ) -> None:
        self._operation = operation
        self._name = f"the {operation} of {label}"
        self._tensor = tensor
        self._size = size
        self._began = time.perf_counter()
        self._finish: backends.Wait | None = self._attempt(start)

    def wait(self) -> None:
        """Afterwards, this thread's stream sees the result and the caller may use the buffers again."""
        finish = self._finish
        self._finish = None
        if finish is None:
            return
        with Waiting(self._name) if self._size > 1 else _ALONE:
            self._attempt(finish)
        if listeners:
            synchronize_current_stream(self._tensor.device)
            for listener in listeners:
                listener(self._operation, self._tensor.nbytes, self._size, time.perf_counter() - self._began)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            if _is_device_error(error):
                raise
            raise explain(self._name, error) from error


class Group:
    """Some ranks, and the operations among them. Ranks are numbered within the group.

    `tag` tells operations apart on gloo, so that ranks that have diverged time out and never mix data.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        """Without a process group, the group has only this rank."""
        self._process_group = process_group
        self.device = device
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

    @property
    def matches_tags(self) -> bool:
        """Whether sends and receives pair up by their tags. NCCL's run one at a time, and pair up by their order."""
        return self._backend.matches_tags

    @property
    def uses_shared_memory(self) -> bool:
        """Then a receiver copies its message when it waits for it, so nothing travels beside the computation."""
        return self._process_group is not None and backends.has_shm_channel(self._process_group)

    @classmethod
    def world(cls, device: torch.device) -> "Group":
        """The group of all ranks. Every rank makes it before any other group."""
        return cls(default_process_group(), device)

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
        full, shard = as_real(full), as_real(shard)
        return Work("all_gather", label, full, self.size, lambda: self._backend.all_gather(full, shard, tag))

    def all_gather_uneven(self, full: Tensor, sizes: list[int], label: str, tag: int = 0) -> Work:
        """Complete the flat `full`, in which each rank has filled its own part. Rank r's has `sizes[r]` elements."""
        return Work("all_gather", label, full, self.size, lambda: self._backend.all_gather_uneven(full, sizes, tag))

    def reduce_scatter(self, shard: Tensor, full: Tensor, label: str, scale: float = 1.0, tag: int = 0) -> Work:
        """Set `shard` to this rank's part of `scale` times the sum of the flat `full`, whose contents are lost."""
        full, shard = as_real(full), as_real(shard)
        return Work(
            "reduce_scatter", label, full, self.size, lambda: self._backend.reduce_scatter(shard, full, scale, tag)
        )

    def all_reduce(self, tensor: Tensor, label: str, scale: float = 1.0, tag: int = 0) -> Work:
        """Set the contiguous `tensor` to `scale` times its sum over the ranks."""
        tensor = as_real(tensor)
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
        tag: int = 0,
    ) -> Work:
        """Send `sizes[r]` rows of `tensor` to rank r and receive `out_sizes[r]` from it; equal parts by default."""
        return Work(
            "all_to_all", label, tensor, self.size, lambda: self._backend.all_to_all(out, tensor, out_sizes, sizes, tag)
        )

    def send_and_receive(
        self, sends: Sequence[backends.Message], receives: Sequence[backends.Message], label: str, tag: int = 0
    ) -> Work:
        """Post (tensor, peer) messages together. NCCL ignores tags: a pair's messages match in the order posted."""
        operation, tensor = ("send", sends[0][0]) if sends else ("receive", receives[0][0])
        return Work(operation, label, tensor, self.size, lambda: self._backend.send_and_receive(sends, receives, tag))


def job_timeout() -> timedelta:
    """The timeout of torch's default group. Every group that the library makes has the same."""
    return timeout_of(default_process_group())


def _is_device_error(error: RuntimeError) -> bool:
    """A kernel's failure surfaces at some later call, which may be a collective. No other rank is to blame for it."""
    accelerator_error = getattr(torch, "AcceleratorError", ())  # Before torch 2.8 only the text tells.
    return isinstance(error, (torch.OutOfMemoryError, accelerator_error)) or str(error).startswith("CUDA error")
