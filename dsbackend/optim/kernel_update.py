"""The update of the shards when a kernel does exactly what the optimizer's own step would."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsbackend.device.memory import as_real
from dsbackend.device.targets import Tier
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer
from dsbackend.optim.background_update import BackgroundUpdates, can_run_in_background, run_in_turn
from dsbackend.optim.kernel_rules import Kernel, Rule
from dsbackend.optim.shard import OptimizerShard, take_in_edits
from dsbackend.optim.state_buffers import for_kernel, opened_values, read_values
from dsbackend.optim.state_edits import LazyState, Snapshot, State, address_of
from dsbackend.optim.state_shard import StateShard, as_plain
from dsbackend.optim.state_view import StateView
from dsbackend.optim.update import Update
from dsbackend.zero.policy import OptimizerDtypes


class _View(NamedTuple):
    tensor: Tensor
    address: int

    @property
    def is_intact(self) -> bool:
        """False if user code has replaced its `data`."""
        return address_of(self.tensor) == self.address


class KernelUpdate(Update):
    """One pass per shard unscales, clips, updates, and writes the weights that will be sent.

    The optimizer's own `step` never runs. Its `state` holds views of the shards' flat buffers and of one tensor of step
    counts. See Note [Edits to the state].
    """

    makes_own_state = False

    def __init__(self, optimizer: Optimizer, rule: Rule, dtypes: OptimizerDtypes, in_background: bool) -> None:
        """With `in_background`, `apply` does not wait for the host's kernels. See Note [Updates in the background]."""
        super().__init__(optimizer)
        self.rule = rule
        self._dtypes = dtypes
        self._in_background = in_background
        self._background = BackgroundUpdates()
        self._steps = torch.zeros(0, dtype=torch.float32, device="cpu")  # For each parameter, through all shards.
        self._indices: dict[OptimizerShard, slice] = {}  # Where a shard's parameters are in `_steps`.
        self._is_updated: list[bool] = []  # Which of them the last `apply` has updated.
        self._views: dict[Tensor, dict[str, _View]] = {}  # What was put into each entry of `optimizer.state`.
        self._snapshot = Snapshot({}, [])

    @property
    def can_cancel_on_device(self) -> bool:
        return all(shard.is_on_device for shard in self.shards)

    def add_shards(self, shards: Sequence[OptimizerShard]) -> None:
        count = len(self._steps)
        for shard in shards:
            self._indices[shard] = slice(count, count + len(shard.groups))
            count += len(shard.groups)
        self._steps = torch.cat([self._steps, self._steps.new_zeros(count - len(self._steps))])
        self.shards += shards
        for shard in self.shards:
            self._allocate_state(shard)
        self.after_move()

    def _apply(self, factor: Tensor) -> Iterator[OptimizerShard]:
        self._background.wait()
        self._follow_state()
        take_in_edits([shard for shard in self.shards if not shard.updates_weights_in_place])
        is_updated = {shard: shard.which_to_update() for shard in self.shards}
        self._is_updated = list(chain.from_iterable(is_updated.values()))
        steps = self._steps.tolist()
        # The host's copy comes first, while the device has no updates queued to wait for.
        factors = {device: factor.to(device) for device in {shard.compute_device for shard in self.shards}}

        def opened(shard: OptimizerShard) -> AbstractContextManager[list[Kernel]]:
            if self._allocate_state(shard):  # A scheduler may have switched momentum on.
                self._show_state(shard)
            shard.bucket.notice_edits()
            return self._opened(shard, factors[shard.compute_device], steps[self._indices[shard]], is_updated[shard])

        in_background = dict.fromkeys(filter(can_run_in_background, self.shards) if self._in_background else ())
        for shard in in_background:
            self._background.start(shard, opened(shard), self._state_views(shard))
        for shard, following in zip_longest(self.shards, self.shards[1:]):
            if shard not in in_background:
                shard.prefetch()
                if following:
                    following.prefetch()
                with opened(shard) as kernels:
                    run_in_turn(kernels)
            yield shard
        self._background.wait_for_aliased()

    def count_step(self) -> None:
        self._steps += 1 if all(self._is_updated) else torch.tensor(self._is_updated, device="cpu")

    @contextmanager
    def opened_state(self, shard: OptimizerShard, write: bool = False) -> Iterator[list[State]]:
        self._background.wait()
        if self._take_in_state(shard):  # This shard's alone, since a save or a load opens them all in turn.
            self._show_state(shard)
        steps = self._steps[self._indices[shard]]
        with ExitStack() as stack:
            flats = {name: stack.enter_context(opened_values(shard.state, name, write)) for name in shard.state}
            states = [
                {**self._views_of(shard, position, flats), "step": int(step)}
                for position, step in enumerate(steps.tolist())
            ]
            yield states
        if write:
            steps.copy_(steps.new_tensor([float(state["step"]) for state in states]))

    def load(self, states: Mapping[Tensor, State]) -> None:
        for shard in self.shards:
            for param in shard.bucket.params:
                self.optimizer.state[param] = dict(states.get(param, {}))
        self.after_move()

    @torch.inference_mode(False)
    @torch.no_grad()
    def after_move(self) -> None:
        self._background.wait()
        self._snapshot = Snapshot({}, [])  # Each replaced view is freed as soon as it has been dealt with.
        for shard in self.shards:
            self._take_in_state(shard)
        for shard in self.shards:
            self._show_state(shard)
        buffers = [buffer.tensor for shard in self.shards if shard.has_state_views for buffer in shard.state.values()]
        self._snapshot = Snapshot(self.optimizer.state, [self._steps, *(flat for flat in buffers if flat is not None)])

    def close(self) -> None:
        self._background.close()
        super().close()
        self._indices.clear()
        self._views.clear()
        self._snapshot = Snapshot({}, [])

    def _follow_state(self) -> None:
        if not self._snapshot.matches(self.optimizer.state):
            self.after_move()

    def _take_in_state(self, shard: OptimizerShard) -> bool:
        """Write what has been replaced in `optimizer.state` to the buffers. What has been deleted starts afresh.

        Returns whether there was any such change.
        """
        has_changes = False
        with ExitStack() as stack:
            flats: dict[str, Tensor] = {}
            for position, param in enumerate(shard.bucket.params):
                entry = self.optimizer.state.get(param, {})
                group = self.optimizer.param_groups[shard.groups[position]]
                names = self.rule.state_names(group)
                changes = self._changes(param, entry, names)
                has_changes |= bool(changes)
                if "step" in changes or (names and all(changes.get(name, 0) is None for name in names)):
                    step = _step_of(entry, names)
                    self._detach_view(param, "step")
                    self._steps[self._indices[shard].start + position] = step
                for name in changes.keys() & shard.state.keys():
                    if name not in flats:
                        flats[name] = stack.enter_context(opened_values(shard.state, name, write=True))
                    own = flats[name][shard.span(position).in_shard].view(self.state_shape(shard, position))
                    value = changes[name]
                    if value is not None:
                        value = self._checked(shard, position, name, value)
                    self._detach_view(param, name)
                    _ = own.fill_(self.rule.initial_value(name, group)) if value is None else own.copy_(value)
        return has_changes

    def _changes(self, param: Tensor, entry: State, names: Sequence[str]) -> State:
        """The values in `entry` that are not our views. Those that have been deleted are None."""
        views = self._views.get(param)
        if views is None and not entry:
            return {}  # The parameter has just joined, and its buffers are fresh.
        changes = {}
        for name in ("step", *names):
            value = dict.get(entry, name)
            view = views.get(name) if views else None
            if not (value is view.tensor and view.is_intact if view else value is None and _is_unread(entry, name)):
                changes[name] = as_plain(value)
        return changes

    def _detach_view(self, param: Tensor, name: str) -> None:
        """User code may have kept a view that it has replaced, to put it back later. So that keeps its values."""
        if (view := self._views.get(param, {}).pop(name, None)) and view.is_intact:
            view.tensor.data = as_plain(view.tensor).clone()

    def _checked(self, shard: OptimizerShard, position: int, name: str, value: object) -> Tensor:
        shape = self.state_shape(shard, position)
        own = self._own_range(shard, position, name, value) if isinstance(value, Tensor) else None
        if own is None or own.shape != shape:
            got = f"a {type(value).__name__}" if own is None else f"a tensor of shape {list(own.shape)}"
            raise UsageError(
                f"The optimizer's state {name!r} for a parameter of {shard.bucket.label} was set to {got}. It needs "
                f"the parameter's shape, {list(shard.bucket.layout.shapes[position])}, or this rank's, {list(shape)}."
            )
        return own

    def _show_state(self, shard: OptimizerShard) -> None:
        """Put our views into `optimizer.state`. The entries stay the same dicts, and keep any other keys."""
        is_lazy = not shard.has_state_views
        flats = {name: b.tensor for name, b in shard.state.items() if b.tensor is not None and not is_lazy}
        steps = self._steps[self._indices[shard]]
        for position, (param, step) in enumerate(zip(shard.bucket.params, steps, strict=True)):
            mark = _marker(shard, position)
            views = {name: mark(view) for name, view in self._views_of(shard, position, flats).items()}
            if shard.target.tier is Tier.DEVICE and not shard.bucket.memory.host_is_device:
                views = {name: self._movable(param, name, view) for name, view in views.items()}
            views = {"step": step, **views}
            entry = self.optimizer.state.get(param, {})
            others = {name: value for name, value in dict.items(entry) if name != "step" and name not in shard.state}
            if is_lazy:
                part, shape = shard.span(position).in_shard, self.state_shape(shard, position)
                names = self.rule.state_names(self.optimizer.param_groups[shard.groups[position]])
                entry = LazyState.of(partial(_read_state, shard.state, part, shape, mark), shard.state.keys() & names)
            elif isinstance(entry, LazyState):
                entry = {}
            dict.clear(entry)
            entry.update(views | others)
            self.optimizer.state[param] = entry
            self._views[param] = {name: _View(view, address_of(view)) for name, view in views.items()}

    def _movable(self, param: Tensor, name: str, view: Tensor) -> StateView:
        """A view that user code has kept stays the same object, so that it does not hold the old memory."""
        old = self._views.get(param, {}).get(name)
        if old and old.is_intact and isinstance(old.tensor, StateView):
            old.tensor.point_at(view)
            movable = old.tensor
        else:
            movable = view if isinstance(view, StateView) else StateView.around(view)
        movable.find_mover = weakref.WeakMethod(self._move_state)
        return movable

    def _move_state(self, to_host: bool) -> None:
        """User code has moved one of the state's tensors."""
        memory = self.shards[0].bucket.memory
        if to_host:
            self.offload(pinned=True, masters=False, state=True)
            memory.trim()
        else:
            self.reload()
        memory.wait_for_copies()

    def _views_of(self, shard: OptimizerShard, position: int, flats: Mapping[str, Tensor]) -> State:
        names = self.rule.state_names(self.optimizer.param_groups[shard.groups[position]])
        part = shard.span(position).in_shard
        return {name: flats[name][part].view(self.state_shape(shard, position)) for name in names if name in flats}

    def _allocate_state(self, shard: OptimizerShard) -> bool:
        """Returns whether the groups need state that the shard did not have."""
        groups = self.optimizer.param_groups
        wanted = dict.fromkeys(name for group in shard.distinct_groups for name in self.rule.state_names(groups[group]))
        missing = [name for name in wanted if name not in shard.state]
        for name in missing:
            buffer = shard.add_state(name, self._dtypes)
            for group, part in shard.group_segments:
                if value := self.rule.initial_value(name, groups[group]):
                    with buffer.opened(write=True) as flat:
                        as_real(flat[part]).fill_(value)
        return bool(missing)

    def _state_views(self, shard: OptimizerShard) -> list[Tensor]:
        entries = (self._views[param] for param in shard.bucket.params)
        return [view.tensor for views in entries for name, view in views.items() if name != "step"]

    @contextmanager
    def _opened(
        self, shard: OptimizerShard, factor: Tensor, steps: list[float], is_updated: list[bool]
    ) -> Iterator[list[Kernel]]:
        """The calls that update the shard. Once they have run, the exit sends the new weights where they belong."""
        is_in_place = shard.updates_weights_in_place
        with ExitStack() as stack:
            grad = stack.enter_context(shard.gradient.opened())
            master = stack.enter_context(shard.opened_master(write=True))
            weights = stack.enter_context(shard.opened_weights(scratch=grad))
            state = {name: stack.enter_context(buffer.opened(write=True)) for name, buffer in shard.state.items()}
            if weights is not None and not is_in_place and not all(is_updated):
                grad = grad.clone()  # It may be what the new weights are written to.
                weights.copy_(master)
            # Ranks with copies of a weight must round it alike, and their buckets may have other labels.
            label = shard.gradient.spec.tie or shard.bucket.tag
            kernels = []
            for group, count, part in _segments_to_update(shard, steps, is_updated):
                step = int(count) + 1
                kernel = self.rule.bind(
                    self.optimizer.param_groups[group],
                    step,
                    as_real(master[part]),
                    as_real(grad[part]),
                    {name: for_kernel(name, flat, part) for name, flat in state.items()},
                    grad_scale=factor,
                    out=None if weights is None else as_real(weights[part]),
                    seed=zlib.crc32(f"{step} {label} {shard.bucket.state_range.start + part.start}".encode()),
                    keep_edits=is_in_place,
                )
                kernels.append(kernel)
            yield kernels


def _segments_to_update(
    shard: OptimizerShard, steps: list[float], is_updated: list[bool]
) -> list[tuple[int, float, slice]]:
    """The ranges that take one kernel call each, with their group and step count."""
    if all(is_updated) and steps.count(steps[0]) == len(steps):
        return [(group, steps[0], part) for group, part in shard.group_segments]
    segments = shard.segments(zip(shard.groups, steps, is_updated, strict=True))
    return [(group, count, part) for (group, count, is_due), part in segments if is_due]


def _marker(shard: OptimizerShard, position: int) -> Callable[[Tensor], Tensor]:
    """What makes this rank's range of a parameter's state into the tensor that user code gets."""
    if shard.bucket.sharding.num_shards == 1:
        return as_plain
    shape, span = shard.bucket.layout.shapes[position], shard.span(position)
    return lambda view: StateShard.of(StateView.around(view), shape, span)


def _is_unread(entry: State, name: str) -> bool:
    """Whether the entry lacks the tensor because it is on disk or quantized, and not because it was deleted."""
    return isinstance(entry, LazyState) and name in entry.unread


def _step_of(entry: State, names: Sequence[str]) -> float:
    """torch's SGD counts no steps. Its first is the one that finds no momentum, and sets that to the gradient."""
    if names and all(dict.get(entry, name) is None and not _is_unread(entry, name) for name in names):
        return 0
    return float(dict.get(entry, "step", 1 if names else 0))


def _read_state(
    buffers: Mapping[str, Buffer], part: slice, shape: tuple[int, ...], mark: Callable[[Tensor], Tensor], name: str
) -> Tensor:
    return mark(read_values(buffers, name, part).view(shape))
