"""Finding what user code has written to a bucket's weights.

Note [Writes to weights]: a write through `param.data` leaves no trace. So whenever user code has had the weights, their
values are passed on: from the gathered buffer to the shard in this file, and from the shard to the master in
`optim/shard.py`. As with DDP, every rank must make the same write. Each keeps its own range of it.

A format may round the weights that it gathers. Only the elements that user code has changed then reach the shard.

Note [The shard within the gathered weights]: from a forward until that copy back, the shard is a duplicate of this
rank's range of the gathered buffer. So a unit that stays gathered frees the shard's memory, and points the shard's
storage at that range. Every view of the shard, such as `ds_tensor`, stays valid. The copy back, which is due anyway
before the buffer is freed, goes into new memory for that storage.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol
from weakref import proxy

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend._torch_private import alias_storage_memory, swap_storage_memory
from dsbackend.device.memory import Memory
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import FlatLayout
from dsbackend.zero.checksum import checksum
from dsbackend.zero.weight_formats import WeightFormat


class WrittenBucket(Protocol):
    """What the tracking of writes uses of a bucket."""

    params: list[Parameter]
    dtype: torch.dtype
    label: str
    layout: FlatLayout
    format: WeightFormat
    memory: Memory
    weights: Buffer
    weight_range: slice
    gather_counts: Counter[int]
    is_unsharded: bool
    is_own_shard: bool
    was_edited: bool

    @property
    def flat(self) -> Tensor: ...

    @property
    def views(self) -> list[Tensor]: ...


class WeightWrites:
    """Passes on to a bucket's shard what was written to its parameters, or assigned to their `data`."""

    def __init__(self, bucket: WrittenBucket) -> None:
        self._bucket: WrittenBucket = proxy(bucket)
        self._byte_offsets = [offset * bucket.dtype.itemsize for offset in bucket.layout.offsets]
        self.are_expected = False  # Whether a forward has seen the gathered buffer since the shard was last set.
        # This rank's range before that forward: itself if it was rounded, and else its checksum if it is offloaded.
        self._before: Tensor | None = None
        self._aliased_shard: Tensor | None = None  # The shard, while its memory is the gathered buffer's.

    @property
    def device_bytes(self) -> int:
        """What it keeps on the device between steps."""
        return 0

    def expect(self) -> None:
        """A forward is about to run on the gathered weights."""
        if not self.are_expected and not self._bucket.is_own_shard:
            self._before = self._remember()
        self.are_expected = True

    @property
    def is_shard_aliased(self) -> bool:
        return self._aliased_shard is not None

    @property
    def can_alias_shard(self) -> bool:
        """Whether the gathered buffer has the shard's exact values, and will be copied back before it is freed."""
        if not self.are_expected or self.is_shard_aliased:
            return False
        bucket = self._bucket
        return bucket.weights.on_device and not (bucket.format.is_lossy or bucket.is_own_shard)

    def alias_shard(self) -> None:
        """See Note [The shard within the gathered weights]."""
        bucket = self._bucket
        self._aliased_shard = bucket.weights.to_device()
        alias_storage_memory(self._aliased_shard, bucket.flat[bucket.weight_range])

    def write_back(self) -> None:
        """Keep this rank's range of what a forward may have written to the gathered weights."""
        if not self.are_expected:
            return
        bucket = self._bucket
        if bucket.is_unsharded:
            self.take_in_replaced(bucket.views)
        if self._aliased_shard is not None:
            own = bucket.flat[bucket.weight_range]
            swap_storage_memory(self._aliased_shard, bucket.memory.on_device(own.numel(), own.dtype).copy_(own))
            self._aliased_shard = None
        elif not bucket.is_own_shard:
            self._pass_on(bucket.flat[bucket.weight_range])
            self._before = self._remember() if bucket.is_unsharded else None
        self.are_expected = bucket.is_unsharded

    def flush(self) -> None:
        """Like `write_back`, for a caller that is about to read the shard's exact values."""
        self.write_back()

    def to_send(self) -> Tensor:
        """The shard as the bucket's format gathers it, with all writes so far."""
        self.write_back()
        return self._bucket.format.pre_all_gather(self._bucket.weights.to_device())

    def prefetch(self) -> None:
        """Start the slow part of `to_send`."""
        self._bucket.weights.prefetch_to_device()

    def forget(self) -> None:
        """The shard has new values, or leaves the device. Drop whatever was made from it."""

    def replaced_positions(self) -> list[int]:
        """Those of the parameters whose `data` user code has replaced."""
        bucket = self._bucket
        base, numels, gathered = bucket.flat.data_ptr(), bucket.layout.numels, bucket.gather_counts
        return [
            position
            for position, (param, offset) in enumerate(zip(bucket.params, self._byte_offsets, strict=True))
            if param.data_ptr() != base + offset and numels[position] and position not in gathered
        ]

    def take_in_replaced(self, views: Sequence[Tensor]) -> None:
        for position in self.replaced_positions():
            self.check_shape(position)
            views[position].copy_(self._bucket.params[position].detach())

    def check_shape(self, position: int) -> None:
        shape = self._bucket.layout.shapes[position]
        new_shape = self._bucket.params[position].shape
        if new_shape != shape:
            raise UsageError(
                f"A parameter of {self._bucket.label} changed its shape from {list(shape)} to {list(new_shape)}. To "
                "resize a weight, assign a new Parameter to its module, and then call `initialize`."
            )

    def _remember(self) -> Tensor | None:
        bucket = self._bucket
        if bucket.format.is_lossy:
            return bucket.flat[bucket.weight_range].clone()
        # Copying back is cheap only on the device.
        return None if bucket.weights.on_device else checksum(bucket.flat[bucket.weight_range])

    def _pass_on(self, own: Tensor) -> None:
        bucket, before = self._bucket, self._before
        if before is None:
            bucket.weights.copy_from(own)
        elif bucket.format.is_lossy:
            self._merge(own, before)
        elif not torch.equal(checksum(own), before):  # This waits for the device, so that nothing has to be sent back.
            bucket.was_edited = True
            bucket.weights.copy_from(own)

    def _merge(self, now: Tensor, before: Tensor) -> None:
        """Set the shard to `now` wherever that differs from `before`."""
        bucket = self._bucket
        if bucket.memory.host_is_device or not bucket.weights.on_device:
            if torch.equal(now.view(torch.int64), before.view(torch.int64)):
                return
            bucket.was_edited = True
        shard = bucket.weights.to_device()
        # A weight that is not finite makes its whole block NaN, which is no write.
        is_same = (now == before) | (now.isnan() & before.isnan())
        bucket.weights.copy_from(torch.where(is_same, shard, now, out=shard))
