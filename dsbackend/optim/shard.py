"""What this rank trains of one bucket: a range of its master weights, gradient and optimizer state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

import dsbackend_kernels.optimizers as kernels
from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.device.memory import as_real
from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.offload.buffer import Buffer
from dsbackend.optim.state_buffers import is_quantized, state_storage
from dsbackend.sharding.layout import Span
from dsbackend.zero.checksum import checksum
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.policy import OptimizerDtypes

_ALL = slice(None)
_requires_grad = attrgetter("requires_grad")

Key = TypeVar("Key")


class OptimizerShard:
    """The master, the state and the gradient have one offload target, and that is where the update runs."""

    def __init__(self, gradient: Gradient, master_dtype: torch.dtype) -> None:
        self.gradient = gradient
        self.bucket = gradient.bucket
        self.master_dtype = master_dtype
        self.numel = self.bucket.layout.shard_numel
        self.groups: list[int] = []  # The optimizer group of each of the bucket's parameters.
        self.distinct_groups: list[int] = []
        self.group_segments: list[tuple[int, slice]] = []
        self._removed: list[int] = []  # The positions of those that user code has taken out of the optimizer.
        layout = self.bucket.layout
        start = self.bucket.state_range.start
        # Where each parameter starts in the shard, and where the last one's padding ends.
        self._bounds = [min(max(offset - start, 0), self.numel) for offset in (*layout.offsets, layout.numel)]
        self.state: dict[str, Buffer] = {}
        self._master: Buffer | None = None  # None if the weights serve as the master.
        self._checksum: Tensor | None = None  # Of device weights whose master is on the host, when the two last agreed.
        self._place_master()

    @property
    def target(self) -> OffloadTarget:
        """The master and the state need no pinned memory, because only gradients and weights travel in a step."""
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
    def has_state_views(self) -> bool:
        """False if the state's values exist only while they are open, because they are on disk or quantized."""
        return self.target.tier is not Tier.DISK and not any(map(is_quantized, self.state.values()))

    @property
    def nbytes(self) -> int:
        return self.numel * self.gradient.shard_dtype.itemsize + sum(buffer.nbytes for buffer in self.buffers)

    def span(self, position: int) -> Span:
        return self.bucket.layout.overlap(position, self.bucket.state_range)

    def add_state(self, name: str, dtypes: OptimizerDtypes) -> Buffer:
        """A new state buffer, full of zeros."""
        numel, dtype = state_storage(self.numel, self.master_dtype, dtypes)
        self.state[name] = Buffer.zeros(self.bucket.memory, numel, dtype, self.target)
        return self.state[name]

    def move(self, target: OffloadTarget) -> None:
        """Move the gradient, the master and the state. Call it also after the bucket's weights have moved."""
        self.bucket.was_edited = True  # The weights may have left the device with edits.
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

    @property
    def updates_weights_in_place(self) -> bool:
        """Whether the update runs where the weights lie, so that its kernel can see what was written to them."""
        return self.bucket.weights.on_device and (self.bucket.memory.host_is_device or self.target.tier is Tier.DEVICE)

    def may_have_edits(self) -> Tensor | bool:
        """Whether the weights may differ from the master, rounded. It does not wait for the device."""
        if self._master is None:
            return False
        if not self.bucket.weights.on_device:
            return self.bucket.was_edited
        return self._checksum is None or (checksum(self._weights_on_device()) != self._checksum).any()

    def take_in_edits(self, part: slice = _ALL) -> None:
        """Let the master follow what user code has written to the weights. See Note [Writes to weights].

        Where a weight is still its master rounded, the master keeps its extra digits.
        """
        self.bucket.notice_edits()
        if self._master is None or not self.may_have_edits():
            return
        with self.opened_master(write=True) as master:
            kernels.take_in_edits(as_real(master[part]), as_real(self._weights_on_device()[part].to(master.device)))
        if part == _ALL:
            self.bucket.was_edited = False
            if self.bucket.weights.on_device and not self.updates_weights_in_place:
                self._checksum = checksum(self._weights_on_device())

    @contextmanager
    def opened_master(self, write: bool = False) -> Iterator[Tensor]:
        """The master weights. First call `take_in_edits`, and after writing, `copy_master_to_weights`."""
        if self._master is None:
            with self.bucket.weights.opened(write=write) as weights:
                yield weights[self.bucket.state_in_weights]
        else:
            with self._master.opened(write=write) as master:
                if write:
                    self._checksum = None  # Or weights that are put back as they were would pass for unchanged.
                yield master

    @contextmanager
    def opened_weights(self, scratch: Tensor | None = None) -> Iterator[Tensor | None]:
        """A tensor beside the master for the new weights, all of which must be written. None if they are the master.

        `scratch` may serve as that tensor.
        """
        weights = self.bucket.weights
        memory = self.bucket.memory
        part = self.bucket.state_in_weights
        runs_on_device = self.target.tier is Tier.DEVICE
        if self._master is None:
            yield None
        elif memory.host_is_device or runs_on_device == weights.on_device:
            with weights.opened(read=weights.numel != self.numel, write=True) as flat:
                yield flat[part]
        elif runs_on_device:
            flat = memory.on_device(self.numel, weights.dtype) if weights.numel == self.numel else weights.to_device()
            yield flat[part]
            weights.store(flat)
        else:
            if scratch is None or scratch.dtype != weights.dtype:
                scratch = memory.on_host(self.numel, weights.dtype, self.gradient.target.pinned)
            yield scratch
            memory.copy(weights.to_device()[part], scratch).wait_on_device()
            self._checksum = checksum(self._weights_on_device())

    def copy_master_to_weights(self) -> None:
        with self.opened_master() as master, self.opened_weights() as weights:
            if weights is not None:
                weights.copy_(master)

    def _weights_on_device(self) -> Tensor:
        return self.bucket.weights.to_device()[self.bucket.state_in_weights]

    def _place_master(self) -> None:
        self._checksum = None
        if not self.has_master and self.target.tier is self.bucket.weights.target.tier:
            self._master = None
        elif self._master:
            self._master = self._in_place(self._master)
        else:
            self._master = Buffer(self.bucket.memory, self.numel, self.master_dtype, self.target)
            self._master.copy_from(self._weights_on_device())

    def _in_place(self, buffer: Buffer) -> Buffer:
        return buffer if buffer.target.tier is self.target.tier else buffer.moved(self.target)

    def set_groups(self, group_of: Mapping[Parameter, int]) -> None:
        self.groups = [group_of.get(param, 0) for param in self.bucket.params]
        self.distinct_groups = sorted(set(self.groups))
        self.group_segments = list(self.segments(self.groups))
        self._removed = [position for position, param in enumerate(self.bucket.params) if param not in group_of]

    def which_to_update(self) -> list[bool]:
        """For each parameter, False if user code has frozen it, removed it or left it without a `grad`."""
        params = self.bucket.params
        with without_subclass_dispatch():
            # As in torch, what counts is whether it was frozen in backward, which `skipped` then says.
            is_updated = [True] * len(params) if self.gradient.has_seen_backward else list(map(_requires_grad, params))
        for position in (*self._removed, *self.gradient.skipped):
            is_updated[position] = False
        return is_updated

    def segments(self, keys: Iterable[Key]) -> Iterator[tuple[Key, slice]]:
        """Given a key for each parameter, the ranges of the shard with one key each. They cover the padding too."""
        position = 0
        for key, run in groupby(keys):
            start = self._bounds[position]
            position += len(list(run))
            if start < self._bounds[position]:
                yield key, slice(start, self._bounds[position])


def take_in_edits(shards: Sequence[OptimizerShard]) -> None:
    """`OptimizerShard.take_in_edits` for many, with one wait for the device."""
    for shard in shards:
        shard.bucket.notice_edits()
    answers = [shard.may_have_edits() for shard in shards]
    on_device = [answer for answer in answers if isinstance(answer, Tensor)]
    arrived = iter(torch.stack(on_device).tolist() if on_device else ())
    for shard, answer in zip(shards, answers, strict=True):
        if next(arrived) if isinstance(answer, Tensor) else answer:
            shard.take_in_edits()
