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
import weakref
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
_queues: weakref.WeakKeyDictionary["GatherQueue", None] = weakref.WeakKeyDictionary()  # In one order on all ranks.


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
        self._awaits_meeting = False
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
        if self._of_all_ranks(needs_all, "the end of the optimizer's step"):
            self.start_all()
        elif self._replicas:
            self._awaits_meeting = True
            _queues[self] = None
            _watch_process_groups()
            atexit.unregister(_start_at_exit)
            atexit.register(_start_at_exit)  # Last, so that it runs before whatever ends the process group.

    def begin_forward(self) -> None:
        # One rank may evaluate while the others train, and only their forward has SyncBatchNorm's collectives.
        self._meet(_Arrival.FORWARD if torch.is_grad_enabled() else _Arrival.OTHER_USE)
        self._in_forward = True

    def before_barrier(self, group: dist.ProcessGroup) -> None:
        if self._awaits_meeting and threading.get_ident() == self._thread:
            replicas = self._replicas
            if replicas and set(replicas.global_ranks) <= set(dist.get_process_group_ranks(group)):
                self._meet(_Arrival.BARRIER)

    def start_through(self, bucket: Bucket) -> None:
        """Also start the next one, which then runs beside this bucket's forward."""
        self._start_next(self._buckets.index(bucket) + 2 if self._in_forward else len(self._buckets))

    def start_all(self) -> None:
        self._start_next(len(self._buckets))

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
        if not self._awaits_meeting:
            return
        arrivals = self._of_all_ranks(arrival, _FIRST_USE)
        self._awaits_meeting = arrivals == _Arrival.BARRIER
        if arrivals not in (_Arrival.BARRIER, _Arrival.FORWARD):
            self.start_all()

    def _of_all_ranks(self, flags: int, call: str) -> int:
        if (replicas := self._replicas) is None:
            return flags
        if runtime := self._buckets[0].runtime():
            call = runtime.qualified(call)
        return control.checked_all_reduce_flags(replicas, call, int(flags), len(_Arrival))


@cache
def _watch_process_groups() -> None:
    """The methods are wrapped, and not torch's functions, which user code may have imported by name."""
    barrier = dist.ProcessGroup.barrier
    shutdown = getattr(dist.ProcessGroup, "shutdown", None)  # `destroy_process_group` calls it since torch 2.7.

    @wraps(barrier)
    def meet_and_barrier(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        for queue in list(_queues):
            queue.before_barrier(group)
        return barrier(group, *args, **kwargs)

    dist.ProcessGroup.barrier = meet_and_barrier  # type: ignore[method-assign,assignment]
    if shutdown is None:
        return

    @wraps(shutdown)
    def meet_and_shut_down(group: dist.ProcessGroup) -> None:
        for queue in () if _has_crashed() else list(_queues):
            with suppress(CommunicationError):  # The other ranks may have gone.
                queue.before_barrier(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = meet_and_shut_down  # type: ignore[method-assign,assignment]


def _start_at_exit() -> None:
    for queue in () if _has_crashed() or not dist.is_initialized() else list(_queues):
        with suppress(CommunicationError):  # The other ranks may have gone.
            queue.start_all()


def _has_crashed() -> bool:
    """Then this rank must not wait for the others, who may be waiting for it elsewhere."""
    return hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception)
