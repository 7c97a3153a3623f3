"""What this rank trains of one bucket: a range of its master weights, gradient and optimizer state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import Span
from dsbackend.zero.gradient import Gradient


class Segment(NamedTuple):
    """A range of the shard whose parameters are all in one optimizer group. Segments cover the padding too."""

    group: int
    part: slice


class Shard:
    """The master, the state and the gradient have one place, and that is where the update runs."""

    def __init__(self, gradient: Gradient, groups: Sequence[int], master_dtype: torch.dtype) -> None:
        """`groups` has the optimizer group of each of the bucket's parameters, in rising order."""
        self.gradient, self.bucket, self.groups, self.master_dtype = gradient, gradient.bucket, groups, master_dtype
        self.numel = self.bucket.layout.shard_numel
        self.segments = list(self._find_segments())
        self.state: dict[str, Buffer] = {}
        self._master: Buffer | None = None  # None if the weights themselves will do.
        self._place_master()

    @property
    def target(self) -> OffloadTarget:
        """Not pinned: only gradients and weights travel in a step."""
        return self.gradient.target._replace(pinned=False)

    @property
    def compute_device(self) -> torch.device:
        return self.bucket.memory.device if self.target.tier is Tier.DEVICE else torch.device("cpu")

    @property
    def is_on_device(self) -> bool:
        return self.target.tier is Tier.DEVICE and self.bucket.weights.on_device

    @property
    def has_master(self) -> bool:
        """Whether the master holds more than the weights do."""
        return self.master_dtype != self.bucket.dtype

    @property
    def buffers(self) -> list[Buffer]:
        """The master, unless the weights serve as that, and the state."""
        return list(filter(None, (self._master, *self.state.values())))

    @property
    def nbytes(self) -> int:
        return self.numel * self.gradient.shard_dtype.itemsize + sum(buffer.nbytes for buffer in self.buffers)

    def span(self, position: int) -> Span:
        return self.bucket.layout.overlap(position, self.bucket.state_range)

    def add_state(self, name: str, dtype: torch.dtype) -> Buffer:
        """A new state buffer, full of zeros."""
        self.state[name] = Buffer.zeros(self.bucket.memory, self.numel, dtype, self.target)
        return self.state[name]

    def move(self, target: OffloadTarget) -> None:
        """Call it also after the bucket's weights have moved."""
        self.gradient.move(target)
        self._place_master()
        for name, buffer in self.state.items():
            self.state[name] = self._in_place(buffer)

    def offload_master(self, pinned: bool) -> None:
        if self._master:
            self._master.offload(pinned)

    def reload(self) -> None:
        self.bucket.reload()
        for buffer in self.buffers:
            buffer.reload()

    def prefetch(self) -> None:
        self.gradient.prefetch()
        for buffer in (self._master or self.bucket.weights, *self.state.values()):
            buffer.prefetch()

    @contextmanager
    def opened_master(self, write: bool = False) -> Iterator[Tensor]:
        """The master weights. After writing, bring the model's into line with `opened_weights`."""
        self.bucket.notice_edits()
        was_edited, self.bucket.was_edited = self.bucket.was_edited, False
        if self._master is None:
            with self.bucket.weights.opened(write=write) as weights:
                yield weights[self.bucket.state_in_weights]
            return
        with self._master.opened(write=write or was_edited) as master:
            if was_edited:
                # Where a weight is still its master rounded, the master keeps its extra digits.
                weights = self._weights_on_device().to(master.device)
                torch.where(master.to(weights.dtype) == weights, master, weights.to(master.dtype), out=master)
            yield master

    @contextmanager
    def opened_weights(self, scratch: Tensor | None = None) -> Iterator[Tensor | None]:
        """A tensor beside the master for the new weights, all of which must be written. None if they are the master.

        `scratch` may serve as that tensor.
        """
        weights, memory, part = self.bucket.weights, self.bucket.memory, self.bucket.state_in_weights
        runs_on_device = self.target.tier is Tier.DEVICE
        if self._master is None:
            yield None
        elif memory.host_is_device or runs_on_device == weights.on_device:
            with weights.opened(read=weights.numel != self.numel, write=True) as whole:
                yield whole[part]
        elif runs_on_device:
            whole = memory.on_device(self.numel, weights.dtype) if weights.numel == self.numel else weights.to_device()
            yield whole[part]
            weights.store(whole)
        else:
            if scratch is None or scratch.dtype != weights.dtype:
                scratch = memory.on_host(self.numel, weights.dtype, self.gradient.target.pinned)
            yield scratch
            memory.copy(weights.to_device()[part], scratch).wait_on_device()

    def copy_master_to_weights(self) -> None:
        with self.opened_master() as master, self.opened_weights() as weights:
            if weights is not None:
                weights.copy_(master)

    def _weights_on_device(self) -> Tensor:
        return self.bucket.weights.to_device()[self.bucket.state_in_weights]

    def _place_master(self) -> None:
        if not self.has_master and self.target.tier is self.bucket.weights.target.tier:
            self._master = None
        elif self._master:
            self._master = self._in_place(self._master)
        else:
            self._master = Buffer(self.bucket.memory, self.numel, self.master_dtype, self.target)
            self._master.copy_from(self._weights_on_device())

    def _in_place(self, buffer: Buffer) -> Buffer:
        return buffer if buffer.target.tier is self.target.tier else buffer.moved(self.target)

    def segments_to_update(self) -> list[Segment]:
        """The segments, less the parameters that the program has frozen since `initialize`."""
        trained = [position for position, param in enumerate(self.bucket.params) if param.requires_grad]
        if len(trained) == len(self.groups):
            return self.segments
        return [Segment(self.groups[at], self.span(at).in_shard) for at in trained if self.span(at).numel]

    def _find_segments(self) -> Iterator[Segment]:
        layout, own = self.bucket.layout, self.bucket.state_range
        starts = {group: layout.offsets[self.groups.index(group)] for group in dict.fromkeys(self.groups)}
        for group, (start, stop) in zip(starts, pairwise([*starts.values(), layout.numel]), strict=True):
            if (start := max(start, own.start)) < (stop := min(stop, own.stop)):
                yield Segment(group, slice(start - own.start, stop - own.start))
