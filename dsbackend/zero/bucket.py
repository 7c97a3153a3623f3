"""A bucket: parameters of one dtype that lie in one flat buffer, and so move in one collective."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend._torch_private import storage_use_count, without_subclass_dispatch
from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, OffloadTarget
from dsbackend.distributed import control
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import FlatLayout
from dsbackend.zero import attributes
from dsbackend.zero.attributes import ZeroParamStatus, full_shape
from dsbackend.zero.checksum import checksum
from dsbackend.zero.kept_views import has_kept_views
from dsbackend.zero.partitioned import guarded_type, parameter_type
from dsbackend.zero.policy import Sharding
from dsbackend.zero.weight_formats import PLAIN, WeightFormat


class BufferState(Enum):
    """Invariant: the flat buffer has storage exactly when the state is not FREED."""

    FREED = auto()  # Only this rank's part of the weights exists.
    GATHERING = auto()  # An all-gather owns the flat buffer: do not read or free it.
    GATHERED = auto()  # The flat buffer holds the weights. Below stage 3 it always does.


@dataclass
class _PendingGather:
    """An all-gather in flight. It owns both buffers until `work` has been waited for."""

    work: Work
    gathered: Tensor  # What the ranks have sent. For plain weights it is `unsharded` itself.
    unsharded: Tensor
    format: WeightFormat

    def wait(self) -> Tensor:
        self.work.wait()
        if self.gathered is not self.unsharded:
            self.format.post_all_gather(self.gathered, self.unsharded)
        return self.unsharded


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


class Slot(NamedTuple):
    """Where a parameter's values are. It hangs on the parameter, so sharding outlives any engine."""

    bucket: "Bucket"
    position: int

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A pickled parameter belongs to no bucket.


def slot_of(param: Tensor) -> Slot | None:
    slot = getattr(param, "_ds_slot", None)
    # Some libraries copy one parameter's attributes to another.
    return slot if slot and slot.bucket.params[slot.position] is param else None


def sharded_slot_of(param: Tensor) -> Slot | None:
    slot = slot_of(param)
    return slot if slot and slot.bucket.is_sharded else None


def stage3_slot_of(param: Tensor) -> Slot | None:
    """The slot of a sharded or a persistent parameter."""
    slot = slot_of(param)
    return slot if slot and (slot.bucket.is_sharded or slot.bucket.sharding.is_persistent) else None


class Bucket:
    """Note [One storage for life]: autograd saves views of the gathered weights in forward, and reads them in backward.

    So freeing the buffer shrinks its storage to nothing, and gathering grows that same storage again. Gathering into
    any other would leave autograd reading the old one.

    Note [Writes to weights]: a write through `param.data` leaves no trace. So wherever the program has had the weights,
    their values are passed on: from the gathered buffer to the shard here, and from there to the master in
    `optim/shard.py`. Every rank makes the same write, and each keeps its own range of it.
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
    ) -> None:
        """Fill `views` of the new bucket, then call `adopt`."""
        self.params, self.dtype, self.sharding, self.memory = list(params), dtype, sharding, memory
        self.label, self.tag, self.format = label, tag, weight_format
        self.is_sharded = sharding.weights is not None
        self.layout = FlatLayout([full_shape(param) for param in params], sharding.num_shards, weight_format.alignment)
        self.flat = memory.on_device(self.layout.numel, dtype)
        self.views = self.views_of(self.flat)
        for gap in self.layout.padding():
            self.flat[gap] = 0

        # This rank's ranges of the flat buffer. The state's lies within the weights'.
        self.state_range = self.layout.shard_in_flat(sharding.shard_index)
        part = self.layout.shard_numel * sharding.state_parts
        start = self.state_range.start // max(part, 1) * part
        self.weight_range = slice(start, start + part)
        self.state_in_weights = slice(self.state_range.start - start, self.state_range.stop - start)
        self.weights = Buffer.around(self.flat[self.weight_range], memory)

        self.buffer_state = BufferState.GATHERED
        self.is_unsharded = False  # Whether the parameters are the views, and not empty.
        self.gather_counts: Counter[int] = Counter()  # By position, how many `GatheredParameters` hold a parameter.
        self.was_edited = False  # Whether offloaded weights have been written since the master last saw them.
        self.runtime: Callable[[], BucketRuntime | None] = _nobody  # A weak reference.
        self._gather: _PendingGather | None = None
        self._is_own_shard = False  # Whether the flat buffer is this rank's shard itself, and so is never released.
        self._empty = self.flat.new_empty(0)
        self._types = [parameter_type(param) for param in params]
        self._guarded_types = [guarded_type(plain) for plain in self._types]
        self._byte_offsets = [offset * dtype.itemsize for offset in self.layout.offsets]
        self._may_be_written = False  # Whether a forward has seen the gathered buffer since the shard was last set.
        self._checksum: Tensor | None = None  # Of this rank's range before that forward, unless it is always copied.
        self._use_count = storage_use_count(self.flat)  # Before the program could make views.

    @property
    def weight_group(self) -> Group:
        assert self.sharding.weights is not None
        return self.sharding.weights

    @property
    def is_in_pass(self) -> bool:
        runtime = self.runtime()
        return runtime is not None and runtime.in_pass

    def adopt(self, target: OffloadTarget = DEVICE) -> None:
        """Take the parameters over. A sharded bucket keeps only this rank's part, at `target`."""
        group = self.sharding.weights or self.sharding.replicas
        assert group is not None
        for position, (param, shape) in enumerate(zip(self.params, self.layout.shapes, strict=True)):
            if self.is_sharded or self.sharding.is_persistent:
                attributes.mark_stage3(param, shape, group, self.sharding.is_persistent)
                vars(param).update(all_gather=partial(_all_gather, param), partition=partial(_partition, param))
                vars(param)["__deepcopy__"] = partial(_copy_sharded, param)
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
        return [flat[self.layout.in_flat(position)].view(shape) for position, shape in enumerate(self.layout.shapes)]

    def move_weights(self, target: OffloadTarget) -> None:
        self.notice_edits()
        self.weights = self.weights.moved(target)
        self._show_weights()

    def offload(self, pinned: bool) -> None:
        """Move this rank's weights to the host for a while. Below stage 3 the parameters go with them."""
        self.notice_edits()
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
        shard = self.weights.tensor
        if self.is_sharded:
            self._use_flat_as_shard()
            shard, own = self.weights.tensor, self.weight_range
        else:
            assert shard is not None
            self.flat, self.views = shard, self.views_of(shard)
            self.to_unsharded()
            shard, own = shard[self.state_range], self.state_range
        for position, param in enumerate(self.params) if self.is_sharded or self.sharding.is_persistent else ():
            vars(param)["ds_tensor"] = (
                self._empty if shard is None else shard[self.layout.overlap(position, own).in_shard]
            )

    def _use_flat_as_shard(self) -> None:
        """In a group of one rank, weights on the device need no gather: the shard is all of them."""
        was_own_shard = self._is_own_shard
        self._is_own_shard = self.weight_group.size == 1 and self.weights.on_device
        if self._is_own_shard and self.weights.tensor is not self.flat:
            self._wait_for_unshard()
            if self.buffer_state is BufferState.FREED:
                self.memory.refill(self.flat)
            self.flat.copy_(self.weights.to_device())
            self.weights.tensor, self.buffer_state = self.flat, BufferState.GATHERED
        elif was_own_shard and not self.is_unsharded:
            self._use_count = storage_use_count(self.flat)
            self.free_unsharded()

    def start_unshard(self) -> None:
        """Take part in a gather. Other ranks may need one when this rank has the weights already."""
        if not self.is_sharded or self._is_own_shard:
            return
        if self.buffer_state is BufferState.FREED:
            self.memory.refill(self.flat)
            self._use_count = storage_use_count(self.flat)
            self._gather = self._gather_into(self.flat, self.format)
            self.buffer_state = BufferState.GATHERING
        else:
            self._gather_into(self.memory.on_device(self.layout.numel, self.dtype), self.format).wait()

    def gather_copy(self) -> Tensor:
        """Gather the exact weights into an ordinary flat tensor, which is the caller's to keep."""
        return self._gather_into(self.memory.on_device(self.layout.numel, self.dtype), PLAIN).wait()

    def to_unsharded(self) -> None:
        """Make the parameters views of the gathered weights."""
        self._wait_for_unshard()
        self.is_unsharded = True
        for position, view in enumerate(self.views):
            if position not in self.gather_counts:
                self._give_values(position, view)

    def to_sharded(self) -> None:
        """Make the parameters empty, and guard them. The weights may stay gathered behind them."""
        if not self.is_sharded:
            return
        if self.is_unsharded and self._may_be_written:
            self._take_in_replaced(self.views)
        self.is_unsharded = False
        with without_subclass_dispatch():
            for position, param in enumerate(self.params):
                if position not in self.gather_counts:
                    param.data = self._empty
                    param.__class__ = self._guarded_types[position]
                    param.ds_status = ZeroParamStatus.NOT_AVAILABLE  # type: ignore[attr-defined]

    def expect_writes(self) -> None:
        """A forward is about to run on the gathered weights. See Note [Writes to weights]."""
        if not self._may_be_written and not self._is_own_shard:
            # Copying back is cheap only on the device, and harmless only if the gather was exact.
            is_always_copied = self.weights.on_device and self.format is PLAIN
            self._checksum = None if is_always_copied else checksum(self.flat[self.weight_range])
        self._may_be_written = True

    def free_unsharded(self) -> None:
        if not self.is_sharded or self.buffer_state is BufferState.FREED or self._is_own_shard:
            return
        self._wait_for_unshard()  # Even an unused prefetch, which would write to freed memory.
        self._write_back()
        num_new_views = storage_use_count(self.flat) - self._use_count
        is_shared_with_numpy = not self.flat.untyped_storage().resizable()
        if is_shared_with_numpy or has_kept_views(self.flat, self.views, num_new_views, tuple(self.layout.shapes)):
            # The old storage stays whole, for those views and for autograd's, until they have all gone.
            with torch.inference_mode(False):
                self.flat = self.memory.on_device(self.layout.numel, self.dtype)
                self.views = self.views_of(self.flat)
        self.memory.free(self.flat)
        self.buffer_state = BufferState.FREED

    def before_shard_access(self) -> None:
        """The program is about to use `ds_tensor`, and may write to it. Weights that stay gathered would go stale."""
        runtime = self.runtime()
        if runtime and not runtime.in_pass and self.buffer_state is not BufferState.FREED:
            runtime.drop_gathered()
        self.was_edited = True

    def hold_in_pass(self) -> bool:
        """If a forward or backward is running, unshard the weights until it ends. Ranks may differ in calling it."""
        runtime = self.runtime()
        return runtime is not None and runtime.hold_in_pass(self)

    @torch.inference_mode(False)
    @torch.no_grad()
    def gather_own_copies(self, positions: Sequence[int]) -> None:
        """Make these parameters ordinary, full tensors until as many calls of `drop_own_copies` have come.

        They are never views of the bucket's buffer, because the program may keep them after that has been freed.
        """
        if not self.is_sharded:
            return
        if fresh := [position for position in positions if position not in self.gather_counts]:
            flat = self.flat if self.hold_in_pass() else self._gather_between_passes()
            for position in fresh:
                view = flat[self.layout.in_flat(position)]
                is_own = flat is not self.flat and view.numel() == flat.numel()
                self._give_values(position, (view if is_own else view.clone()).view(self.layout.shapes[position]))
        self.gather_counts.update(positions)

    def drop_own_copies(self, positions: Sequence[int]) -> None:
        if not self.is_sharded:
            return
        self.gather_counts -= Counter(positions)
        if self.is_unsharded:
            self.to_unsharded()
        else:
            self.to_sharded()

    @torch.no_grad()
    def keep_edit(self, position: int, modifier_rank: int) -> None:
        """Give every rank the values that `modifier_rank` has in its own copy of a parameter."""
        param = self.params[position]
        self._check_shape(position)
        values = param.data = param.data.to(self.memory.device, self.dtype).contiguous()
        source = modifier_rank
        for group in filter(None, (self.sharding.weights, self.sharding.replicas)):
            group.broadcast(values, f"the edited weights of {self.label}", source % group.size).wait()
            source //= group.size
        self.write(position, values)

    def _gather_between_passes(self) -> Tensor:
        call, runtime = f"GatheredParameters for {self.label}", self.runtime()
        control.checked_barrier(
            self.weight_group, runtime.qualified(call) if runtime and not runtime.is_closed else call
        )
        return self.gather_copy()

    def write(self, position: int, values: Tensor) -> None:
        """Set one parameter from its whole `values`, which every rank passes alike."""
        self.was_edited = True
        self._write_back()
        if self.buffer_state is not BufferState.FREED:
            self._wait_for_unshard()
            self.views[position].copy_(values)
        span = self.layout.overlap(position, self.weight_range)
        if self.is_sharded and span.numel:
            with self.weights.opened(write=True) as weights:
                weights[span.in_shard] = values.reshape(-1)[span.start : span.stop]

    def notice_edits(self) -> None:
        """Bring what the program has written to the parameters into `weights`. See Note [Writes to weights]."""
        if self.is_sharded:
            self._write_back()
        elif self._replaced_positions():
            # Into a new buffer: a program that swaps in averaged weights keeps the old views as its backup.
            with torch.inference_mode(False):
                self.weights.tensor = self.flat.clone()
            self._take_in_replaced(self.views_of(self.weights.tensor))
            self._show_weights()

    def _replaced_positions(self) -> list[int]:
        """Those of the parameters whose `data` the program has replaced."""
        base = self.flat.data_ptr()
        return [
            position
            for position, (param, offset) in enumerate(zip(self.params, self._byte_offsets, strict=True))
            if param.data_ptr() != base + offset and self.layout.numels[position] and position not in self.gather_counts
        ]

    def _take_in_replaced(self, views: Sequence[Tensor]) -> None:
        for position in self._replaced_positions():
            self._check_shape(position)
            views[position].copy_(self.params[position].detach())

    def _write_back(self) -> None:
        """Keep this rank's range of what a forward may have written to the gathered weights."""
        if not self._may_be_written:
            return
        if self.is_unsharded:
            self._take_in_replaced(self.views)
        self._may_be_written = self.is_unsharded
        if self._is_own_shard:
            return
        own, before = self.flat[self.weight_range], self._checksum
        if before is not None:
            self._checksum = checksum(own)
            if torch.equal(self._checksum, before):  # This waits for the device, so that nothing has to be sent back.
                return
            self.was_edited = True
        self.weights.copy_from(own)

    def _check_shape(self, position: int) -> None:
        shape, new_shape = self.layout.shapes[position], self.params[position].shape
        if new_shape != shape:
            raise UsageError(
                f"A parameter of {self.label} changed its shape from {list(shape)} to {list(new_shape)}. To resize a "
                "weight, assign a new Parameter to its module, and then call `initialize`."
            )

    def _give_values(self, position: int, values: Tensor) -> None:
        param = self.params[position]
        param.__class__ = self._types[position]
        param.data = values
        if self.is_sharded:
            param.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]

    def share_update(self) -> Callable[[], None]:
        """Start sending this rank's updated range of the weights to its replicas. Returns the wait."""
        replicas = self.sharding.replicas
        if replicas is None or not self.sharding.splits_state:
            return _nobody
        weights = self.weights.to_device()
        transfer = replicas.all_gather(
            weights, weights[self.state_in_weights], f"the weights of {self.label}", self.tag
        )
        if self.weights.on_device:
            return transfer.wait
        transfer.wait()
        self.weights.store(weights)
        return _nobody

    def _gather_into(self, unsharded: Tensor, weight_format: WeightFormat) -> _PendingGather:
        group = self.weight_group
        self._write_back()
        shard = self.weights.to_device()
        sent = weight_format.pre_all_gather(shard)
        gathered = unsharded if sent is shard else sent.new_empty(group.size * sent.numel())
        work = group.all_gather(gathered, sent, f"the weights of {self.label}", self.tag)
        return _PendingGather(work, gathered, unsharded, weight_format)

    def _wait_for_unshard(self) -> None:
        if self._gather:
            self._gather.wait()
            self._gather, self.buffer_state = None, BufferState.GATHERED

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bucket":
        """A sharded copy, with new parameters. It needs no other rank, so `copy.deepcopy` of a module does not."""
        twins = [Parameter(self.flat.new_empty(0), param.requires_grad) for param in self.params]
        for twin, shape in zip(twins, self.layout.shapes, strict=True):
            twin.ds_shape = torch.Size(shape)  # type: ignore[attr-defined]
        copied = Bucket(twins, self.dtype, self.sharding, self.memory, self.label, self.tag, self.format)
        self._write_back()
        copied.weights = self.weights
        copied.adopt(self.weights.target)
        return copied


def _all_gather(param: Tensor, param_list: Iterable[Tensor] | None = None) -> None:
    """`param.all_gather()`. These calls do not nest: one `partition` undoes any number."""
    for one in param_list or [param]:
        if (slot := stage3_slot_of(one)) and not vars(one).get("_ds_awaits_partition"):
            slot.bucket.gather_own_copies([slot.position])
            vars(one)["_ds_awaits_partition"] = True


def _partition(param: Tensor, param_list: Iterable[Tensor] | None = None, has_been_updated: bool = False) -> None:
    for one in param_list or [param]:
        if (slot := stage3_slot_of(one)) and vars(one).pop("_ds_awaits_partition", False):
            if has_been_updated:
                slot.bucket.keep_edit(slot.position, modifier_rank=0)
            slot.bucket.drop_own_copies([slot.position])


def _copy_sharded(param: Any, memo: dict[int, Any]) -> Tensor:
    """Parameter's own `__deepcopy__` would copy the empty tensor and drop the shard."""
    bucket, position = param._ds_slot
    if not bucket.is_sharded or position in bucket.gather_counts:
        return type(param).__deepcopy__(param, memo)
    return copy.deepcopy(bucket, memo).params[position]


def _nobody() -> None:
    return None
