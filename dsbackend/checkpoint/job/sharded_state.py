"""The model's and the optimizer's tensors as plain data: which boxes of which full tensors this rank holds.

Checkpoints read and write tensors through this alone, so the format is the same for every layout.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from xxhash import xxh3_64_hexdigest

from dsbackend._torch_private import own_buffers, tree_map_only
from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    FROZEN,
    GRADIENT,
    MASTER,
    OWN_ROLES,
    TORCH_SCALARS,
    TRAINED,
    WEIGHT,
)
from dsbackend.checkpoint.format.tensors import fits_in_shards
from dsbackend.checkpoint.job.buffers import is_resizable, persistent_buffers, set_buffer
from dsbackend.checkpoint.job.live import SavedState, TensorInfo, TensorState, View
from dsbackend.checkpoint.job.names import names_in_model
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import CheckpointError
from dsbackend.optim.kernel_update import KernelUpdate
from dsbackend.optim.nested import split_name
from dsbackend.optim.shard import OptimizerShard
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.optim.state_buffers import dtype_of_values
from dsbackend.optim.state_edits import State
from dsbackend.optim.torchao_state import unwrapped, wrap
from dsbackend.optim.update import Update, is_step
from dsbackend.sharding.dims import DATA
from dsbackend.sharding.layout import Box, Shape, Span, boxes_of_range
from dsbackend.sharding.spec import spec_of
from dsbackend.zero import packed
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import Bucket, sharded_slot_of
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.gradient_norms import sum_shared_gradients
from dsbackend.zero.runtime import Runtime


class ShardedStateDict:
    """The iterators hand out a bucket's tensors at a time, so offloaded state streams."""

    def __init__(self, module: nn.Module, runtime: Runtime, optimizer: ShardedOptimizer | None) -> None:
        runtime.check_open()
        self._module = module
        self._runtime = runtime
        self._optimizer = optimizer
        groups: dict[Tensor, int] = {
            param: group
            for shard in (optimizer.shards if optimizer else ())
            for param, group in zip(shard.bucket.params, shard.groups, strict=True)
        }
        self._infos: dict[Tensor, TensorInfo] = {}
        self.extra_state: dict[str, Any] = {}  # From `get_extra_state`.
        self._derived: dict[str, Tensor] = {}  # Tensors that a state dict hook has made, such as quantization scales.
        self._buffer_owners = persistent_buffers(module)
        resizable = {
            buffer
            for owner, key in self._buffer_owners.values()
            if (buffer := own_buffers(owner)[key]) is not None and is_resizable(owner, buffer)
        }
        self._parts = {part for param in module.parameters() for part in packed.inner_parts(param).values()}
        for tensor, names in self._local_names().items():
            self._add(names, tensor, groups.get(tensor), tensor in resizable or packed.is_description(names[0]))
        outside: list[Tensor] = [tensor for tensor in groups if tensor not in self._infos]
        for number, tensor in enumerate(outside):
            self._add([f"optimizer_only.{number}"], tensor, groups[tensor])
        bucketed = {param for bucket in runtime.buckets for param in bucket.params}
        self._unbucketed = [tensor for tensor in self._infos if tensor not in bucketed]

    @property
    def infos(self) -> list[TensorInfo]:
        """Every tensor of which this rank's model has a part."""
        return list(self._infos.values())

    def group_members(self) -> list[list[str]]:
        """The names in each of the optimizer's groups, in the user's order and with the frozen ones."""
        groups = [group["params"] for group in self._optimizer.param_groups] if self._optimizer else []
        return [[self._infos[param].name for param in params if param in self._infos] for params in groups]

    def frozen_among(self, names: Container[str]) -> list[Tensor]:
        """The parameters with these names that the engine does not train."""
        return [tensor for tensor, info in self._infos.items() if info.kind == FROZEN and info.name in names]

    def frozen_names(self) -> set[str]:
        """A parameter that is in no group of ours but requires a gradient may be trained by user code."""
        return {info.name for tensor, info in self._infos.items() if info.kind == FROZEN and not tensor.requires_grad}

    def implied_by_masters(self) -> set[str]:
        """The names of weights that a rank can round from its own masters. `to_save` makes the two agree."""
        shards = self._optimizer.shards if self._optimizer else []
        infos = (self._infos[param] for shard in shards if has_implied_weights(shard) for param in shard.bucket.params)
        return {info.name for info in infos if 0 not in info.shape}

    def buffers(self) -> dict[str, Tensor]:
        return {info.name: tensor.detach() for tensor, info in self._infos.items() if info.kind == BUFFER}

    def recorded_buffers(self) -> dict[str, Tensor]:
        """Those that are not among `infos`: a shard cannot hold them, or the module's state dict leaves them out."""
        found = {name: own_buffers(owner)[key] for name, (owner, key) in self._buffer_owners.items()}
        return {
            name: buffer.detach()
            for name, buffer in found.items()
            if buffer is not None and buffer not in self._infos and name not in self._derived
        }

    def state_boxes(self) -> dict[str, list[Box]]:
        """The boxes of each trained tensor for which this rank holds the optimizer's state."""
        boxes = {}
        for shard in self._update.shards:
            for position, (param, shape) in enumerate(
                zip(shard.bucket.params, shard.bucket.layout.shapes, strict=True)
            ):
                info = self._infos[param]
                span = self._update.span(shard, position)._replace(at=0)
                boxes[info.name] = [view.box for view in _views(info, shape, span, _shape_only(span.numel, info.dtype))]
        return boxes

    def state_digest(self) -> str:
        """Equal on two ranks that hold the optimizer's state for the same parts of the same tensors."""
        return xxh3_64_hexdigest(repr(self.state_boxes()).encode())

    @torch.no_grad()
    def metadata(self, gradients: bool = False) -> list[TensorState]:
        """What `to_save` will give, without touching the disk: the views have sizes and dtypes, but may lack data."""
        states = []
        for bucket in self._runtime.buckets:
            with ExitStack() as stack:
                in_bucket = _weights(bucket, self._infos, _shape_only(bucket.weights.numel, bucket.dtype))
                if shard := self._shard(bucket):
                    if shard.has_master:
                        _add_shard(in_bucket, MASTER, shard, _shape_only(shard.numel, shard.master_dtype))
                    self._add_state(in_bucket, shard, self._state_metadata(shard, stack))
                    if gradients and _holds_sum(shard.gradient, self._runtime.mesh):
                        _add_shard(in_bucket, GRADIENT, shard, _shape_only(shard.numel, shard.gradient.shard_dtype))
            states += in_bucket
        return states + [self._unbucketed_state(tensor) for tensor in self._unbucketed]

    @torch.no_grad()
    def to_save(self, gradients: bool) -> Iterator[list[TensorState]]:
        """All that this rank holds. The views are valid until the next item is taken."""
        for bucket in self._runtime.buckets:
            with ExitStack() as stack:
                states = self._open(bucket, stack, write=False)
                if shard := self._shard(bucket):
                    self._add_state(states, shard, stack.enter_context(self._update.opened_state(shard)))
                    if gradients and _holds_sum(shard.gradient, self._runtime.mesh):
                        _add_shard(states, GRADIENT, shard, stack.enter_context(shard.gradient.opened()))
                yield states
        yield [self._unbucketed_state(tensor) for tensor in self._unbucketed]

    @torch.no_grad()
    def to_load(self, saved: Mapping[str, SavedState] | None) -> Iterator[list[TensorState]]:
        """All that this rank holds, to be filled in place before the next item is taken. Exhaust the iterator.

        `saved` describes the checkpoint's optimizer state, or is None to leave the optimizer's as it is. State that it
        lacks starts afresh. Gradients so far are discarded.
        """
        self._runtime.accumulated.discard()
        for bucket in self._runtime.buckets:
            with ExitStack() as stack:
                states = self._open(bucket, stack, write=True)
                shard = self._shard(bucket)
                if shard and saved:
                    own_states = stack.enter_context(self._update.opened_state(shard, write=True))
                    for position, (state, own) in enumerate(zip(states, own_states, strict=True)):
                        _allocate_state(own, saved[state.info.name], shard, position, self._update)
                    self._add_state(states, shard, own_states)
                yield states
            bucket.mark_edited()
        yield [self._unbucketed_state(tensor) for tensor in self._unbucketed]

    @torch.no_grad()
    def gradients_to_load(self, saved_dtype: Callable[[TensorInfo], str], factor: float) -> Iterator[list[TensorState]]:
        """After `to_load`, and used like it. What is filled in is multiplied by `factor`."""
        for shard in (shard for shard in self._update.shards if _holds_sum(shard.gradient, self._runtime.mesh)):
            states = [TensorState(self._infos[param]) for param in shard.bucket.params]
            own_dtype = dtypes.name_of(shard.gradient.shard_dtype)
            flat = shard.gradient.read(widened=factor != 1 or any(saved_dtype(s.info) != own_dtype for s in states))
            _add_shard(states, GRADIENT, shard, flat)
            yield states
            shard.gradient.write(flat.mul_(factor))

    def set_buffers(self, values: dict[str, Tensor]) -> None:
        """By their names in `infos` or `recorded_buffers`, with any shape. Other names are passed over."""
        owners = dict(self._buffer_owners)
        for owner, key in self._buffer_owners.values():
            if (buffer := own_buffers(owner)[key]) in self._infos:
                owners[self._infos[buffer].name] = owner, key
        for name in values.keys() & owners.keys():
            set_buffer(*owners[name], values[name])
        for name, tensor in self._derived.items():
            if packed.is_description(name):
                self._derived[name] = values.get(self._infos[tensor].name, tensor)

    def finish_load(self, extra_state: dict[str, Any]) -> None:
        """A master is replaced wherever it does not round to the model's weight."""
        if state_dict := self._derived | extra_state:
            self._module.load_state_dict(state_dict, strict=False)
        packed.load_descriptions(self._module, self._derived)
        for bucket in self._runtime.buckets:
            self._take_in_edits(bucket)

    @property
    def _update(self) -> Update:
        assert self._optimizer is not None
        return self._optimizer.update

    def _local_names(self) -> dict[Tensor, list[str]]:
        """This rank's names for each tensor. It also finds the extra state and the derived tensors."""
        params = dict(self._module.named_parameters(remove_duplicate=False))
        buffers = set(self._module.buffers())
        own = {*params.values(), *buffers, *self._parts}
        names: dict[Tensor, list[str]] = defaultdict(list)
        for name, value in self._module.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor) or name.rpartition(".")[2] == "_extra_state":
                self.extra_state[name] = value
            elif value not in own and name in params:  # A wrapper's copy, which is empty if the parameter is sharded.
                names[params[name]].append(name)
            elif value not in buffers or fits_in_shards(value):
                names[value].append(name)
                if value not in own:
                    self._derived[name] = value
        for name, param in [(name, param) for name, param in params.items() if param not in names]:
            names[param].append(name)  # The module's state dict leaves it out.
        for wrapper in list(filter(packed.is_nf4, names)):
            aliases = names.pop(wrapper)
            for suffix, part in packed.inner_parts(wrapper).items():
                names[part] = [f"{alias}.{suffix}" for alias in aliases]
        return names

    def _add(self, local_names: list[str], tensor: Tensor, group: int | None, resizable: bool = False) -> None:
        spec = spec_of(tensor)
        mesh = self._runtime.mesh
        is_weight = isinstance(tensor, nn.Parameter) or tensor in self._parts
        kind = TRAINED if group is not None else FROZEN if is_weight else BUFFER
        shape = spec.global_shape or tuple(full_shape(tensor))
        num_replicas = None if spec.zero_axis == DATA else mesh.dims.size(spec.zero_axis)
        replica_key = (spec.tie, spec.is_tensor_parallel, num_replicas, bool(sharded_slot_of(tensor)))
        name, *aliases = names_in_model(tensor, local_names)
        self._infos[tensor] = TensorInfo(
            name, aliases, shape, tensor.dtype, kind, group, mesh.shard_of(spec), replica_key, resizable
        )

    def _shard(self, bucket: Bucket) -> OptimizerShard | None:
        return self._optimizer.shard_of(bucket) if self._optimizer else None

    def _take_in_edits(self, bucket: Bucket) -> None:
        """Take user code's edits of the weights into the master."""
        bucket.notice_edits()
        if shard := self._shard(bucket):
            shard.take_in_edits()

    def _open(self, bucket: Bucket, stack: ExitStack, write: bool) -> list[TensorState]:
        self._take_in_edits(bucket)
        states = _weights(bucket, self._infos, stack.enter_context(bucket.weights.opened(write=write)))
        if (shard := self._shard(bucket)) and shard.has_master:
            _add_shard(states, MASTER, shard, stack.enter_context(shard.opened_master(write)))
        return states

    def _state_metadata(self, shard: OptimizerShard, stack: ExitStack) -> list[State]:
        update = self._update
        if shard.has_state_views or not isinstance(update, KernelUpdate):
            return stack.enter_context(update.opened_state(shard))
        rule = update.rule
        states = []
        for position, (param, group) in enumerate(zip(shard.bucket.params, shard.groups, strict=True)):
            names = [name for name in rule.state_names(update.optimizer.param_groups[group]) if name in shard.state]
            shape = update.state_shape(shard, position)
            arrays = {name: _shape_only(shape, dtype_of_values(shard.state[name])) for name in names}
            states.append({"step": int(update.optimizer.state[param]["step"]), **arrays})
        return states

    def _add_state(self, states: list[TensorState], shard: OptimizerShard, own_states: list[State]) -> None:
        sharding = shard.bucket.sharding
        is_first_copy = sharding.splits_state or not (sharding.replicas and sharding.replicas.rank)
        is_first_copy &= not (sharding.copies and sharding.copies.rank)
        is_first_copy &= not (self._update.is_state_replicated and sharding.shard_index)
        for position, (state, own) in enumerate(zip(states, own_states, strict=True)):
            span = self._update.span(shard, position)
            shape = self._update.state_shape(shard, position)
            has_start = span.numel and span.start == 0
            for name, value in unwrapped(own):
                is_tensor = isinstance(value, Tensor) and not is_step(name)
                if is_tensor and (name in OWN_ROLES or not isinstance(name, str)):
                    raise CheckpointError(
                        f"The optimizer keeps a tensor under the key {name!r}, which a checkpoint cannot hold. Use "
                        f"text other than {', '.join(OWN_ROLES)}."
                    )
                if is_tensor and value.shape == shape and (shape or not _is_torch_scalar(name)):
                    local_shape = shard.bucket.layout.shapes[position]
                    state.arrays[name] = _views(state.info, local_shape, span._replace(at=0), value.reshape(-1))
                elif is_tensor and has_start:
                    state.unsharded[name] = value
                elif has_start and is_first_copy:
                    state.other[name] = value

    def _unbucketed_state(self, tensor: Tensor) -> TensorState:
        info = self._infos[tensor]
        return TensorState(info, {WEIGHT: list(_located(info, Box.full(tensor.shape), tensor.data))})


def has_implied_weights(shard: OptimizerShard) -> bool:
    """Whether the weights are sharded just as their masters are. Otherwise a load would read other ranks' masters."""
    bucket = shard.bucket
    is_sharded_alike = bucket.sharding.state_parts == 1 and bucket.sharding.weights is not None
    return is_sharded_alike and shard.master_dtype.itemsize > bucket.dtype.itemsize


@torch.no_grad()
def reduce_gradients(runtime: Runtime) -> None:
    """Bring the gradients so far into the shards. Of ranks that hold a term each, the first gets the sum."""
    runtime.wait_for_reductions()
    sum_shared_gradients(runtime.gradients, runtime.mesh)
    for gradient in runtime.gradients:
        if not _holds_sum(gradient, runtime.mesh):
            gradient.write(gradient.read().zero_())


def _shape_only(shape: Shape | int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _weights(bucket: Bucket, infos: dict[Tensor, TensorInfo], flat: Tensor) -> list[TensorState]:
    states = [TensorState(infos[param]) for param in bucket.params]
    _add_role(states, WEIGHT, bucket, bucket.weight_range, flat)
    return states


def _holds_sum(gradient: Gradient, mesh: Mesh) -> bool:
    return not any(mesh[axis].rank for axis in gradient.spec.partial_axes)


def _add_shard(states: list[TensorState], role: str, shard: OptimizerShard, flat: Tensor) -> None:
    _add_role(states, role, shard.bucket, shard.bucket.state_range, flat)


def _add_role(states: list[TensorState], role: str, bucket: Bucket, part: slice, flat: Tensor) -> None:
    for position, (state, shape) in enumerate(zip(states, bucket.layout.shapes, strict=True)):
        state.arrays[role] = _views(state.info, shape, bucket.layout.overlap(position, part), flat)


def _allocate_state(own: State, found: SavedState, shard: OptimizerShard, position: int, update: Update) -> None:
    if isinstance(update, KernelUpdate):
        group = update.optimizer.param_groups[shard.groups[position]]
        for name in own.keys() - found.elementwise.keys() - {"step"}:
            own[name].fill_(update.rule.initial_value(name, group))
        own["step"] = found.other.get("step", 0)
        return
    own.clear()
    if not update.span(shard, position).numel:
        return
    for name, dtype in found.elementwise.items():
        own[name] = torch.zeros(update.state_shape(shard, position), dtype=dtype, device=shard.compute_device)
    for name, value in found.other.items():
        # A number that was saved from a tensor is a float. torch's own optimizers insist on tensors.
        is_count = _is_torch_scalar(name) and isinstance(value, int | float)
        if is_count and (isinstance(value, float) or _is_torchs(update.holder_of(name))):
            value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
        device = "cpu" if is_step(name) else shard.compute_device
        own[name] = tree_map_only(Tensor, methodcaller("to", device), value)
    wrap(own, update.holder_of, update.state_shape(shard, position))


def _is_torch_scalar(name: object) -> bool:
    return isinstance(name, str) and split_name(name)[1] in TORCH_SCALARS


def _is_torchs(optimizer: Optimizer) -> bool:
    return any(kind.__module__.startswith("torch.") and kind is not Optimizer for kind in type(optimizer).__mro__)


def _views(info: TensorInfo, local_shape: Shape, span: Span, flat: Tensor) -> list[View]:
    """The boxes of the full tensor that a span of the flattened local one covers. It lies at `span.at` in `flat`."""
    views: list[View] = []
    at = span.at
    for box in boxes_of_range(local_shape, span.start, span.stop):
        views += _located(info, box, flat[at : at + box.numel].view(box.sizes))
        at += box.numel
    return views


def _located(info: TensorInfo, local: Box, data: Tensor) -> Iterator[View]:
    if info.tp_shard is None:
        yield View(local, data)
        return
    for part, in_full in info.tp_shard.locate(local):
        yield View(in_full, data[part.slices(local)])
