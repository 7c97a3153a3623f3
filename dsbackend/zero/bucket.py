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

from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, OffloadTarget
from dsbackend.distributed import control
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer
from dsbackend.sharding.layout import FlatLayout
from dsbackend.zero import attributes
from dsbackend.zero.attributes import ZeroParamStatus, full_shape
from dsbackend.zero.policy import Sharding
from dsbackend.zero.weight_formats import PLAIN, WeightFormat


class BufferState(Enum):
    """Invariant: the flat buffer has storage exactly when the state is not SHARDED."""

    FREED = auto()  # Only this rank's part of the weights exists.
    GATHERING = auto()  # The transport owns the flat buffer: do not read or free it.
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


class Bucket:
    """The flat buffer keeps one storage and one set of views for life, because autograd saves those views.

    Releasing shrinks the storage to nothing and gathering grows it again. Gathering into any other buffer would
    leave autograd reading the old one, and give wrong gradients with no error.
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
        self.was_edited = False  # Whether the weights have changed behind the optimizer's back.
        self.runtime: Callable[[], BucketRuntime | None] = _nobody  # A weak reference.
        self._gather: _PendingGather | None = None
        self._is_own_shard = False  # Whether the flat buffer is this rank's shard itself, and so is never released.
        self._empty = self.flat.new_empty(0)
        self._fingerprint: list[tuple[int, int]] = []

    @property
    def _weight_group(self) -> Group:
        assert self.sharding.weights is not None
        return self.sharding.weights

    def adopt(self, target: OffloadTarget = DEVICE) -> None:
        """Become the home of the parameters. A sharded bucket keeps only this rank's part, at `place`."""
        for position, param in enumerate(self.params):
            param.grad = None
            param._ds_slot = Slot(self, position)  # type: ignore[attr-defined]
        if not self.is_sharded:
            self.to_unsharded()
            self._fingerprint = self._take_fingerprint()
            return
        for param, shape in zip(self.params, self.layout.shapes, strict=True):
            attributes.mark_sharded(param, shape, self._weight_group)
            vars(param).update(all_gather=partial(_all_gather, param), partition=partial(_partition, param))
            vars(param)["__deepcopy__"] = partial(_copy_sharded, param)
        self.move_weights(target)
        self.to_sharded()
        self.free_unsharded()

    def views_of(self, flat: Tensor) -> list[Tensor]:
        return [flat[self.layout.in_flat(position)].view(shape) for position, shape in enumerate(self.layout.shapes)]

    def move_weights(self, target: OffloadTarget) -> None:
        self.weights = self.weights.moved(target)
        self._show_weights()

    def offload(self, pinned: bool) -> None:
        """Move this rank's weights to the host for a while. Below stage 3 the parameters go with them."""
        self.notice_edits()
        self.weights.offload(pinned)
        if self.weights.is_offloaded:
            self._show_weights()

    def reload(self) -> None:
        if self.weights.is_offloaded:
            self.notice_edits()
            self.weights.reload()
            self._show_weights()

    def _show_weights(self) -> None:
        if not self.is_sharded:
            assert self.weights.tensor is not None
            self.flat, self.views = self.weights.tensor, self.views_of(self.weights.tensor)
            self.to_unsharded()
            self._fingerprint = self._take_fingerprint()
            return
        self._use_flat_as_shard()
        for position, param in enumerate(self.params):
            own = self.layout.overlap(position, self.weight_range).in_shard
            param.ds_tensor = self._empty if self.weights.tensor is None else self.weights.tensor[own]  # type: ignore[attr-defined]

    def _use_flat_as_shard(self) -> None:
        """In a group of one rank, weights on the device need no gather: the shard is all of them."""
        was_own_shard, self._is_own_shard = (
            self._is_own_shard,
            self._weight_group.size == 1 and self.weights.on_device,
        )
        if self._is_own_shard and self.weights.tensor is not self.flat:
            self._wait_for_unshard()
            if self.buffer_state is BufferState.FREED:
                self.memory.refill(self.flat)
            self.flat.copy_(self.weights.to_device())
            self.weights.tensor, self.buffer_state = self.flat, BufferState.GATHERED
        elif was_own_shard and not self.is_unsharded:
            self.free_unsharded()

    def start_unshard(self) -> None:
        """Take part in a gather. Other ranks may need one when this rank has the weights already."""
        if not self.is_sharded or self._is_own_shard:
            return
        if self.buffer_state is BufferState.FREED:
            self.memory.refill(self.flat)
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
        for position, (param, view) in enumerate(zip(self.params, self.views, strict=True)):
            if position not in self.gather_counts:
                param.data = view
                if self.is_sharded:
                    param.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]

    def to_sharded(self) -> None:
        """Make the parameters empty. The weights may stay gathered behind them."""
        if not self.is_sharded:
            return
        self.is_unsharded = False
        for position, param in enumerate(self.params):
            if position not in self.gather_counts:
                param.data = self._empty
                param.ds_status = ZeroParamStatus.NOT_AVAILABLE  # type: ignore[attr-defined]

    def free_unsharded(self) -> None:
        if self.is_sharded and self.buffer_state is not BufferState.FREED and not self._is_own_shard:
            self._wait_for_unshard()  # Even an unused prefetch: the transport would write to freed memory.
            if not self.flat.untyped_storage().resizable():
                raise UsageError(
                    f"The gathered weights of {self.label} cannot be released, because NumPy shares their memory. At "
                    "ZeRO stage 3, call .clone() on a weight before .numpy()."
                )
            self.memory.free(self.flat)
            self.buffer_state = BufferState.FREED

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
        if fresh := [position for position in positions if position not in self.gather_counts]:
            flat = self.flat if self.hold_in_pass() else self._gather_between_passes()
            for position in fresh:
                view = flat[self.layout.in_flat(position)]
                is_own = flat is not self.flat and view.numel() == flat.numel()
                self.params[position].data = (view if is_own else view.clone()).view(self.layout.shapes[position])
                self.params[position].ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
        self.gather_counts.update(positions)

    def drop_own_copies(self, positions: Sequence[int]) -> None:
        self.gather_counts -= Counter(positions)
        if self.is_unsharded:
            self.to_unsharded()
        else:
            self.to_sharded()

    @torch.no_grad()
    def keep_edit(self, position: int, modifier_rank: int) -> None:
        """Give every rank the values that `modifier_rank` has in its own copy of a parameter."""
        param, shape = self.params[position], self.layout.shapes[position]
        if param.shape != shape:
            raise UsageError(
                f"A gathered parameter of {self.label} changed its shape from {list(shape)} to {list(param.shape)}. "
                "To resize a weight, assign a new Parameter to its module."
            )
        values = param.data = param.data.to(self.memory.device, self.dtype).contiguous()
        source = modifier_rank
        for group in filter(None, (self.sharding.weights, self.sharding.replicas)):
            group.broadcast(values, f"the edited weights of {self.label}", source % group.size).wait()
            source //= group.size
        self.write(position, values)

    def _gather_between_passes(self) -> Tensor:
        call, runtime = f"GatheredParameters for {self.label}", self.runtime()
        control.checked_barrier(
            self._weight_group, runtime.qualified(call) if runtime and not runtime.is_closed else call
        )
        return self.gather_copy()

    def write(self, position: int, values: Tensor) -> None:
        """Set one parameter from its whole `values`, which every rank passes alike."""
        self.was_edited = True
        if self.buffer_state is not BufferState.FREED:
            self._wait_for_unshard()
            self.views[position].copy_(values)
        span = self.layout.overlap(position, self.weight_range)
        if self.is_sharded and span.numel:
            with self.weights.opened(write=True) as weights:
                weights[span.in_shard] = values.reshape(-1)[span.start : span.stop]

    def notice_edits(self) -> None:
        """Below stage 3, find weights that the program has loaded or replaced, and take them in."""
        if self.is_sharded or (fingerprint := self._take_fingerprint()) == self._fingerprint:
            return
        if any(address != view.data_ptr() for view, (_, address) in zip(self.views, fingerprint, strict=True)):
            # Into a new buffer: a program that swaps in averaged weights keeps the old views as its backup.
            with torch.inference_mode(False):
                self.weights.tensor = self.flat.clone()
            for view, param in zip(self.views_of(self.weights.tensor), self.params, strict=True):
                view.copy_(param.detach())
            self._show_weights()
        self.was_edited, self._fingerprint = True, self._take_fingerprint()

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
        group = self._weight_group
        shard = self.weights.to_device()
        sent = weight_format.pre_all_gather(shard)
        gathered = unsharded if sent is shard else sent.new_empty(group.size * sent.numel())
        work = group.all_gather(gathered, sent, f"the weights of {self.label}", self.tag)
        return _PendingGather(work, gathered, unsharded, weight_format)

    def _wait_for_unshard(self) -> None:
        if self._gather:
            self._gather.wait()
            self._gather, self.buffer_state = None, BufferState.GATHERED

    def _take_fingerprint(self) -> list[tuple[int, int]]:
        return [(param._version, param.data_ptr()) for param in self.params]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bucket":
        """A sharded copy, with new parameters. It needs no other rank, so `copy.deepcopy` of a module does not."""
        twins = [Parameter(self.flat.new_empty(0), param.requires_grad) for param in self.params]
        for twin, shape in zip(twins, self.layout.shapes, strict=True):
            twin.ds_shape = torch.Size(shape)  # type: ignore[attr-defined]
        copied = Bucket(twins, self.dtype, self.sharding, self.memory, self.label, self.tag, self.format)
        copied.weights = self.weights
        copied.adopt(self.weights.target)
        return copied


def _all_gather(param: Tensor, param_list: Iterable[Tensor] | None = None) -> None:
    """`param.all_gather()`. These calls do not nest: one `partition` undoes any number."""
    for one in param_list or [param]:
        if (slot := sharded_slot_of(one)) and not vars(one).get("_ds_awaits_partition"):
            slot.bucket.gather_own_copies([slot.position])
            vars(one)["_ds_awaits_partition"] = True


def _partition(param: Tensor, param_list: Iterable[Tensor] | None = None, has_been_updated: bool = False) -> None:
    for one in param_list or [param]:
        if (slot := sharded_slot_of(one)) and vars(one).pop("_ds_awaits_partition", False):
            if has_been_updated:
                slot.bucket.keep_edit(slot.position, modifier_rank=0)
            slot.bucket.drop_own_copies([slot.position])


def _copy_sharded(param: Any, memo: dict[int, Any]) -> Tensor:
    """Parameter's own `__deepcopy__` would copy the empty tensor and drop the shard."""
    bucket, position = param._ds_slot
    if position in bucket.gather_counts:
        return type(param).__deepcopy__(param, memo)
    return copy.deepcopy(bucket, memo).params[position]


def _nobody() -> None:
    return None
