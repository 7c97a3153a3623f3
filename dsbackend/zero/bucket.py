"""A bucket: parameters of one dtype that lie in one flat buffer, and so move in one collective."""

import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from dsbackend._torch_private import CAN_SWAP_STORAGE_MEMORY, without_subclass_dispatch
from dsbackend.device.current import synchronize_current_stream
from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, OffloadTarget
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import FlatLayout
from dsbackend.zero import attributes
from dsbackend.zero.attributes import ZeroParamStatus, full_shape
from dsbackend.zero.ds_tensor import DsTensor
from dsbackend.zero.kept_views import count_references, count_tensors_on_storage
from dsbackend.zero.partitioned import guarded_type, parameter_type
from dsbackend.zero.policy import Sharding
from dsbackend.zero.unsharded import BufferState, PendingGather, UnshardedBuffer
from dsbackend.zero.weight_formats import PLAIN, WeightFormat
from dsbackend.zero.weight_writes import WeightWrites


class BucketRuntime(Protocol):
    """What a bucket asks of the runtime that runs its model."""

    @property
    def is_closed(self) -> bool: ...

    @property
    def in_pass(self) -> bool: ...

    def drop_gathered(self) -> None: ...

    def hold_in_pass(self, bucket: "Bucket") -> bool: ...

    def qualified(self, call: str) -> str: ...

    def close(self, because: str) -> None: ...


class WeightOffloader(Protocol):
    """Moves all of an engine's weights, and tells its optimizer."""

    def move_weights(self, to_host: bool) -> None: ...


class Slot(NamedTuple):
    """Where a parameter's values are. It is an attribute of the parameter, so sharding outlives any engine."""

    bucket: "Bucket"
    position: int

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled parameter belongs to no bucket. Unlike `tuple`, this empty container loads with `weights_only`.
        return OrderedDict, ()


def slot_of(param: Tensor) -> Slot | None:
    slot = getattr(param, "_ds_slot", None)
    # Some libraries copy one parameter's attributes to another.
    is_own = slot and (slot.bucket.params[slot.position] is param or slot.bucket.wrappers.get(slot.position) is param)
    return slot if is_own else None


def sharded_slot_of(param: Tensor) -> Slot | None:
    slot = slot_of(param)
    return slot if slot and slot.bucket.is_sharded else None


def stage3_slot_of(param: Tensor) -> Slot | None:
    """The slot of a sharded or a persistent parameter."""
    slot = slot_of(param)
    return slot if slot and (slot.bucket.is_sharded or slot.bucket.sharding.is_persistent) else None


class Bucket:
    """It holds this rank's shard of the weights, and makes the parameters views of the gathered ones or empties them.

    See Note [One storage for life] and Note [Writes to weights].
    """

    def __init__(
        self,
        params: Sequence[Parameter],
        dtype: torch.dtype,
        sharding: Sharding,
        memory: Memory,
        label: str,
        tag: int,
        weight_format: WeightFormat,
        alignment: int = 1,
    ) -> None:
        """The caller fills `views` with the first weights, and then calls `adopt`.

        Each tensor and each shard starts at a multiple of `alignment`, and of the format's.
        """
        self.params = list(params)
        self.dtype = dtype
        self.sharding = sharding
        self.memory = memory
        self.label = label
        self.tag = tag
        self.format = weight_format
        self.is_sharded = sharding.weights is not None
        self.alignment = math.lcm(weight_format.alignment, alignment)
        self.layout = FlatLayout([full_shape(param) for param in params], sharding.num_shards, self.alignment)
        self._unsharded = UnshardedBuffer(self.layout, dtype, memory, label)

        # This rank holds the weights of one range of the flat buffer, and the optimizer state of a range within that.
        self.state_range = self.layout.shard_in_flat(sharding.shard_index)
        part = self.layout.shard_numel * sharding.state_parts
        start = self.state_range.start // max(part, 1) * part
        self.weight_range = slice(start, start + part)
        self.state_in_weights = slice(self.state_range.start - start, self.state_range.stop - start)
        self.weights = Buffer.around(self.flat[self.weight_range], memory)

        self.writes = WeightWrites(self)
        self.is_unsharded = False  # Whether the parameters are the views. Otherwise they are empty.
        self.gather_counts: Counter[int] = Counter()  # By position, how many `GatheredParameters` hold a parameter.
        self.was_edited = False  # Whether offloaded weights have been written since the master last saw them.
        # By position, the full values that this rank was last given for saving. See Note [Consolidated weights].
        self.consolidated: dict[int, weakref.ref[Tensor]] = {}
        self.runtime: Callable[[], BucketRuntime | None] = _nobody  # A weak reference.
        self.offloader: Callable[[], WeightOffloader | None] = _nobody  # Likewise.
        self.wrappers: dict[int, Tensor] = {}  # By the position of their codes. See Note [Parts of a 4-bit weight].
        self.pending_gather: Callable[[], None] | None = None  # Its wait. See Note [Overlapped parameter gathers].
        self._ds_tensors: dict[int, DsTensor] = {}
        self.is_own_shard = False  # Whether the flat buffer is this rank's shard itself, and so is never freed.
        self._empty = self.flat.new_empty(0)
        self._types = [parameter_type(param) for param in params]
        self._guarded_types = [guarded_type(plain) for plain in self._types]
        self._unsharded.count_own_views()

    @property
    def flat(self) -> Tensor:
        return self._unsharded.flat

    @property
    def views(self) -> list[Tensor]:
        return self._unsharded.views

    @property
    def buffer_state(self) -> BufferState:
        return self._unsharded.state

    @property
    def weight_group(self) -> Group:
        assert self.sharding.weights is not None
        return self.sharding.weights

    @property
    def is_in_pass(self) -> bool:
        runtime = self.runtime()
        return runtime is not None and runtime.in_pass

    @property
    def may_have_aliases(self) -> bool:
        """Whether anything but the bucket and its parameters could read or write this rank's weights unnoticed."""
        return not self.weights.on_device or self.has_aliases

    @property
    def has_aliases(self) -> bool:
        """Like `may_have_aliases`, but weights on the host are examined too."""
        weights = self.weights.tensor
        if weights is None:
            return True
        num_own = len(self._ds_tensors) + (len(self.views) if self.is_own_shard or not self.is_sharded else 0)
        num_own += 0 if self.is_sharded else len(self.params)
        # Each `ds_tensor` is also an attribute of its parameter.
        is_held = count_references(self._ds_tensors) > len(self._ds_tensors) + len(self.wrappers)
        return is_held or count_tensors_on_storage(weights) != num_own

    def wait_for_weights(self) -> None:
        """Wait for the all-gather that is in flight, if any."""
        self._unsharded.wait()
        if self.pending_gather:
            self.pending_gather()

    def adopt(self, target: OffloadTarget = DEVICE) -> None:
        """Take the parameters over. A sharded bucket keeps only this rank's part, at `target`."""
        group = self.sharding.weights or self.sharding.replicas
        assert group is not None
        for position, (param, shape) in enumerate(zip(self.params, self.layout.shapes, strict=True)):
            if self.is_sharded or self.sharding.is_persistent:
                attributes.mark_stage3(param, shape, group, self.sharding.is_persistent)
            else:
                attributes.unmark(param)
            param.grad = None
            vars(param)["_ds_slot"] = Slot(self, position)
        if self.is_sharded:
            self.move_weights(target)
            self.to_sharded()
            self.free_unsharded()
        else:
            self._show_weights()

    def views_of(self, flat: Tensor) -> list[Tensor]:
        return self._unsharded.views_of(flat)

    def move_weights(self, target: OffloadTarget) -> None:
        self.notice_edits()
        self.writes.forget()
        self.weights = self.weights.moved(target)
        self._show_weights()

    def offload(self, pinned: bool) -> None:
        """Move this rank's weights to the host for a while. Below stage 3 the parameters go with them."""
        self.notice_edits()
        self.writes.forget()
        self.was_edited = True
        self.weights.offload(pinned)
        if self.weights.is_offloaded:
            self._show_weights()

    def reload(self) -> None:
        if self.weights.is_offloaded:
            self.notice_edits()
            self.weights.reload()
            self._show_weights()

    def _show_weights(self) -> None:
        """Point the parameters, or their `ds_tensor`, at the place where the weights now lie."""
        if self.is_sharded:
            self._use_flat_as_shard()
            self._show_ds_tensors(self.weights.tensor, self.weight_range)
            return
        assert self.weights.tensor is not None
        self._unsharded.replace(self.weights.tensor)
        self.to_unsharded()
        if self.sharding.is_persistent:
            self._show_ds_tensors(self.flat[self.state_range], self.state_range)

    def _show_ds_tensors(self, shard: Tensor | None, in_flat: slice) -> None:
        """`shard` is None while the weights are on disk."""
        for position, param in enumerate(self.params):
            span = self.layout.overlap(position, in_flat)
            view = self._empty if shard is None else shard[span.in_shard]
            if position in self._ds_tensors:
                self._ds_tensors[position].point_at(view)  # One that user code has kept must not hold the old memory.
            else:
                self._ds_tensors[position] = DsTensor.of(view, partial(self._assign_ds_tensor, position))
            vars(param)["ds_tensor"] = self._ds_tensors[position]

    def _assign_ds_tensor(self, position: int, values: Tensor) -> None:
        """Take these values for this rank's range of a parameter, and follow them to the host or back.

        A range cannot be freed alone, and user code moves one after another. So all weights go with the first.
        """
        if self.is_in_pass:
            raise UsageError("ds_tensor.data cannot be assigned within a forward or a backward.")
        self.before_shard_access()
        self.notice_edits()
        self.weights.wait()
        synchronize_current_stream(self.memory.device)  # The values may be the target of a non-blocking copy.
        ds_tensor = self._ds_tensors[position]
        if not torch.equal(ds_tensor, values.to(ds_tensor.device)):
            self._renew_weights()
            ds_tensor.copy_(values)
        to_host = values.is_cpu
        if self.memory.host_is_device or not (self.weights.on_device if to_host else self.weights.is_offloaded):
            return
        runtime = self.runtime()
        if runtime and not runtime.is_closed and (offloader := self.offloader()):
            offloader.move_weights(to_host)
        elif to_host:
            self.offload(pinned=True)
            self.weights.wait()
        else:
            self.reload()

    def _renew_weights(self) -> None:
        """Go on in a copy of the weights: code that swaps in averaged weights keeps the old views as its backup."""
        old = self.weights
        self.weights = old.moved(old.target)
        self.weights.is_offloaded = old.is_offloaded
        if self.is_own_shard:
            self._unsharded.replace(self.weights.to_device())
        self._show_weights()

    def _use_flat_as_shard(self) -> None:
        """In a group of one rank, weights on the device need no gather: the shard is all of them."""
        was_own_shard = self.is_own_shard
        self.is_own_shard = self.weight_group.size == 1 and self.weights.on_device
        if self.is_own_shard and self.weights.tensor is not self.flat:
            self._unsharded.fill(self.weights.to_device())
            self.weights.tensor = self.flat
        elif was_own_shard and not self.is_unsharded:
            self._unsharded.count_own_views()
            self.free_unsharded()

    def start_unshard(self) -> None:
        """Start the all-gather. A rank that has the weights already still joins it, because others may need them."""
        if not self.is_sharded or self.is_own_shard:
            return
        if self.buffer_state is BufferState.FREED:
            self._unsharded.refill()
            self._unsharded.expect(self._gather_into(self.flat, self.writes.to_send(), self.format))
        else:
            spare = self.memory.on_device(self.layout.numel, self.dtype)
            self._gather_into(spare, self.writes.to_send(), self.format).wait()

    def gather_copy(self) -> Tensor:
        """Gather the exact weights into an ordinary flat tensor, which is the caller's to keep."""
        self.writes.flush()
        copy = self.memory.on_device(self.layout.numel, self.dtype)
        return self._gather_into(copy, self.weights.to_device(), PLAIN).wait()

    def start_gather_of(self, position: int) -> Callable[[], Tensor]:
        """Like `gather_copy` for one parameter, whose holders send just that range. Returns the wait for it."""
        group = self.weight_group
        self.writes.flush()
        size = self.weights.numel
        spans = [self.layout.overlap(position, slice(rank * size, (rank + 1) * size)) for rank in range(group.size)]
        full = self.memory.on_device(self.layout.numels[position], self.dtype)
        own = spans[group.rank]
        if own.numel:
            self.weights.read_into(full[own.start : own.stop], own.in_shard)
        work = group.all_gather_uneven(full, [span.numel for span in spans], f"a weight of {self.label}", self.tag)

        def wait() -> Tensor:
            work.wait()
            return full.view(self.layout.shapes[position])

        return wait

    def to_unsharded(self) -> None:
        """Make the parameters views of the gathered weights."""
        self.weights.wait_for_update()
        self._unsharded.wait()
        self.is_unsharded = True
        if self.gather_counts or self.wrappers or not self.is_sharded:
            for position, view in enumerate(self.views):
                if position not in self.gather_counts:
                    self.give_values(position, view)
            return
        # This runs twice in a step for each parameter, so it makes no call that it can spare.
        available = ZeroParamStatus.AVAILABLE
        for param, plain, view in zip(self.params, self._types, self._unsharded.views, strict=True):
            param.__class__ = plain
            param.data = view
            param.ds_status = available  # type: ignore[attr-defined]

    def to_sharded(self, positions: Sequence[int] | None = None) -> None:
        """Make the parameters empty, and guard them. The weights may stay gathered behind them.

        `positions` may be given if all other parameters are sharded already.
        """
        if not self.is_sharded:
            return
        if self.is_unsharded and self.writes.are_expected:
            self.writes.take_in_replaced(self.views)
        self.is_unsharded = False
        params, guards = self.params, self._guarded_types
        if positions is not None or self.gather_counts:
            chosen = set(range(len(params)) if positions is None else positions) - self.gather_counts.keys()
            params, guards = [params[at] for at in chosen], [guards[at] for at in chosen]
        empty, not_available = self._empty, ZeroParamStatus.NOT_AVAILABLE
        with without_subclass_dispatch():
            for param, guard in zip(params, guards, strict=True):
                param.data = empty
                param.__class__ = guard
                param.ds_status = not_available  # type: ignore[attr-defined]
            for position in self.wrappers:
                self._mirror(position)

    def add_wrapper(self, position: int, wrapper: Tensor) -> None:
        """Make a tensor that wraps this parameter look partitioned, and be guarded, whenever the parameter is."""
        attributes.mark_stage3(wrapper, tuple(wrapper.shape), self.weight_group, is_persistent=False)
        vars(wrapper).update(_ds_slot=Slot(self, position), ds_tensor=self._ds_tensors[position])
        self.wrappers[position] = wrapper
        self._mirror(position)

    def _mirror(self, position: int) -> None:
        wrapper = self.wrappers[position]
        status = vars(wrapper)["ds_status"] = vars(self.params[position])["ds_status"]
        plain = parameter_type(wrapper)
        wrapper.__class__ = plain if status is ZeroParamStatus.AVAILABLE else guarded_type(plain)

    def expect_writes(self) -> None:
        """A forward is about to run on the gathered weights. See Note [Writes to weights]."""
        self.writes.expect()
        self.consolidated.clear()

    def free_duplicate_shard(self) -> None:
        """The weights will stay gathered for a while. See Note [The shard within the gathered weights]."""
        if not CAN_SWAP_STORAGE_MEMORY or self.memory.host_is_device:  # A CPU rank's pool would keep the memory.
            return
        if self.writes.can_alias_shard and not self.may_have_aliases:
            self.writes.alias_shard()

    def free_unsharded(self, graph: Callable[[], Iterable[Node]] = tuple) -> None:
        """`graph` gives the autograd nodes that may have saved views of the weights, as far as the caller knows."""
        if not self.is_sharded or self._unsharded.state is BufferState.FREED or self.is_own_shard:
            return
        self._unsharded.wait()  # Even an unused prefetch, which would write to freed memory.
        self.writes.write_back()
        self._unsharded.free(self.runtime() or self, graph)

    def before_shard_access(self) -> None:
        """User code is about to use `ds_tensor`, and may write to it. Weights that stay gathered would go stale."""
        self.weights.wait_for_update()
        runtime = self.runtime()
        if runtime and not runtime.in_pass and self.buffer_state is not BufferState.FREED:
            runtime.drop_gathered()
        self.mark_edited()

    def mark_edited(self) -> None:
        """Something other than the optimizer has written to the weights, or may have."""
        self.was_edited = True
        self.writes.forget()
        self.consolidated.clear()

    def hold_in_pass(self) -> bool:
        """If a forward or backward is running, unshard the weights until it ends. Ranks may differ in calling it."""
        runtime = self.runtime()
        return runtime is not None and runtime.hold_in_pass(self)

    def write(self, position: int, values: Tensor) -> None:
        """Set one parameter from its full `values`, which every rank passes alike."""
        if self.format.is_lossy and self.is_sharded and self.is_unsharded and self.is_in_pass:
            # The caller began with the rounded weights, so this counts as the pass's own write.
            self.expect_writes()
            self.views[position].copy_(values)
            return
        self.wait_for_weights()
        self.mark_edited()
        if not self.is_sharded and self.params[position].data_ptr() != self.views[position].data_ptr():
            self.notice_edits()  # User code may have kept the old view as its backup.
        self.writes.flush()
        if self.buffer_state is not BufferState.FREED:
            self.views[position].copy_(values)
        span = self.layout.overlap(position, self.weight_range)
        if self.is_sharded and span.numel:
            with self.weights.opened(write=True) as weights:
                weights[span.in_shard] = values.reshape(-1)[span.start : span.stop]

    def notice_edits(self) -> None:
        """Bring what user code has written to the parameters into `weights`. See Note [Writes to weights]."""
        if self.is_sharded:
            self.writes.flush()
            return
        self.wait_for_weights()
        if self.writes.replaced_positions():
            # Into a new buffer: code that swaps in averaged weights keeps the old views as its backup.
            with torch.inference_mode(False):
                self.weights.tensor = self.flat.clone()
            self.writes.take_in_replaced(self.views_of(self.weights.tensor))
            self._show_weights()

    def check_shape(self, position: int) -> None:
        self.writes.check_shape(position)

    def give_values(self, position: int, values: Tensor) -> None:
        param = self.params[position]
        param.__class__ = self._types[position]
        param.data = values
        if self.is_sharded:
            param.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
            if position in self.wrappers:
                self._mirror(position)

    def share_update(self) -> Work | None:
        """Start sending this rank's updated range of the weights to its replicas. None if nothing is left in flight."""
        self.consolidated.clear()
        replicas = self.sharding.replicas
        if replicas is None or not self.sharding.splits_state:
            return None
        weights = self.weights.to_device()
        transfer = replicas.all_gather(
            weights, weights[self.state_in_weights], f"the weights of {self.label}", self.tag
        )
        if self.weights.on_device:
            return transfer
        transfer.wait()
        self.weights.store(weights)
        return None

    def _gather_into(self, unsharded: Tensor, sent: Tensor, weight_format: WeightFormat) -> PendingGather:
        group = self.weight_group
        is_plain = (sent.dtype, group.size * sent.numel()) == (unsharded.dtype, unsharded.numel())
        gathered = unsharded if is_plain else sent.new_empty(group.size * sent.numel())
        work = group.all_gather(gathered, sent, f"the weights of {self.label}", self.tag)
        return PendingGather(work, gathered, unsharded, weight_format)


def _nobody() -> None:
    return None
