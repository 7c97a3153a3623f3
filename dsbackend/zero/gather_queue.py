"""The all-gathers that cannot start within `step`, because the host is still updating their shards.

They start on the main thread, in the order of the buckets, as the next forward comes to them. Other collectives must
fall between the same two of them on every rank. So the ranks meet on the host at their first use of a weight, and
unless all are entering the model's forward, all of the all-gathers start there. The rest start when that forward ends.
"""

import atexit
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch

from dsbackend.device.streams import current_stream, ordered_on
from dsbackend.distributed import control
from dsbackend.errors import CommunicationError
from dsbackend.zero.bucket import Bucket

_ADVICE = (
    "With overlap_param_gather and offload_optimizer, the first use of the weights after a step needs every rank. "
    "Before one rank uses them alone, let all enter deepspeed.zero.GatheredParameters(model.parameters())."
)
_queues: weakref.WeakSet["GatherQueue"] = weakref.WeakSet()


class GatherQueue:
    """`start` begins one bucket's all-gather. See Note [Updates in the background]."""

    def __init__(self, start: Callable[[Bucket], None]) -> None:
        self._start = start
        self._buckets: deque[Bucket] = deque()
        self._stream: torch.Stream | None = None  # The step's.
        self._has_met = False
        self._in_forward = False

    def __contains__(self, bucket: Bucket) -> bool:
        return bucket in self._buckets

    def add(self, bucket: Bucket) -> None:
        if not self._buckets:
            self._stream = current_stream(bucket.memory.device)
            self._has_met = self._in_forward = False
            _queues.add(self)
            atexit.unregister(_start_at_exit)
            atexit.register(_start_at_exit)  # Last, so that it runs before whatever ends the process group.
        self._buckets.append(bucket)

    def end_step(self, needs_all: bool) -> None:
        """Every rank calls it. If one cannot put off the all-gathers, none does."""
        if self._buckets and self._any_rank(needs_all, "the end of the optimizer's step"):
            self._has_met = True
            self.start_all()

    def begin_forward(self) -> None:
        self._meet(needs_all=False)
        self._in_forward = True

    def start_through(self, bucket: Bucket) -> None:
        """Also start the next one, which then runs beside this bucket's forward."""
        self._start_next(self._buckets.index(bucket) + 2 if self._in_forward else len(self._buckets))

    def start_all(self) -> None:
        self._start_next(len(self._buckets))

    def _start_next(self, count: int) -> None:
        self._meet(needs_all=True)
        for _ in range(min(count, len(self._buckets))):
            assert self._stream is not None
            with ordered_on(self._stream):
                self._start(self._buckets[0])
            self._buckets.popleft()  # Only now, so that an interrupted wait can be repeated.

    def _meet(self, needs_all: bool) -> None:
        if self._buckets and not self._has_met:
            needs_all = self._any_rank(needs_all, "the first use of the new weights")
            self._has_met = True
            if needs_all:
                self.start_all()

    def _any_rank(self, flag: bool, call: str) -> bool:
        first = self._buckets[0]
        if first.sharding.replicas is None or first.sharding.state_parts == 1:
            return flag
        if runtime := first.runtime():
            call = runtime.qualified(call)
        return bool(control.checked_all_reduce_flags(first.sharding.replicas, call, flag, 1, _ADVICE))


def _start_at_exit() -> None:
    """Another rank may go on to save the weights alone. A rank that has crashed must not wait for it."""
    if hasattr(sys, "last_value"):
        return
    for queue in list(_queues):
        with suppress(CommunicationError):  # The group may have been destroyed.
            queue.start_all()
