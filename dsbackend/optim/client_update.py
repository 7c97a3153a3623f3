"""The update of the shards by the optimizer's own `step`.

Note [Masters as parameters]: an optimizer may know a parameter by its identity, its name or a mark on it, and it must
compute on fp32 masters that lie elsewhere. So while its code runs, the model's own parameters have the masters as their
`data`, and its groups list those that this rank updates. At all other times both are as user code has left them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend._torch_private import preserve_version_counters, without_step_hooks, without_subclass_dispatch
from dsbackend.distributed.group import Group
from dsbackend.errors import UnsupportedError
from dsbackend.optim.nested import groups_limited_to, nested_optimizers, split_name, with_own_state
from dsbackend.optim.shard import OptimizerShard, take_in_edits
from dsbackend.optim.state_edits import Fingerprint, LazyState, State, address_of
from dsbackend.optim.state_shard import StateShard, as_plain
from dsbackend.optim.update import Update, is_step
from dsbackend.patching.ms_swift import is_host_copy
from dsbackend.sharding.layout import Span
from dsbackend.zero.partitioned import parameter_type


class _Local(NamedTuple):
    """A parameter of which this rank updates a part."""

    param: Parameter
    position: int
    part: slice  # In the flat tensor that `_collect` gives.
    shape: tuple[int, ...]


class SliceUpdate(Update):
    """The optimizer steps this rank's slice of each parameter. See Note [Masters as parameters].

    That is right for an elementwise optimizer, and for any optimizer at stage 0, where the slices are the full tensors.
    The state of the optimizers that it wraps is saved under prefixed names.
    """

    makes_own_state = True
    _state_is_flat = True  # Where it is sharded.

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._parts = nested_optimizers(optimizer)
        self._stateful = with_own_state(self._parts)
        self._groups_of: dict[Tensor, dict[str, int]] = {}  # A parameter's group in each of those.
        self._locals: dict[OptimizerShard, list[_Local]] = {}
        self._remote: dict[Parameter, tuple[tuple[int, ...], torch.device]] = {}  # Only other ranks update these.
        self._ranges: dict[Parameter, tuple[tuple[int, ...], Span]] = {}  # Of those whose state is a flat range here.
        self._marked: list[Tensor] = []  # The state that user code sees as `StateShard`.
        self._is_state_offloaded = False
        self._fingerprints = {prefix: Fingerprint({}) for prefix in self._stateful}

    def add_shards(self, shards: Sequence[OptimizerShard]) -> None:
        if self.shards:
            self._follow_state()
        self.shards += shards
        for prefix, part in self._stateful.items():
            for index, group in enumerate(part.param_groups):
                for param in group["params"]:
                    self._groups_of.setdefault(param, {})[prefix] = index
        for shard in shards:
            self._locals[shard] = []
            for position, param in enumerate(shard.bucket.params):
                self._groups_of.setdefault(param, {"": 0})  # User code may have taken it out of the groups.
                shape = shard.bucket.layout.shapes[position]
                if (span := self.span(shard, position)).numel:
                    if self._state_is_flat and shard.bucket.sharding.num_shards > 1:
                        self._ranges[param] = (shape, span)
                    self._locals[shard].append(
                        _Local(param, position, span.in_shard, self.state_shape(shard, position))
                    )
                else:
                    self._remote[param] = (shape, shard.compute_device)
            self._fit_state(shard, known=())
        self._add_remote_entries()
        self._take_fingerprints()
        self.after_move()

    def _apply(self, factor: Tensor) -> Iterator[OptimizerShard]:
        # The step hooks run around the update, on the model's own weights.
        with self.masters_as_parameters(factor) as masters, without_step_hooks(self.optimizer):
            self.optimizer.step()
        yield from self.store(masters)

    @contextmanager
    def masters_as_parameters(self, factor: Tensor | None, keeps_gradients: bool = False) -> Iterator[list[Tensor]]:
        """See Note [Masters as parameters]. Every rank calls it, and then passes what it has yielded to `store`.

        With a `factor`, each `grad` is the gradient times that. If it `keeps_gradients`, their edits reach the shards.
        """
        self._follow_state()
        with torch.no_grad():
            take_in_edits(self.shards)
            masters = [self._collect_master(shard) for shard in self.shards]
        locals_ = [local for shard in self.shards for local in self._locals[shard]]
        params = [local.param for local in locals_]
        values = [view for shard, flat in zip(self.shards, masters, strict=True) for view in self._cut(shard, flat)]
        with ExitStack() as stack:
            stack.callback(self._add_remote_entries)
            self._unmark_state()
            self._drop_remote_entries()
            stack.enter_context(data_replaced(params, values))
            stack.enter_context(self._groups_for_this_rank(params))
            if factor is not None:
                stack.callback(_drop_grads, params)
                for shard in self.shards:
                    self._set_grads(shard, factor, keeps_gradients)
            yield masters
            with torch.no_grad():
                for param, view in zip(params, values, strict=True):
                    if param.data_ptr() != view.data_ptr():  # Some optimizers replace `data`, and do not write to it.
                        view.copy_(param)
                for shard, flat in zip(self.shards, masters, strict=True) if keeps_gradients else ():
                    assert factor is not None
                    self._store_grads(shard, torch.zeros_like(flat), factor)
        self._take_fingerprints()

    def has_any_grad(self) -> bool:
        """Within `masters_as_parameters`, False if the optimizer's code has cleared all of this rank's gradients."""
        return any(local.param.grad is not None for shard in self.shards for local in self._locals[shard])

    def store(self, masters: Sequence[Tensor]) -> Iterator[OptimizerShard]:
        """Write the new values to the masters and the weights, and yield each shard once that is done."""
        for shard, flat in zip(self.shards, masters, strict=True):
            if (own := self._distribute(shard, flat)) is not flat:
                with shard.opened_master(write=True) as master:
                    master.copy_(own)
            shard.copy_master_to_weights()
            yield shard

    @contextmanager
    def opened_state(self, shard: OptimizerShard, write: bool = False) -> Iterator[list[State]]:
        self._follow_state()
        states: list[State] = [{} for _ in shard.bucket.params]
        for local in self._locals[shard]:
            states[local.position] = self._merged_state(local.param)
        yield states
        if write:
            for local in self._locals[shard]:
                self._store_state(shard, local.param, states[local.position])
            self._take_fingerprints()

    def load(self, states: Mapping[Tensor, State]) -> None:
        for shard in self.shards:
            with self.opened_state(shard, write=True) as own:
                for param, position, *_ in self._locals[shard]:
                    given = states.get(param, {}).items()
                    own[position] = {name: self._fitted(shard, position, name, value) for name, value in given}

    def holder_of(self, name: str) -> Optimizer:
        return self._stateful.get(split_name(name)[0], self.optimizer)

    def offload(self, pinned: bool, masters: bool, state: bool) -> None:
        self._is_state_offloaded |= state
        super().offload(pinned, masters, state)

    def reload(self) -> None:
        self._is_state_offloaded = False
        super().reload()

    def nbytes(self, shard: OptimizerShard) -> int:
        with self.opened_state(shard) as states:
            return shard.nbytes + sum(v.nbytes for state in states for v in state.values() if isinstance(v, Tensor))

    def after_move(self) -> None:
        self._follow_state()
        for shard in self.shards:
            for local in self._locals[shard]:
                self._store_state(shard, local.param, self._merged_state(local.param))  # It moves them to the device.
        self._take_fingerprints()

    def close(self) -> None:
        for part in self._stateful.values():
            part.state.clear()
        self._locals.clear()
        self._ranges.clear()
        self._take_fingerprints()

    # The parameters, while the optimizer's code runs.

    def _groups_for_this_rank(self, params: Collection[Parameter]) -> ExitStack:
        stack = ExitStack()
        if self._remote:
            stack.enter_context(groups_limited_to(self._parts.values(), params))
            return stack
        # The groups stay complete, for rules that go by position. Stage 3 has no values for the frozen parameters.
        members = (param for group in self.optimizer.param_groups for param in group["params"])
        frozen = [param for param in members if type(param) is not parameter_type(param)]
        stack.enter_context(data_replaced(frozen, [param.new_empty(0) for param in frozen]))
        return stack

    def _cut(self, shard: OptimizerShard, flat: Tensor) -> list[Tensor]:
        return [flat[local.part].view(local.shape) for local in self._locals[shard]]

    def _collect_master(self, shard: OptimizerShard) -> Tensor:
        with shard.opened_master() as master:
            return self._collect(shard, master)

    @torch.no_grad()
    def _set_grads(self, shard: OptimizerShard, factor: Tensor, keeps_gradients: bool) -> None:
        with shard.gradient.opened() as grad:
            scaled = grad.to(shard.master_dtype, copy=True).mul_(factor.to(grad.device))
        if not keeps_gradients:
            shard.gradient.clear()
        is_updated = shard.which_to_update()
        for local, grad in zip(self._locals[shard], self._cut(shard, self._collect(shard, scaled)), strict=True):
            local.param.grad = grad if is_updated[local.position] else None

    def _store_grads(self, shard: OptimizerShard, flat: Tensor, factor: Tensor) -> None:
        for local, view in zip(self._locals[shard], self._cut(shard, flat), strict=True):
            if local.param.grad is not None:
                view.copy_(local.param.grad)
        own = self._distribute(shard, flat).to(factor.device) / factor
        shard.gradient.write(shard.gradient.read(widened=True).copy_(own))

    def _collect(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        """From this rank's shard of a flat tensor, the part of it that this rank updates."""
        return values

    def _distribute(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        """The reverse of `_collect`."""
        return values

    # The state.

    def _unmark_state(self) -> None:
        """The optimizer's own code takes its range for the full tensor."""
        while self._marked:
            self._marked.pop().__class__ = Tensor

    def _take_fingerprints(self) -> None:
        """The state goes back to user code."""
        with without_subclass_dispatch():
            self._marked = [
                StateShard.of(value, shape, span)
                for part in self._stateful.values()
                for param, (shape, span) in self._ranges.items()
                for value in part.state.get(param, {}).values()
                if type(value) in (Tensor, StateShard) and value.shape == (span.numel,)
            ]
        self._fingerprints = {prefix: Fingerprint(part.state) for prefix, part in self._stateful.items()}

    def _follow_state(self) -> None:
        """See Note [Edits to the state]."""
        if all(self._fingerprints[prefix].matches(part.state) for prefix, part in self._stateful.items()):
            return
        known = {address for fingerprint in self._fingerprints.values() for address in fingerprint.addresses}
        for shard in self.shards:
            self._fit_state(shard, known)
        self._add_remote_entries()
        self._take_fingerprints()

    def _fit_state(self, shard: OptimizerShard, known: Collection[int]) -> None:
        """Give this rank's shapes, dtype and device to the values whose addresses are not `known`."""
        for param, position, *_ in self._locals[shard]:
            state = self._merged_state(param)
            fitted = {
                name: self._fitted(shard, position, name, value)
                for name, value in state.items()
                if address_of(value) not in known or (isinstance(value, Tensor) and not value.numel())
            }
            if fitted:
                self._store_state(shard, param, state | fitted)

    def _fitted(self, shard: OptimizerShard, position: int, name: str, value: object) -> object:
        if not isinstance(value := as_plain(value), Tensor):
            return value
        if is_step(name):
            return value.clone()
        dtype = shard.master_dtype if value.is_floating_point() else value.dtype
        return self._own_range(shard, position, name, value.detach()).to(shard.compute_device, dtype, copy=True)

    def _add_remote_entries(self) -> None:
        """Let an edit such as `del optimizer.state[param]` work on every rank. This rank's part of it is empty."""
        for param, (shape, device) in self._remote.items():
            for prefix in self._groups_of[param]:
                self._stateful[prefix].state[param] = LazyState.of(partial(_no_elements, shape, device))

    def _drop_remote_entries(self) -> None:
        for param in self._remote:
            for prefix in self._groups_of[param]:
                self._stateful[prefix].state.pop(param, None)

    def _merged_state(self, param: Tensor) -> State:
        merged: State = {}
        for prefix in self._groups_of[param]:
            state = self._stateful[prefix].state.get(param, {})
            merged |= {f"{prefix}{name}" if prefix else name: as_plain(value) for name, value in state.items()}
        return {name: value for name, value in merged.items() if not is_host_copy(name)}

    def _store_state(self, shard: OptimizerShard, param: Tensor, merged: State) -> None:
        device = "cpu" if self._is_state_offloaded else shard.compute_device
        groups = self._groups_of[param]
        states: dict[str, State] = {prefix: {} for prefix in groups}
        for name, value in merged.items():
            prefix, key = split_name(name) if isinstance(name, str) else ("", name)
            if prefix not in groups:
                prefix, key = "", name
            if isinstance(value, Tensor) and (not is_step(name) or self._counts_on_device(prefix, groups[prefix])):
                value = value.to(device)
            states[prefix][key] = value
        for prefix, state in states.items():
            held = self._stateful[prefix].state
            if state or param in held:  # Some optimizers take an entry, even an empty one, to mean that it is set up.
                held.setdefault(param, {}).clear()
                held[param].update(state)

    def _counts_on_device(self, prefix: str, index: int) -> bool:
        """torch's optimizers read step counts on the host, unless their kernels do so on the device."""
        groups = self._stateful[prefix].param_groups[index : index + 1]  # User code may have removed the group.
        return any(group.get("fused") or group.get("capturable") for group in groups)


class FullTensorUpdate(SliceUpdate):
    """For optimizers that treat each tensor by itself, such as Muon and Lamb: each bucket has one rank that steps it.

    The masters stay sharded. In a step they and the gradients go to that rank, and the new values come back.
    """

    _state_is_flat = False

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._owners: dict[OptimizerShard, int] = {}
        self._loads: dict[tuple[int, ...], list[int]] = {}  # For each group of ranks, how many elements each owns.

    def add_shards(self, shards: Sequence[OptimizerShard]) -> None:
        for shard in sorted(shards, key=lambda shard: -shard.numel):
            if shard.bucket.sharding.weights and shard.bucket.sharding.replicas:
                raise UnsupportedError(
                    f"{type(self.optimizer).__name__} needs full tensors, which does not work with "
                    "zero_hpz_partition_size."
                )
            group = _holders(shard)
            load = self._loads.setdefault(tuple(group.global_ranks), [0] * group.size)
            self._owners[shard] = load.index(min(load))
            load[self._owners[shard]] += shard.numel
        super().add_shards(shards)

    def span(self, shard: OptimizerShard, position: int) -> Span:
        layout = shard.bucket.layout
        return layout.overlap(position, slice(0, layout.numel if self._is_owner(shard) else 0))

    def state_shape(self, shard: OptimizerShard, position: int) -> tuple[int, ...]:
        return shard.bucket.layout.shapes[position] if self._is_owner(shard) else (0,)

    def close(self) -> None:
        super().close()
        self._owners.clear()

    def _is_owner(self, shard: OptimizerShard) -> bool:
        return self._owners[shard] == _holders(shard).rank

    def _sizes(self, shard: OptimizerShard) -> tuple[list[int], list[int]]:
        """What this rank exchanges with each rank: as a holder of a shard, and as the owner."""
        ranks = range(_holders(shard).size)
        as_holder = [shard.numel * (rank == self._owners[shard]) for rank in ranks]
        return as_holder, [shard.numel * self._is_owner(shard) for _ in ranks]

    def _collect(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        sent, received = self._sizes(shard)
        own = values.to(shard.bucket.memory.device)
        full = own.new_empty(sum(received))
        _holders(shard).all_to_all(full, own, f"the optimizer's share of {shard.bucket.label}", received, sent).wait()
        return full.to(values.device)

    def _distribute(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        received, sent = self._sizes(shard)
        full = values.to(shard.bucket.memory.device)
        own = full.new_empty(shard.numel)
        _holders(shard).all_to_all(own, full, f"the new weights of {shard.bucket.label}", received, sent).wait()
        return own


class ReplicatedUpdate(FullTensorUpdate):
    """For optimizers that combine their parameters, such as Prodigy and SAM: every rank steps all of them."""

    is_state_replicated = True

    def _is_owner(self, shard: OptimizerShard) -> bool:
        return True

    def _collect(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        own = values.to(shard.bucket.memory.device)
        full = own.new_empty(shard.bucket.layout.numel)
        _holders(shard).all_gather(full, own, f"the optimizer's copy of {shard.bucket.label}").wait()
        return full.to(values.device)

    def _distribute(self, shard: OptimizerShard, values: Tensor) -> Tensor:
        return values[shard.bucket.state_range]


@contextmanager
def data_replaced(params: Sequence[Parameter], values: Sequence[Tensor]) -> Iterator[None]:
    """Give parameters other values for a while, without stage 3's guard. A graph that has saved them stays valid."""
    with without_subclass_dispatch():
        before = [(type(param), param.data) for param in params]
        versions = preserve_version_counters(params)
    with versions:
        try:
            for param, value in zip(params, values, strict=True):
                param.__class__ = parameter_type(param)
                param.data = value
            yield
        finally:
            with without_subclass_dispatch():
                for param, (kind, data) in zip(params, before, strict=True):
                    param.data = data
                    param.__class__ = kind


def _drop_grads(params: Sequence[Parameter]) -> None:
    for param in params:
        param.grad = None


def _no_elements(shape: tuple[int, ...], device: torch.device, _name: str) -> Tensor:
    return StateShard.of(torch.empty(0, device=device), shape, Span(0, 0, 0))


def _holders(shard: OptimizerShard) -> Group:
    group = shard.bucket.sharding.weights or shard.bucket.sharding.replicas
    assert group is not None
    return group
