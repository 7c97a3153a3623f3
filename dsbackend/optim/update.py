"""The update of the shards when a kernel can stand in for the optimizer, and the interface of all updates."""

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsbackend.device.node import share_of_cores
from dsbackend.device.targets import Tier
from dsbackend.optim.nested import split_name
from dsbackend.optim.rules import Rule
from dsbackend.optim.shard import Shard, take_in_edits
from dsbackend.sharding.layout import Span

State = dict[str, Any]


def is_step(name: object) -> bool:
    return isinstance(name, str) and split_name(name)[1] == "step"


class Update(ABC):
    """A way to apply `optimizer` to the shards. Hyperparameters stay in its groups, where schedulers write them."""

    makes_own_state: bool  # Whether state appears only as the optimizer makes it, or is allocated from the start.

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        self.optimizer, self.shards = optimizer, shards
        self.is_offloaded = False

    @property
    def can_cancel_on_device(self) -> bool:
        """Whether `apply` does nothing for a factor of NaN, so that the host need not know of an overflow first."""
        return False

    def apply(self, factor: Tensor) -> Iterator[Shard]:
        """Update with the gradients times `factor`, yielding each shard once its weights are written."""
        if self.is_offloaded:
            self.reload()
        if on_disk := [shard for shard in self.shards if shard.target.tier is Tier.DISK]:
            on_disk[0].bucket.memory.trim()  # Backward's idle buffers make room for the state that streams through.
        runs_on_host = any(not s.bucket.memory.host_is_device and s.target.tier is not Tier.DEVICE for s in self.shards)
        with share_of_cores() if runs_on_host else nullcontext():
            yield from self._apply(factor)

    @abstractmethod
    def _apply(self, factor: Tensor) -> Iterator[Shard]: ...

    def offload(self, pinned: bool, masters: bool, state: bool) -> None:
        """Move these to the host until `unpark` or the next update. Call it also after parking weights."""
        self.is_offloaded = True
        for shard in self.shards:
            if masters:
                shard.offload_master(pinned)
            for buffer in shard.state.values() if state else ():
                buffer.offload(pinned)
        self.after_move()

    def reload(self) -> None:
        self.is_offloaded = False
        for shard in self.shards:
            shard.reload()
        self.after_move()

    def nbytes(self, shard: Shard) -> int:
        """What lies in the shard's place: its master, reduced gradient and optimizer state."""
        return shard.nbytes

    def count_step(self) -> None:  # noqa: B027
        """The update was not cancelled."""

    def span(self, shard: Shard, position: int) -> Span:
        """The range of the flattened parameter for which this rank holds optimizer state."""
        return shard.span(position)

    def state_shape(self, shard: Shard, position: int) -> tuple[int, ...]:
        """The shape of that parameter's elementwise state on this rank: flat, unless the rank holds all of it."""
        is_whole = shard.bucket.sharding.num_shards == 1
        return shard.bucket.layout.shapes[position] if is_whole else (self.span(shard, position).numel,)

    @abstractmethod
    def opened_state(self, shard: Shard, write: bool = False) -> AbstractContextManager[list[State]]:
        """Each parameter's state under torch's names. To write, change the tensors in place, and replace scalars."""

    def after_move(self) -> None:  # noqa: B027
        """The shards have new places."""

    def holder_of(self, name: str) -> Optimizer:
        """The optimizer that keeps the state of this name."""
        return self.optimizer

    def close(self) -> None:
        self.optimizer.state.clear()

    def load(self, states: Mapping[Tensor, State]) -> None:
        """Take in state by parameter. An elementwise tensor may be whole, or just this rank's range."""
        for shard in self.shards:
            with self.opened_state(shard, write=True) as own_states:
                for position, (param, own) in enumerate(zip(shard.bucket.params, own_states, strict=True)):
                    if self.span(shard, position).numel or not self.makes_own_state:
                        self._load_one(shard, position, own, states.get(param, {}))

    def _load_one(self, shard: Shard, position: int, own: State, given: State) -> None:
        span, shape = self.span(shard, position), shard.bucket.layout.shapes[position]
        if given and not self.makes_own_state:
            given = {"step": 1, **given}  # torch's SGD counts no steps, and a first one would overwrite its momentum.
        for name, value in given.items():
            if is_step(name) or not isinstance(value, Tensor):
                own[name] = value.clone() if isinstance(value, Tensor) else value
                continue
            if value.shape == shape:
                value = value.reshape(-1)[span.start : span.stop].view(self.state_shape(shard, position))
            if self.makes_own_state:
                dtype = shard.master_dtype if value.is_floating_point() else value.dtype
                own[name] = value.to(shard.compute_device, dtype, copy=True)
            elif name in own:
                own[name].copy_(value)


class KernelUpdate(Update):
    """One pass per shard unscales, clips, updates, and writes the weights that will be sent.

    The optimizer's own `step` never runs. Its groups keep the model's parameters, and its state shows ours.
    """

    makes_own_state = False

    def __init__(
        self, optimizer: Optimizer, shards: Sequence[Shard], rule: Rule, state_dtype: torch.dtype | None
    ) -> None:
        super().__init__(optimizer, shards)
        self.rule = rule
        self._steps = [0] * len(optimizer.param_groups)
        self._shown_steps = torch.zeros(sum(len(shard.groups) for shard in shards), device="cpu")
        self._shown_at: dict[int, list[int]] = defaultdict(list)  # Where each group's parameters are in that tensor.
        for index, group in enumerate(group for shard in shards for group in shard.groups):
            self._shown_at[group].append(index)
        self._state_dtype = state_dtype
        earlier = {param: state for param, state in optimizer.state.items() if state}
        for shard in shards:
            self._allocate_state(shard)
        if earlier:
            self.load(earlier)
        self.after_move()

    @property
    def can_cancel_on_device(self) -> bool:
        return all(shard.is_on_device for shard in self.shards)

    def _apply(self, factor: Tensor) -> Iterator[Shard]:
        take_in_edits([shard for shard in self.shards if not shard.updates_weights_in_place])
        # The host's copy comes first, while the device has no updates queued to wait for.
        factors = {device: factor.to(device) for device in {shard.compute_device for shard in self.shards}}
        for shard, following in zip_longest(self.shards, self.shards[1:]):
            shard.prefetch()
            if following:
                following.prefetch()
            self._update(shard, factors[shard.compute_device])
            yield shard

    def count_step(self) -> None:
        self._steps = [step + 1 for step in self._steps]
        self._shown_steps += 1

    @contextmanager
    def opened_state(self, shard: Shard, write: bool = False) -> Iterator[list[State]]:
        with ExitStack() as stack:
            flats = {name: stack.enter_context(buffer.opened(write=write)) for name, buffer in shard.state.items()}
            states = [self._views(shard, position, flats) for position in range(len(shard.groups))]
            for state, group in zip(states, shard.groups, strict=True):
                state["step"] = self._steps[group]
            yield states
        if write:
            steps = zip(shard.groups, (int(state["step"]) for state in states), strict=True)
            for group, step in {group: step for group, step in steps if step != self._steps[group]}.items():
                self._steps[group] = step
                self._shown_steps[self._shown_at[group]] = step

    def after_move(self) -> None:
        """Show the state that is in memory as `optimizer.state`."""
        for key in [key for key in self.optimizer.state if isinstance(key, Tensor)]:
            del self.optimizer.state[key]
        steps = iter(self._shown_steps)
        for shard in self.shards:
            in_memory = shard.state.items() if shard.target.tier is not Tier.DISK else ()
            flats = {name: buffer.tensor for name, buffer in in_memory if buffer.tensor is not None}
            for position, param in enumerate(shard.bucket.params):
                self.optimizer.state[param] = {"step": next(steps), **self._views(shard, position, flats)}

    def _views(self, shard: Shard, position: int, flats: Mapping[str, Tensor]) -> State:
        names = self.rule.state_names(self.optimizer.param_groups[shard.groups[position]])
        part, shape = shard.span(position).in_shard, self.state_shape(shard, position)
        return {name: flats[name][part].view(shape) for name in names if name in flats}

    def _allocate_state(self, shard: Shard) -> None:
        groups = self.optimizer.param_groups
        wanted = dict.fromkeys(name for group in set(shard.groups) for name in self.rule.state_names(groups[group]))
        for name in wanted:
            if name not in shard.state:
                dtype = self._state_dtype or torch.promote_types(shard.master_dtype, torch.float32)
                buffer = shard.add_state(name, dtype)
                for group, part in shard.segments:
                    if value := self.rule.initial_value(name, groups[group]):
                        with buffer.opened(write=True) as flat:
                            flat[part] = value

    def _update(self, shard: Shard, factor: Tensor) -> None:
        self._allocate_state(shard)  # A scheduler may have switched momentum on.
        shard.bucket.notice_edits()
        is_in_place = shard.updates_weights_in_place
        with ExitStack() as stack:
            grad = stack.enter_context(shard.gradient.opened())
            master = stack.enter_context(shard.opened_master(write=True))
            weights = stack.enter_context(shard.opened_weights(scratch=grad))
            state = {name: stack.enter_context(buffer.opened(write=True)) for name, buffer in shard.state.items()}
            segments = shard.segments_to_update()
            if segments is not shard.segments and weights is not None and not is_in_place:
                grad = grad.clone()  # It may be what the new weights are written to.
                weights.copy_(master)
            for group, part in segments:
                step = self._steps[group] + 1
                # Ranks with copies of a weight must round it alike, and their buckets may have other labels.
                name = shard.gradient.spec.tie or shard.bucket.tag
                self.rule.apply(
                    self.optimizer.param_groups[group],
                    step,
                    master[part],
                    grad[part],
                    {name: flat[part] for name, flat in state.items()},
                    grad_scale=factor,
                    out=None if weights is None else weights[part],
                    seed=zlib.crc32(f"{step} {name} {shard.bucket.state_range.start + part.start}".encode()),
                    keep_edits=is_in_place,
                )
