"""The engine's state as plain data: by name in the whole model, which boxes of which arrays this rank holds.

Checkpoints read and write the engine through this alone, so they know nothing of stages, offload or parallelism.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.comm.mesh import Mesh
from dsbackend.layout import Box, Shape, Span, boxes_of_range
from dsbackend.optim.shard import Shard
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.optim.update import Update
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.policy import Distribution, distribution_of
from dsbackend.zero.runtime import Runtime

WEIGHT, MASTER = "weight", "master"


class TensorInfo(NamedTuple):
    name: str
    aliases: list[str]
    shape: Shape  # Of the full tensor.
    dtype: torch.dtype
    kind: Literal["trained", "frozen", "buffer"]
    group: int | None  # The optimizer's.


class Holding(NamedTuple):
    box: Box  # In the full tensor.
    data: Tensor  # A live view with the box's sizes, on the device or the host.


@dataclass
class TensorState:
    info: TensorInfo
    # By role: WEIGHT, MASTER if it is more precise, and the optimizer's elementwise state.
    arrays: dict[str, list[Holding]] = field(default_factory=dict)
    # The rest of the optimizer's state for this tensor: numbers, such as "step", and tensors of other shapes.
    other: dict[str, Any] = field(default_factory=dict)


class SavedState(NamedTuple):
    """What a checkpoint has of the optimizer's state for one tensor."""

    elementwise: dict[str, torch.dtype]
    other: dict[str, Any]


class EngineState:
    """Both iterators hand out a bucket's tensors at a time, so offloaded state streams. Every rank runs them alike."""

    def __init__(self, module: nn.Module, mesh: Mesh, runtime: Runtime, optimizer: ShardedOptimizer | None) -> None:
        runtime.check_open()
        self._mesh, self._runtime, self._optimizer = mesh, runtime, optimizer
        groups = {
            param: group
            for shard in (optimizer.shards if optimizer else ())
            for param, group in zip(shard.bucket.params, shard.groups, strict=True)
        }
        self._infos: dict[Tensor, TensorInfo] = {}
        self.extra_state: dict[str, Any] = {}  # What the module's state dict holds besides parameters and buffers.
        own = {*module.parameters(), *module.buffers()}
        for name, value in module.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor) and value in own:
                self._add(name, value, groups.get(value))
            else:
                self.extra_state[name] = value
        for name, param in module.named_parameters():
            if param not in self._infos:  # The module's state dict leaves it out.
                self._add(name, param, groups.get(param))
        for number, param in enumerate(param for param in groups if param not in self._infos):
            self._add(f"optimizer_only.{number}", param, groups[param])
        bucketed = {param for bucket in runtime.buckets for param in bucket.params}
        self._loose = [tensor for tensor in self._infos if tensor not in bucketed]

    @property
    def infos(self) -> list[TensorInfo]:
        """Every tensor of which this rank's model has a part."""
        return list(self._infos.values())

    @torch.no_grad()
    def to_save(
        self, with_optimizer: bool = True, spread: tuple[int, int] | None = None
    ) -> Iterator[list[TensorState]]:
        """This rank's share of the work: over all ranks, each element of each array comes exactly once.

        `spread` is (this rank's index, count) among the data-parallel ranks that share a file system, when that is
        not all of them: each such set then writes all that its ranks hold copies of. The views stay valid, and keep
        their values until training goes on.
        """
        for bucket in self._runtime.buckets:
            self._catch_up(bucket)
            lies, sharding = distribution_of(bucket.params[0]), bucket.sharding
            if not self._writes(lies):
                continue
            replicas = sharding.replicas
            index, count = spread or (replicas.rank, replicas.size) if replicas else (0, 1)
            with ExitStack() as stack:
                states = self._weights(bucket, stack, _share(bucket.weight_range, index, count), write=False)
                if with_optimizer and (shard := self._shard(bucket)):
                    part = bucket.state_range if sharding.splits_state else _share(bucket.state_range, index, count)
                    self._add_master(states, shard, stack, part, write=False)
                    self._add_optimizer_state(states, shard, stack, None if sharding.splits_state else part)
            yield states
        yield self._loose_to_save(spread)

    @torch.no_grad()
    def to_load(self, saved: Callable[[TensorInfo], SavedState | None] | None) -> Iterator[list[TensorState]]:
        """All that this rank holds, to be filled in place before the next item is taken. Exhaust the iterator.

        `saved` describes the checkpoint's optimizer state, or is None to leave the optimizer's as it is. Fill
        WEIGHT and MASTER both, or neither. Gradients so far are discarded.
        """
        self._runtime.weights_will_change()
        self._runtime.discard_gradients()
        for bucket in self._runtime.buckets:
            self._catch_up(bucket)
            with ExitStack() as stack:
                states = self._weights(bucket, stack, bucket.weight_range, write=True)
                if shard := self._shard(bucket):
                    if shard.has_master:
                        self._add_master(states, shard, stack, bucket.state_range, write=True)
                    if saved:
                        self._add_optimizer_state(states, shard, stack, None, saved)
                yield states
            # A master of the weights' own dtype, kept in another place, follows them.
            bucket.was_edited = bool(shard and not shard.has_master)
        yield [self._whole(tensor) for tensor in self._loose]

    def _add(self, name: str, tensor: Tensor, group: int | None) -> None:
        if tensor in self._infos:
            self._infos[tensor].aliases.append(name)
            return
        lies = distribution_of(tensor)
        kind: Any = "buffer" if not isinstance(tensor, nn.Parameter) else "frozen" if group is None else "trained"
        shape = lies.slice.full_shape if lies.slice else full_shape(tensor)
        self._infos[tensor] = TensorInfo(lies.full_name or name, [], shape, tensor.dtype, kind, group)

    def _shard(self, bucket: Bucket) -> Shard | None:
        return self._optimizer.shard_of(bucket) if self._optimizer else None

    def _catch_up(self, bucket: Bucket) -> None:
        """Take the program's own edits of the weights into the master, before either is opened."""
        bucket.notice_edits()
        if bucket.was_edited and (shard := self._shard(bucket)):
            with shard.opened_master():
                pass

    def _writes(self, lies: Distribution) -> bool:
        return not any(group.rank for group in lies.copies(self._mesh))

    def _weights(self, bucket: Bucket, stack: ExitStack, part: slice, write: bool) -> list[TensorState]:
        flat = stack.enter_context(bucket.weights.opened(write=write))[part.start - bucket.weight_range.start :]
        return [
            TensorState(self._infos[param], {WEIGHT: _holdings(param, bucket.layout.overlap(position, part), flat)})
            for position, param in enumerate(bucket.params)
        ]

    def _add_master(self, states: list[TensorState], shard: Shard, stack: ExitStack, part: slice, write: bool) -> None:
        if not shard.has_master:
            return
        bucket = shard.bucket
        flat = stack.enter_context(shard.opened_master(write))[part.start - bucket.state_range.start :]
        for position, (param, state) in enumerate(zip(bucket.params, states, strict=True)):
            state.arrays[MASTER] = _holdings(param, bucket.layout.overlap(position, part), flat)

    def _add_optimizer_state(
        self,
        states: list[TensorState],
        shard: Shard,
        stack: ExitStack,
        part: slice | None,
        saved: Callable[[TensorInfo], SavedState | None] | None = None,
    ) -> None:
        """`part` narrows state that every replica holds whole. With `saved`, the state is made ready for a load."""
        assert self._optimizer is not None
        update, bucket = self._optimizer.update, shard.bucket
        own_states = stack.enter_context(update.opened_state(shard, write=saved is not None))
        for position, (param, state, own) in enumerate(zip(bucket.params, states, own_states, strict=True)):
            span, shape = update.span(shard, position), update.state_shape(shard, position)
            if saved and (found := saved(state.info)) and (span.numel or not update.makes_own_state):
                _make_room(own, found, shape, shard, update)
            wanted = bucket.layout.overlap(position, part) if part else span
            wanted = Span(wanted.start, wanted.stop, wanted.start - span.start)
            for name, value in own.items():
                if name != "step" and isinstance(value, Tensor) and value.shape == shape:
                    if saved and not value.is_contiguous():
                        value = own[name] = value.contiguous()
                    state.arrays[name] = _holdings(param, wanted, value.reshape(-1))
                elif wanted.numel and wanted.start == 0:
                    state.other[name] = value

    def _loose_to_save(self, spread: tuple[int, int] | None) -> list[TensorState]:
        states = []
        loads: dict[int, list[int]] = {}
        for tensor in self._loose:
            lies = distribution_of(tensor)
            replicas = lies.replicas or self._mesh.data
            index, count = spread or (replicas.rank, replicas.size)
            load = loads.setdefault(count, [0] * count)
            # Buffers may differ by rank, as BatchNorm's do. The first rank's are the ones kept.
            writer = load.index(min(load)) if isinstance(tensor, nn.Parameter) else 0
            load[writer] += tensor.numel()
            if writer == index and self._writes(lies):
                states.append(self._whole(tensor))
        return states

    def _whole(self, tensor: Tensor) -> TensorState:
        return TensorState(self._infos[tensor], {WEIGHT: list(_located(tensor, Box.whole(tensor.shape), tensor.data))})


def _make_room(own: dict[str, Any], found: SavedState, shape: Shape, shard: Shard, update: Update) -> None:
    if not update.makes_own_state:
        own["step"] = found.other.get("step", own["step"])
        return
    own.clear()
    for name, dtype in found.elementwise.items():
        dtype = shard.master_dtype if dtype.is_floating_point else dtype
        own[name] = torch.zeros(shape, dtype=dtype, device=shard.compute_device)
    for name, value in found.other.items():
        is_moved = isinstance(value, Tensor) and name != "step"
        own[name] = value.to(shard.compute_device, copy=True) if is_moved else value
    if isinstance(own.get("step"), int | float) and type(update.optimizer).__module__.startswith("torch."):
        own["step"] = torch.tensor(float(own["step"]), device="cpu")  # torch's optimizers insist on a tensor.


def _share(whole: slice, index: int, count: int) -> slice:
    size = whole.stop - whole.start
    return slice(whole.start + size * index // count, whole.start + size * (index + 1) // count)


def _holdings(param: Tensor, span: Span, flat: Tensor) -> list[Holding]:
    """The boxes of the full tensor that a span of the flattened local one covers. It lies at `span.at` in `flat`."""
    holdings, at = [], span.at
    for box in boxes_of_range(full_shape(param), span.start, span.stop):
        holdings += _located(param, box, flat[at : at + box.numel].view(box.sizes))
        at += box.numel
    return holdings


def _located(param: Tensor, local: Box, data: Tensor) -> Iterator[Holding]:
    cut = distribution_of(param).slice
    if cut is None:
        yield Holding(local, data)
        return
    for part, in_full in cut.locate(local):
        yield Holding(in_full, data[part.index(local)])
