"""Stage 3's runtime. It unshards and reduces units in the order of the running pass: see Note [Collective order]."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.device.memory import Memory
from dsbackend.device.targets import Tier
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.sharding.layout import Shape
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.bucket import Bucket, sharded_slot_of
from dsbackend.zero.passes import BackwardPass, Pass, Phase
from dsbackend.zero.policy import Policy
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.sharing import share_in_turn
from dsbackend.zero.stage3.backward_hooks import Call, graph_of
from dsbackend.zero.stage3.evicted import bring_back, evict, is_evicted
from dsbackend.zero.stage3.next_pass import NextPass
from dsbackend.zero.stage3.order import SAME_CALLS_ADVICE, CollectiveOrder, Entry, OrderCursor
from dsbackend.zero.stage3.residency import BACKWARD, FORWARD, HELD, Residency, Unit
from dsbackend.zero.tensor_hooks import register_even_if_frozen, weak_hook

_PARTITIONED_ADVICE = (
    "At ZeRO stage 3 it was partitioned when a custom autograd function took it. Read it as `module.weight` during the "
    "model's forward, or call deepspeed.zero.register_external_parameter(reader, weight)."
)
# Weights that go into shared memory further ahead than this have left the CPU's cache before they are used.
_MAX_SHM_PREFETCH_NUMEL = 8_000_000
# The step waits for what it prefetches, so any more would hold up the first unit's forward.
_UNITS_PREFETCHED_IN_STEP = 2


class ShardedRuntime(Runtime):
    """`ModelHooks` calls it as the model enters and leaves each unit."""

    def __init__(
        self, units: Sequence[Unit], mesh: Mesh, memory: Memory, accumulation: Accumulation, policy: Policy
    ) -> None:
        buckets = [bucket for unit in units for bucket in unit.buckets]
        gradients = [gradient for unit in units for gradient in unit.gradients]
        super().__init__(buckets, gradients, mesh, memory, accumulation, policy)
        self.units = list(units)
        self.config = policy.config
        self.calls: deque[Call] = deque(maxlen=16 * len(units))  # The units' calls since the last backward.
        self._cache_numel = policy.cache_numel
        self._prefetch_numel = policy.prefetch_numel
        if mesh.data.uses_shared_memory:
            self._prefetch_numel = min(self._prefetch_numel, _MAX_SHM_PREFETCH_NUMEL)
        self._cursor: OrderCursor | None = None
        self._outstanding: Callable[[], Iterable[Entry]] = tuple  # What the cursor's pass has yet to reduce.
        self._next_pass = NextPass(self.units, mesh.data, self.unreserve)
        # Without a cache, or with offloaded weights, the user wants the device's memory free between steps.
        self._prefetches_in_step = policy.cache_numel > 0 and memory.resolve(policy.weight_target).tier is Tier.DEVICE
        self._first_pass = ""  # The one that followed the last update. The same is expected after the next.
        self._is_first_pass = True
        self._last_pass = ""  # It decides what the cache holds, and so what the next pass must gather.
        self._held_units: dict[Unit, None] = {}  # A forward has held these since the last update, so backward does.
        self._reshaped: list[Bucket] = []  # Those with a partitioned parameter that has been given its full shape.
        self._evicted: list[Bucket] = []
        self._has_reduced = False  # Whether the running backward has found any `param.grad` to reduce.
        self._watch_buckets()

    def _watch_buckets(self) -> None:
        self.unit_of = {bucket: unit for unit in self.units for bucket in unit.buckets}
        self._bucket_by_tag = {bucket.tag: bucket for bucket in self.buckets}
        self._residency = Residency(self.units, self._cache_numel, partial(graph_of, self.calls))
        self._numels = [unit.numel for unit in self.units]
        self._orders: dict[tuple[str, str], CollectiveOrder] = defaultdict(CollectiveOrder)
        with_gradients = {gradient.bucket for gradient in self.gradients}
        for bucket in self.buckets:
            for position, param in enumerate(bucket.params):
                if param.requires_grad or bucket in with_gradients:
                    hook = weak_hook(self._before_gradient, bucket.tag, position)
                    self._handles.append(register_even_if_frozen(param, param.register_hook, hook))

    def prepare_to_regroup(self, buckets: Collection[Bucket]) -> None:
        super().prepare_to_regroup(buckets)
        held_units = self._held_units.copy()
        self.weights_will_change()
        self._held_units = held_units
        # The backward of an earlier forward may be yet to come, and will read the old storage without gathering it.
        awaits_backward = not isinstance(self._pass, BackwardPass) and bool(self.calls or held_units)
        is_needed = control.all_reduce_flags(self.mesh.data, awaits_backward, 1, "the start of training")
        for bucket in buckets if is_needed else ():
            bucket.start_unshard()
            bucket.to_unsharded()

    @contextmanager
    def user_pass(self, name: str) -> Iterator[None]:
        self.begin_forward(name)
        try:
            yield
        except BaseException:
            self.end_forward(has_failed=True)
            raise
        self.end_forward(has_failed=False)

    @property
    def in_forward(self) -> bool:
        return self.phase is Phase.FORWARD

    @property
    def is_all_gathered(self) -> bool:
        """Whether GatheredParameters holds all of the model."""
        return all(len(bucket.gather_counts) == len(bucket.params) for bucket in self.buckets if bucket.is_sharded)

    def begin_forward(self, module_name: str) -> None:
        self.check_open()
        if torch.is_grad_enabled():
            self.before_training_forward()
        if isinstance(self._pass, BackwardPass):
            self.calls.clear()
        forward = Pass(self._forward_only, builds_graph=torch.is_grad_enabled())
        kind = "the forward" if forward.builds_graph else "the gradient-free forward"
        self._begin_pass(forward, f"{kind} of {module_name}", forward.builds_graph or self._residency.fits_in_cache)
        self.phase = self.phase.move_to(Phase.FORWARD)
        self._pass = forward

    def end_forward(self, has_failed: bool) -> None:
        self.phase = self.phase.move_to(Phase.IDLE)
        if has_failed:
            return  # The error comes first. If user code goes on, the next pass finishes this one.
        self._finish_pass()
        for unit in self.units:
            if unit.uses and unit not in self._held_units:
                self._residency.release(unit, HELD)

    def acquire(self, unit: Unit, use: int) -> None:
        self._residency.claim(unit, use)
        if unit.is_unsharded:
            return
        if self._cursor:
            self._cursor.begin()
        if unit.reservations or not unit.is_resident:
            assert self._cursor is not None
            self._cursor.advance_to(Entry(False, unit.index))
        self._residency.to_unsharded(unit)

    def acquire_to_run(self, unit: Unit, use: int) -> None:
        """User code is about to see the unit's weights, and may write to them."""
        self.acquire(unit, use)
        for bucket in unit.sharded_buckets:
            bucket.expect_writes()

    @classmethod
    def meet_ranks(cls, place: str) -> None:
        """Every rank calls it before collectives of the model's own. See Note [Collective order]."""
        for runtime in list(cls._open.values()):
            if isinstance(runtime, cls) and runtime._cursor and runtime.in_pass:
                with without_subclass_dispatch():
                    runtime._cursor.meet(place)

    def release_after_forward(self, unit: Unit) -> None:
        self._residency.release(unit, FORWARD, self._has_gathered_all)

    def hold(self, unit: Unit) -> None:
        """Unshard a unit until the end of backward, or until the end of a forward that builds no graph."""
        self.acquire_to_run(unit, HELD)
        unit.free_duplicate_shards()
        if self.in_forward and (self._pass.builds_graph or torch.is_grad_enabled()):
            self._held_units[unit] = None

    def hold_in_pass(self, bucket: Bucket) -> bool:
        if self.in_pass:
            self.hold(self.unit_of[bucket])
        return self.in_pass

    def enter_backward_of(self, unit: Unit) -> None:
        if self.in_forward or torch.is_grad_enabled():
            # `autograd.grad` within a forward, or with create_graph: new nodes use the weights and pass no hook.
            self.acquire(unit, HELD)
            self._held_units[unit] = None
            self._pass.builds_graph = True
        else:
            self.acquire(unit, BACKWARD)

    def leave_backward_of(self, unit: Unit) -> None:
        cursor, reduction = self._cursor, Entry(True, unit.index)
        with without_subclass_dispatch():  # The guard would slow every read of a `grad`.
            is_due = self._is_reducing(self._pass) and any(each.has_unreduced for each in unit.gradients)
            if cursor and is_due and unit.has_aliased_shards:
                # Resharding allocates those again, so the buffer of an earlier reduction goes first.
                cursor.stop_before(reduction)
                self.accumulated.reductions.make_room_for(*unit.gradients)
            self._residency.release(unit, BACKWARD, self._has_gathered_all)
            if cursor and is_due:
                cursor.advance_to(reduction)
            _drop_untrained_gradients(unit)

    def notice_backward(self) -> None:
        super().notice_backward()
        if self.in_backward and isinstance(self._pass, BackwardPass) and not self._pass.has_seen_graph:
            self._pass.has_seen_graph = True
            for call in self.calls:
                if call.is_entered_past_outputs:
                    self.acquire(call.unit, HELD)

    def run_backward(self, loss: Tensor, **options: Any) -> None:
        try:
            super().run_backward(loss, **options)
        except RuntimeError as error:
            if found := re.search(r"got \[0\] but expected .*(\[[\d, ]*\])", str(error)):
                shape = tuple(json.loads(found[1]))
                owners = " or ".join([bucket.label for bucket in self.buckets if shape in bucket.layout.shapes][:4])
                what = f"an empty parameter of {owners}, whose shape is {list(shape)}"
                raise UsageError(f"The loss depends on {what}. {_PARTITIONED_ADVICE}") from error
            raise

    def _finish_reductions(self) -> None:
        self._finish_pass()
        for gradient in self.gradients if self.accumulated.has_unreduced else ():
            self.accumulated.reductions.start(gradient)
        self.accumulated.has_unreduced = False
        super()._finish_reductions()

    def _is_reducing(self, running: Pass) -> bool:
        return not (running.is_partial or self.accumulation.is_coalescing)

    @property
    def _has_gathered_all(self) -> bool:
        return self._cursor is not None and not self._cursor.has_gathers_left

    def share_updates(self, updated: Iterable[Bucket]) -> None:
        """Also gather the first units of the next pass, while the later ones are updated."""
        self._is_first_pass = True
        if not (self._first_pass and self._prefetches_in_step and self._next_pass.is_due()):
            super().share_updates(updated)
            return
        stale = {gradient.bucket for gradient in self.gradients if gradient.is_trained}
        self._residency.is_caching = False
        with self._next_pass.prefetching(self._new_cursor(self._first_pass, after="")) as cursor:

            def is_due(unit: int) -> bool:
                has_room = len(cursor.reserved_units) < _UNITS_PREFETCHED_IN_STEP
                return has_room and stale.isdisjoint(self.units[unit].sharded_buckets)

            for bucket in share_in_turn(updated):
                stale.discard(bucket)
                cursor.prefetch_before_pass(is_due)

    def drop_gathered(self) -> None:
        self._next_pass.cancel()
        self._residency.clear_cache()

    def evict_persistent(self) -> None:
        if self.in_pass or self.grads.is_shown:
            return
        self._evicted = [
            bucket for bucket in self.buckets if bucket.sharding.is_persistent and not bucket.gather_counts
        ]
        for bucket in self._evicted:
            evict(bucket)

    def _bring_back_evicted(self) -> None:
        while self._evicted:
            if is_evicted(bucket := self._evicted.pop()):
                bring_back(bucket)

    def weights_will_change(self) -> None:
        self._bring_back_evicted()
        if any(bucket.gather_counts for bucket in self.buckets):
            raise UsageError(
                "The weights cannot be updated or loaded inside deepspeed.zero.GatheredParameters, whose copies would "
                "go stale. Leave the context first."
            )
        self._finish_pass()
        self._release_everything()
        self._last_pass = ""

    def close(self, because: str) -> None:
        if not self.is_closed:
            self._bring_back_evicted()
            self._release_everything()
            for bucket in self.buckets:
                bucket.free_unsharded()
        super().close(because)

    # What the collective order calls.

    def reserve(self, unit: int) -> bool:
        return self._residency.reserve(self.units[unit])

    def unreserve(self, unit: int) -> None:
        self._residency.unreserve(self.units[unit])

    def prepare(self, unit: int) -> None:
        for bucket in self.units[unit].buckets:
            bucket.writes.prefetch()

    def reduce(self, unit: int) -> bool:
        gradients = self.units[unit].gradients
        self.accumulated.take_back(for_backward=True)  # A forward reduces too, if it has run a backward of its own.
        had_any = any(gradient.has_unreduced for gradient in gradients)
        self._has_reduced |= had_any
        self.accumulated.reductions.start(*gradients)
        return had_any

    def _begin_pass(self, new: Pass, name: str, is_caching: bool) -> None:
        self._bring_back_evicted()
        self._finish_pass()
        name += f" in {new.only.name}" if new.only else ""
        if self._is_first_pass:
            self._first_pass = name
            self._is_first_pass = False
        if self._number.has_siblings:
            # The check at the end of the pass would come after the ranks had exchanged shards of different models.
            control.checked_barrier(self.mesh.data, self.qualified(name), SAME_CALLS_ADVICE)
        prefetched = self._next_pass.take(self._orders[name, self._last_pass], self.qualified(name))
        self._cursor = prefetched or self._new_cursor(name, self._last_pass)
        self._outstanding = partial(self._unreduced, new)
        self._residency.is_caching = is_caching
        self._last_pass = name if is_caching else ""

    def _new_cursor(self, name: str, after: str) -> OrderCursor:
        return OrderCursor(self._orders[name, after], name, self, self.mesh.data, self._numels, self._prefetch_numel)

    def _finish_pass(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            outstanding, self._outstanding = self._outstanding, tuple
            with without_subclass_dispatch():
                cursor.finish(outstanding)
            self.accumulated.reductions.finish()

    def _unreduced(self, finished: Pass) -> Iterator[Entry]:
        if finished.has_gradients and self._is_reducing(finished):
            for unit in self.units:
                if any(gradient.has_unreduced for gradient in unit.gradients):
                    yield Entry(True, unit.index)

    def _is_entered_past_outputs(self) -> bool:
        return not self.is_closed and any(call.entries and call.is_entered_past_outputs for call in self.calls)

    def _begin_backward(self, backward: BackwardPass) -> None:
        self._has_reduced = False
        name = "a coalesced backward" if self.accumulation.is_coalescing else "backward"
        self._begin_pass(backward, "a partial backward" if backward.is_partial else name, not backward.is_last)
        for gradient in self.gradients if self.accumulated.has_unreduced else ():
            gradient.prepare_to_accumulate(is_reducing=False)
        for unit in self._held_units:
            self.acquire(unit, HELD)

    def _end_backward(self, backward: BackwardPass) -> None:
        self._residency.release_all(BACKWARD if backward.builds_graph else BACKWARD | HELD)
        self._finish_pass()
        if self.accumulation.is_coalescing:
            self.accumulated.has_unreduced = True
        else:
            backward.has_gradients = self._has_reduced  # A parameter's hook also runs for `autograd.grad`.
        for bucket in self._reshaped:
            if not bucket.is_unsharded:
                bucket.to_sharded()
        self._reshaped.clear()
        for unit in self.units:
            _drop_untrained_gradients(unit)

    def _before_gradient(self, tag: int, position: int, grad: Tensor | None) -> None:
        if not self.in_backward:
            self.notice_backward()
            self.accumulated.take_back(for_backward=True)  # For a backward within a forward, which begins no pass.
        self._pass.has_gradients = True
        bucket = self._bucket_by_tag[tag]
        if bucket.is_unsharded or grad is None or position in bucket.gather_counts:
            return
        param = bucket.params[position]
        shape = bucket.layout.shapes[position]
        if grad.shape != shape:
            raise UsageError(f"The loss depends on an empty parameter of {bucket.label}. {_PARTITIONED_ADVICE}")
        # Autograd gives a gradient the shape that its parameter has at that moment.
        _give_shape(param, shape)
        self._reshaped.append(bucket)

    @contextmanager
    def _with_shapes(self, bucket: Bucket) -> Iterator[None]:
        if bucket.is_unsharded or not bucket.is_sharded:
            yield
            return
        for position, (param, shape) in enumerate(zip(bucket.params, bucket.layout.shapes, strict=True)):
            if position not in bucket.gather_counts:
                _give_shape(param, shape)
        try:
            yield
        finally:
            bucket.to_sharded()

    def _release_everything(self) -> None:
        self._residency.release_all(FORWARD | BACKWARD | HELD)
        self.drop_gathered()
        self._held_units.clear()


def _drop_untrained_gradients(unit: Unit) -> None:
    """Those of partitioned parameters, which would take the memory that partitioning saves."""
    for param in filter(sharded_slot_of, unit.untrained):
        param.grad = None


def _give_shape(param: Tensor, shape: Shape) -> None:
    """Give a partitioned parameter its full shape and no memory. It stays guarded."""
    with without_subclass_dispatch():
        param.data = param.new_full((), torch.nan).expand(shape)
