"""The all-gathers that cannot start within `step`, because the host is still updating their shards.

They start on the main thread, in the order of the buckets, as the next forward comes to them. Other collectives must
fall between the same two of them on every rank. So the ranks meet on the host at their first use of a weight, and
unless all are entering the model's forward, all of the all-gathers start there. The rest start when that forward ends.

One rank may use the weights alone, as for a save. So the others come to that meeting too before they wait in a barrier,
destroy the process group or exit.
"""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import IntFlag, auto
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from dsbackend.device.streams import current_stream, ordered_on
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import CommunicationError
from dsbackend.zero.bucket import Bucket

# The report on a hang and the error after a timeout both name the call, so the way out is a part of its name.
_FIRST_USE = (
    "the first use of the weights after a step with overlap_host_update (before one rank uses them alone, let all "
    "enter deepspeed.zero.GatheredParameters(model.parameters()))"
)
# The queues that await their meeting, in one order on all ranks. They outlive an engine that the program drops, because
# another rank may still need this one's shards, and the ranks collect their garbage at different times.
_waiting: list["GatherQueue"] = []


class _Arrival(IntFlag):
    """What has brought a rank to the meeting."""

    FORWARD = auto()  # It needs one bucket after another.
    OTHER_USE = auto()
    BARRIER = auto()  # It needs none.


class GatherQueue:
    """`start` begins one bucket's all-gather. See Note [Updates in the background]."""

    def __init__(self, start: Callable[[Bucket], None]) -> None:
        self._start = start
        self._buckets: deque[Bucket] = deque()
        self._stream: torch.Stream | None = None  # The step's.
        self._thread = 0  # Likewise.
        self._meeting = ""  # Its name, which is fixed while all ranks still have the engine.
        self._in_forward = False

    def __contains__(self, bucket: Bucket) -> bool:
        return bucket in self._buckets

    def add(self, bucket: Bucket) -> None:
        self._buckets.append(bucket)
        self._stream = current_stream(bucket.memory.device)
        self._thread = threading.get_ident()
        self._in_forward = False

    def end_step(self, needs_all: bool) -> None:
        """Every rank calls it. If one cannot put off the all-gathers, none does."""
        if not self._buckets:
            return
        runtime = self._buckets[0].runtime()
        assert runtime is not None
        if self._of_all_ranks(needs_all, runtime.qualified("the end of the optimizer's step")):
            self.start_all()
        elif self._replicas:
            self._meeting = runtime.qualified(_FIRST_USE)
            _waiting.append(self)
            _watch_process_groups()
            atexit.unregister(_start_at_exit)
            atexit.register(_start_at_exit)  # Last, so that it runs before whatever ends the process group.

    def begin_forward(self) -> None:
        # One rank may evaluate while the others train, and only their forward has SyncBatchNorm's collectives.
        self._meet(_Arrival.FORWARD if torch.is_grad_enabled() else _Arrival.OTHER_USE)
        self._in_forward = True

    def is_within(self, group: dist.ProcessGroup) -> bool:
        """Whether this thread may hold the meeting, in a call that all of the group's ranks make."""
        replicas = self._replicas if threading.get_ident() == self._thread else None
        return replicas is not None and set(replicas.global_ranks) <= set(dist.get_process_group_ranks(group))

    def before_barrier(self) -> None:
        if self._buckets[0].runtime() is None:
            self.finish()  # The engine has been dropped, and this frees its buckets.
        else:
            self._meet(_Arrival.BARRIER)

    def start_through(self, bucket: Bucket) -> None:
        """Also start the next one, which then runs beside this bucket's forward."""
        self._start_next(self._buckets.index(bucket) + 2 if self._in_forward else len(self._buckets))

    def start_all(self) -> None:
        self._start_next(len(self._buckets))

    def finish(self) -> None:
        buckets = list(self._buckets)
        self.start_all()
        for bucket in buckets:
            bucket.wait_for_weights()

    @property
    def _replicas(self) -> Group | None:
        """The ranks of the all-gathers, unless this one needs no other."""
        sharding = self._buckets[0].sharding
        return sharding.replicas if sharding.state_parts > 1 else None

    def _start_next(self, count: int) -> None:
        self._meet(_Arrival.OTHER_USE)
        for _ in range(min(count, len(self._buckets))):
            assert self._stream is not None
            with ordered_on(self._stream):
                self._start(self._buckets[0])
            self._buckets.popleft()  # Only now, so that an interrupted wait can be repeated.

    def _meet(self, arrival: _Arrival) -> None:
        if self not in _waiting:
            return
        arrivals = self._of_all_ranks(arrival, self._meeting)
        if arrivals == _Arrival.BARRIER:
            return
        _waiting.remove(self)
        if arrivals != _Arrival.FORWARD:
            self.start_all()

    def _of_all_ranks(self, flags: int, call: str) -> int:
        if (replicas := self._replicas) is None:
            return flags
        return control.checked_all_reduce_flags(replicas, call, int(flags), len(_Arrival))


def finish_queued_gathers() -> None:
    """Every rank calls it. It frees the buckets of engines that have been dropped."""
    while _waiting:
        _waiting[0].finish()


@cache
def _watch_process_groups() -> None:
    """The methods are wrapped, and not torch's functions, which user code may have imported by name."""
    barrier = dist.ProcessGroup.barrier
    shutdown = getattr(dist.ProcessGroup, "shutdown", None)  # `destroy_process_group` calls it since torch 2.7.

    @wraps(barrier)
    def meet_and_barrier(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        for queue in list(_waiting):
            if queue.is_within(group):
                queue.before_barrier()
        return barrier(group, *args, **kwargs)

    dist.ProcessGroup.barrier = meet_and_barrier  # type: ignore[method-assign,assignment]
    if shutdown is None:
        return

    @wraps(shutdown)
    def meet_and_shut_down(group: dist.ProcessGroup) -> None:
        for queue in () if _has_crashed() else list(_waiting):
            with suppress(CommunicationError):  # The other ranks may have gone.
                if queue.is_within(group):
                    queue.finish()
        if group is dist.group.WORLD:
            _waiting.clear()  # No meeting can follow, and the program may make a new group.
        shutdown(group)

    dist.ProcessGroup.shutdown = meet_and_shut_down  # type: ignore[method-assign,assignment]


def _start_at_exit() -> None:
    for queue in () if _has_crashed() or not dist.is_initialized() else list(_waiting):
        with suppress(CommunicationError):  # The other ranks may have gone.
            queue.finish()


def _has_crashed() -> bool:
    """Then this rank must not wait for the others, who may be waiting for it elsewhere."""
    return hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception)
