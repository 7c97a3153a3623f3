"""One bucket's gradient, on its way from `param.grad` to this rank's reduced shard."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import is_sole_user_of_storage, without_subclass_dispatch
from dsbackend.device.memory import as_real
from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.distributed.group import Group
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import ALIGNMENT
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.placeholder import set_grad
from dsbackend.zero.policy import Policy
from dsbackend.zero.reducers import PendingReduction
from dsbackend.zero.registry import reducer_for
from dsbackend_kernels import Segments, accumulate, segment_norms


class _Exposed(NamedTuple):
    flat: Tensor  # The reduced gradient, of which each `param.grad` was made a view.
    addresses: list[tuple[int, bool] | None]


class Gradient:
    """Autograd adds into `param.grad`. A reduction takes those tensors and adds their mean over the ranks to the shard.

    A parameter with no gradient sends zeros, so a reduction is harmless at any time and any number of times.
    """

    def __init__(self, bucket: Bucket, policy: Policy, target: OffloadTarget, is_trained: bool = True) -> None:
        """Unless it `is_trained` by the engine, the gradient is only averaged, for another optimizer to use."""
        if bucket.dtype.is_complex:  # The config's dtypes are real, and would drop the imaginary parts.
            policy = replace(policy, communication_dtype=None, accumulation_dtype=None)
        self.bucket = bucket
        self.is_trained = is_trained
        self.is_shown = False  # Whether each `param.grad` is a placeholder for the shard.
        self.skipped: set[int] = set()  # The positions whose `grad` is None, frozen or cleared. A step omits them.
        self.has_seen_backward = False  # Since the gradients were last cleared.
        self.target = bucket.memory.resolve(target)
        self.spec = spec_of(bucket.params[0])
        self._memory = bucket.memory
        self.awaits_exchange = False  # Whether the shard has terms that other shard groups have not seen.
        self._scale = policy.gradient_scale * bucket.sharding.num_copies
        self.mean_scale = self._scale * bucket.sharding.num_ranks  # A reduction gives this multiple of the mean.
        self._reducer = reducer_for(bucket, policy.config)
        self._reduce_dtype = policy.reduce_dtype(bucket.dtype, bucket.sharding.num_ranks * bucket.sharding.num_copies)
        self._sum_dtype = policy.sum_dtype(bucket.dtype)
        # A single term needs no wider dtype, so the shard is widened only when a second is added.
        self.shard_dtype = policy.communication_dtype or bucket.dtype
        self._shard: Buffer | None = None
        self._is_filled = False
        self.measured_ranges = _measured_ranges(bucket)
        self._segments = Segments([self.measured_ranges], self._memory.device)
        self._norms: Tensor | None = None  # Of an offloaded shard, taken while it was on the device.
        self._exposed: _Exposed | None = None

        layout = bucket.layout
        self._zero = torch.zeros((), dtype=bucket.dtype, device=self._memory.device)
        ends = [*layout.offsets[1:], layout.numel]
        gaps = [end - offset - numel for end, offset, numel in zip(ends, layout.offsets, layout.numels, strict=True)]
        self._padding = [self._zero.new_zeros(gap) if gap else None for gap in gaps]

    @property
    def has_unreduced(self) -> bool:
        return not self.is_shown and any(param.grad is not None for param in self.bucket.params)

    @property
    def buffer(self) -> Buffer:
        """The one that `opened` has opened."""
        assert self._shard is not None
        return self._shard

    @property
    def most_shard_bytes(self) -> int:
        """The size of the reduced shard once several terms have been added."""
        return self.bucket.layout.shard_numel * self._sum_dtype.itemsize

    @property
    def is_exposed_as_grad(self) -> bool:
        return self._exposed is not None

    @property
    def can_expose(self) -> bool:
        """Whether the reduced gradient can serve as `param.grad`, which takes a rank that holds all of it: stage 0."""
        is_mean = not self.bucket.sharding.splits_state and math.isclose(self.mean_scale, 1)
        return is_mean and self.shard_dtype in (self.bucket.dtype, self._sum_dtype) and self.target.tier is Tier.DEVICE

    def prepare_to_accumulate(self, is_reducing: bool) -> None:
        """Cast the unreduced gradients to the dtype for sums, because a backward is about to add to them.

        They stay in `param.grad`, where user code reads and clears them, and autograd adds to them in place. A sum that
        is sent straight away in the parameter's dtype would be rounded anyway, so two micro-batches need no cast.
        """
        if self._sum_dtype == self.bucket.dtype or (is_reducing and self._reduce_dtype == self.bucket.dtype):
            return
        self._exposed = None
        for param in self.bucket.params:
            if (grad := param.grad) is not None and grad.dtype != self._sum_dtype:
                set_grad(param, grad.to_dense().to(self._sum_dtype))

    def start_reduction(self) -> PendingReduction:
        """All ranks start it at the same point, and later pass the result to `finish_reduction`."""
        sharding = self.bucket.sharding
        group = sharding.weights or sharding.replicas
        assert group is not None
        unsharded = self._pack(self._reduce_dtype)
        if self._is_filled and self._shard:
            self._shard.prefetch_to_device()  # The result will be added to it.
        pending = self._reduce(unsharded, group, self._scale)
        pending.next_group = sharding.replicas if sharding.weights else None
        return pending

    def finish_reduction(self, pending: PendingReduction) -> PendingReduction | None:
        """Add the result to the shard. With hpZ, first return the reduction across nodes that this one leads to."""
        reduced = pending.wait()
        if reduced is not pending.unsharded_grad:
            self._memory.give(pending.unsharded_grad)
        if pending.next_group:
            return self._reduce(reduced, pending.next_group, scale=1.0)
        self._add(reduced)
        self.awaits_exchange = self.bucket.sharding.copies is not None
        return None

    def start_exchange(self) -> PendingReduction:
        """Start averaging the shard over the shard groups. Pass the result to `write`."""
        copies = self.bucket.sharding.copies
        assert copies is not None
        self.awaits_exchange = False
        shard = self.read(widened=self._reduce_dtype.itemsize > self.shard_dtype.itemsize)
        return self._reducer.start(self.bucket, shard, shard, copies, 1 / copies.size)

    def read(self, widened: bool = False) -> Tensor:
        """The reduced shard, on the device. Ask for it `widened` to add to it."""
        if widened:
            self.shard_dtype = self._sum_dtype
        if self._is_filled and self._shard:
            return self._shard.to_device().to(self.shard_dtype)
        return self._memory.take(self.bucket.layout.shard_numel, self.shard_dtype).zero_()

    def write(self, shard: Tensor) -> None:
        """Replace the reduced shard by a tensor from `read`. The caller must not use that tensor afterwards."""
        self._is_filled = True
        if self.target.tier is Tier.DEVICE:
            self._shard = Buffer.around(shard, self._memory)
            return
        if self._shard is None or self._shard.dtype != shard.dtype:
            self._shard = None  # First, so that the two are not held at once.
            self._shard = Buffer(self._memory, shard.numel(), shard.dtype, self.target)
        self._norms = segment_norms([shard], self._segments)
        self._shard.store(shard)
        self._memory.give(shard)

    def move(self, target: OffloadTarget) -> None:
        if self._memory.resolve(target) == self.target:
            return
        shard = self.read() if self._is_filled else None
        self.target = self._memory.resolve(target)
        self._shard = None
        if shard is not None:
            self.write(shard)

    def offload(self, pinned: bool) -> None:
        if self._is_filled and self._shard:
            self._shard.offload(pinned)

    def norms(self, positions: list[int] | None = None) -> Tensor:
        """`segment_norms` of these parameters' `measured_ranges`, or of all. An offloaded shard is not read back."""
        if self.target.tier is not Tier.DEVICE and self._norms is not None:
            return self._norms if positions is None else self._norms[positions]
        if positions is None:
            return segment_norms([self.read()], self._segments)
        ranges = [self.measured_ranges[position] for position in positions]
        return segment_norms([self.read()], Segments([ranges], self._memory.device))

    def prefetch(self) -> None:
        if self._is_filled and self._shard:
            self._shard.prefetch()

    @contextmanager
    def opened(self) -> Iterator[Tensor]:
        """The reduced shard where the update runs."""
        if not self._is_filled:
            self.write(self.read())
        assert self._shard is not None
        self._shard.reload()
        with self._shard.opened() as shard:
            yield shard

    def expose_as_grad(self) -> None:
        """At stage 0, show the reduced gradient as `param.grad`, where user code reads, clips and clears it.

        It then counts as unreduced. Reducing it again changes nothing, because all ranks hold the same values.
        """
        flat = self.read()
        self._shard = None
        self._is_filled = False
        is_wider = flat.dtype != self.bucket.dtype
        for param, view in zip(self.bucket.params, self.bucket.views_of(flat), strict=True):
            if is_wider:
                set_grad(param, view)
            else:
                param.grad = view
        for position in self.skipped:
            self.bucket.params[position].grad = None
        self._exposed = _Exposed(flat, self._grad_addresses())

    def reclaim_grad(self) -> None:
        if self._exposed is None:
            return
        flat, addresses = self._exposed
        if not self.has_unreduced:  # User code has cleared them all.
            self.skipped = set(range(len(addresses)))
            self._exposed = None
            return
        if self._grad_addresses() != addresses:
            self.skipped = {position for position, param in enumerate(self.bucket.params) if param.grad is None}
            self.write(self._pack(flat.dtype))
            return
        self._drop_unreduced()
        # The shard's memory is used again, so not that of a view which user code has kept.
        self.write(flat if is_sole_user_of_storage(flat) else flat.clone())

    def clear(self) -> None:
        self._drop_unreduced()
        if self.target.tier is Tier.DEVICE and self._shard and self._shard.tensor is not None:
            self._memory.give(self._shard.tensor)
            self._shard = None
        self._is_filled = self.awaits_exchange = False
        self._norms = None

    @torch.no_grad()
    def _pack(self, dtype: torch.dtype) -> Tensor:
        """Move everything unreduced into one flat tensor."""
        layout = self.bucket.layout
        # A bucket of one large parameter, such as an embedding, sends autograd's own tensor.
        is_single = layout.numels == [layout.numel]
        can_send_in_place = is_single and not self._exposed and _is_ours(self.bucket.params[0].grad, dtype)
        terms: list[Tensor] = []
        for param, numel, padding in zip(self.bucket.params, layout.numels, self._padding, strict=True):
            grad = param.grad
            if grad is None:
                terms.append(self._zero.expand(numel))
            else:
                terms.append((grad.to_dense() if grad.is_sparse else grad).flatten())
            if padding is not None:
                terms.append(padding)
        if sum(map(Tensor.numel, terms)) != layout.numel:
            for position in range(len(self.bucket.params)):
                self.bucket.check_shape(position)
        flat = terms[0].detach() if can_send_in_place else torch.cat(terms, out=self._memory.take(layout.numel, dtype))
        self._drop_unreduced()
        return flat

    def _grad_addresses(self) -> list[tuple[int, bool] | None]:
        """They change when user code sets a `param.grad`, or its `data`."""
        grads = (param.grad for param in self.bucket.params)
        return [None if grad is None or grad.is_sparse else (grad.data_ptr(), grad.is_contiguous()) for grad in grads]

    def _drop_unreduced(self) -> None:
        with without_subclass_dispatch():
            for param in self.bucket.params:
                param.grad = None
        self._exposed = None

    def _reduce(self, unsharded: Tensor, group: Group, scale: float) -> PendingReduction:
        sharded = unsharded
        if self.bucket.sharding.splits_state and group.size > 1:
            sharded = self._memory.take(unsharded.numel() // group.size, unsharded.dtype)
        return self._reducer.start(self.bucket, unsharded, sharded, group, scale)

    def _add(self, reduced: Tensor) -> None:
        if not self._is_filled and reduced.dtype == self.shard_dtype:
            self.write(reduced)
            return
        total = self.read(widened=True) if self._is_filled else self._memory.take(reduced.numel(), self.shard_dtype)
        accumulate(as_real(total), [as_real(reduced)], add=self._is_filled)
        self._memory.give(reduced)
        self.write(total)


def _measured_ranges(bucket: Bucket) -> list[slice]:
    """For each parameter, the range of the shard whose norms this rank takes."""
    sharding = bucket.sharding
    part = bucket.state_range
    start = 0
    if sharers := sharding.copies if sharding.splits_state else sharding.replicas:  # They hold the same gradient.
        size = math.ceil(bucket.layout.shard_numel / sharers.size / ALIGNMENT) * ALIGNMENT
        start = size * sharers.rank
        part = slice(part.start + start, min(part.start + start + size, part.stop))
    spans = (bucket.layout.overlap(position, part) for position in range(len(bucket.params)))
    return [slice(start + span.at, start + span.at + span.numel) if span.numel else slice(0, 0) for span in spans]


def _is_ours(grad: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether a reduction may overwrite it. Autograd also hands over views of gradients that backward still reads."""
    if grad is None or grad.is_sparse or grad.dtype != dtype or not grad.is_contiguous():
        return False
    return is_sole_user_of_storage(grad)
