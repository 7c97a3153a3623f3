"""The time and the peak memory of one layout."""

from collections import Counter
from dataclasses import replace
from functools import cache
from math import ceil, log2
from typing import NamedTuple

from dsbackend.config import Config, load_config
from dsbackend.plan.costs import Memory, Seconds, Traffic, memory_of, seconds_of, traffic_of
from dsbackend.plan.footprint import Training, count_states
from dsbackend.plan.job import Choice, Job, Layout, Recomputation, with_zero
from dsbackend.plan.layer_costs import LayerCost, layer_cost
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.parts import Part, Parts
from dsbackend.plan.pipeline import stages_of, timing_of
from dsbackend.plan.requirements import optimizer_of
from dsbackend.plan.transfers import Ranks, Transfer
from dsbackend.zero.policy import zero_policy

_Stage = tuple[Part, ...]
_Counts = Counter[tuple[Part, bool]]


class Time(NamedTuple):
    """The seconds of an update, on the slowest stage. Communication counts where computation does not hide it."""

    compute: float = 0
    recompute: float = 0
    host: float = 0  # The device waits for the host's launches.
    activations: float = 0  # The collectives of tensor, sequence and expert parallelism.
    zero: float = 0
    pipeline: float = 0  # The bubble and the transfers.
    offload: float = 0
    update: float = 0
    stragglers: float = 0


class Peak(NamedTuple):
    """The bytes on the device of the fullest stage, at its peak."""

    state: float
    buffers: float
    activations: float  # With the logits.


class Estimate(NamedTuple):
    job: Job
    layout: Layout
    time: Time
    peak: Peak
    host_bytes: float
    disk_bytes: float
    flops_per_token: float

    @property
    def seconds(self) -> float:
        return sum(self.time)

    @property
    def gpu_bytes(self) -> float:
        return sum(self.peak)

    @property
    def tokens_per_second_per_gpu(self) -> float:
        return self.layout.batch * self.job.sequence / self.seconds / self.layout.degrees.gpus

    @property
    def mfu(self) -> float:
        return self.tokens_per_second_per_gpu * self.flops_per_token / (self.job.hardware.peak_tflops * 1e12)

    @property
    def fits(self) -> bool:
        return self.job.has_room(self.gpu_bytes, self.host_bytes)


class _Loaded(NamedTuple):
    """A stage with its micro-batches, before ZeRO."""

    parts: _Stage
    cost: LayerCost
    activations: float
    on_host: float


class Pricer:
    """Prices layouts of one job. Layouts share most of their pieces, so each piece is worked out once."""

    def __init__(self, job: Job, parts: Parts) -> None:
        self.job = job
        self.parts = parts
        self.optimizer = optimizer_of(job.config)
        self._flops = parts.flops.per_token(job.sequence)
        self._num_states = count_states(self.optimizer) if job.num_states is None else job.num_states
        self._blocks = [part for part in parts.row if part.is_block]
        self._has_own_reference = job.has_reference and not parts.model.has_adapters
        self._alike: dict[object, _Stage] = {}
        self.zero_config = cache(self._zero_config)
        self._stages = cache(self._make_stages)
        self._layer = cache(self._price_layer)
        self._loaded = cache(self._load)
        self._training = cache(self._make_training)
        self._memory = cache(self._count_memory)
        self._seconds = cache(self._count_seconds)

    def price(self, layout: Layout) -> Estimate:
        stages = self._stages_of(layout)
        times = [self._time(stage, layout, self._seconds(stage.parts, *_for_zero(layout))) for stage in stages]
        time = self._with_waits(max(times, key=sum), layout)
        return Estimate(self.job, layout, time, *self.needs(layout), self._flops)

    def needs(self, layout: Layout) -> tuple[Peak, float, float]:
        """The most that any stage holds on its device, its host and its disk."""
        held = [(stage, self._memory(stage.parts, *_for_zero(layout))) for stage in self._stages_of(layout)]
        peak = max((_peak(stage, memory, layout) for stage, memory in held), key=sum)
        return peak, max(memory.host + stage.on_host for stage, memory in held), max(memory.disk for _, memory in held)

    def bounds(self, layout: Layout) -> tuple[float, float]:
        """The seconds and the device's bytes that it takes at least, whatever ZeRO does."""
        stages = self._stages_of(layout)
        slowest = max((self._time(stage, layout, Seconds()) for stage in stages), key=sum)
        return sum(self._with_waits(slowest, layout)), max(stage.activations for stage in stages)

    def zero_costs(self, layout: Layout) -> tuple[Memory, Traffic]:
        """Of the stage with the most state."""
        held = {stage.parts: self._memory(stage.parts, *_for_zero(layout)) for stage in self._stages_of(layout)}
        stage = max(held, key=lambda stage: held[stage].state)
        training = self._training(layout.degrees, layout.zero, layout.steps)
        return held[stage], traffic_of(self.parts.footprint(stage, layout.degrees, training, is_frozen=False), training)

    def _stages_of(self, layout: Layout) -> list[_Loaded]:
        steps = layout.steps if layout.degrees.pipeline > 1 else 1
        return self._loaded(layout.degrees, layout.micro_batch, steps, layout.recompute, layout.schedule)

    def _make_stages(self, owners: tuple[int, ...], share: float) -> list[tuple[_Stage, _Counts, list[int]]]:
        """Each sort of stage: its parts, how many it has of each kind, recomputed or not, and its positions.

        A stage is left out if an earlier one has all that it has, since that one also holds more micro-batches.
        """
        recomputed = set(self._blocks[: ceil(round(share * len(self._blocks), 6))])
        sorts: list[tuple[_Stage, _Counts, list[int]]] = []
        for position, stage in enumerate(stages_of(self.parts.row, owners)):
            counts = Counter((part.kind, part in recomputed) for part in stage)
            if larger := next((sort for sort in sorts if counts <= sort[1]), None):
                larger[2].extend([position] * (counts == larger[1]))
            else:
                alike = self._alike.setdefault(frozenset(Counter(part.kind for part in stage).items()), tuple(stage))
                sorts.append((alike, counts, [position]))
        return sorts

    def _price_layer(self, kind: Part, degrees: Degrees, micro_batch: int, recompute: str, offloads: bool) -> LayerCost:
        return layer_cost(self.job, self.parts, kind, degrees, micro_batch, recompute, offloads)

    def _load(
        self, degrees: Degrees, micro_batch: int, steps: int, recompute: Recomputation, schedule: str
    ) -> list[_Loaded]:
        """The stages that may be the slowest or the fullest."""
        timing = timing_of(schedule, degrees.pipeline, steps)
        in_a_stage = _one_stage(degrees)
        loaded = []
        for parts, counts, positions in self._stages(timing.owners, recompute.share):
            cost = LayerCost()
            for (kind, is_recomputed), count in counts.items():
                how = (recompute.kind, recompute.is_offloaded) if is_recomputed else ("none", False)
                cost.add(self._layer(kind, in_a_stage, micro_batch, *how), count)
            moments = {*timing.held[positions[0]], *timing.held[positions[-1]]}
            activations = cost.working + max(held * cost.saved + late * cost.deferred for held, late in moments)
            loaded.append(_Loaded(parts, cost, activations, max(moments)[0] * cost.on_host))
        return loaded

    def _zero_config(self, choice: Choice) -> Config:
        return load_config(with_zero(self.job.raw, choice))

    def _make_training(self, degrees: Degrees, choice: Choice, steps: int) -> Training:
        config = self.zero_config(choice)
        return Training(config, zero_policy(config, degrees.data), degrees.dims, self._num_states, steps)

    def _count_memory(self, stage: _Stage, degrees: Degrees, choice: Choice, steps: int) -> Memory:
        training = self._training(degrees, choice, steps)
        memory = memory_of(self.parts.footprint(stage, degrees, training, is_frozen=False), training)
        if not self._has_own_reference:
            return memory
        # Trainers give it an engine of its own, which shards it at stage 3 only.
        more = memory_of(self.parts.footprint(stage, degrees, training, is_frozen=True), training)
        return memory._replace(
            state=memory.state + more.state, host=memory.host + more.host, disk=memory.disk + more.disk
        )

    def _count_seconds(self, stage: _Stage, degrees: Degrees, choice: Choice, steps: int) -> Seconds:
        training = self._training(degrees, choice, steps)
        return seconds_of(self.parts.footprint(stage, degrees, training, is_frozen=False), training, self.job.hardware)

    def _time(self, stage: _Loaded, layout: Layout, zero: Seconds) -> Time:
        cost, steps = stage.cost, layout.steps
        forwards = 1 + self.job.has_reference
        forward, backward = cost.forward * forwards, cost.backward + cost.again
        reductions = steps if layout.zero.stage >= 2 else 1
        gathers = 1 if zero.stays_gathered else steps

        def exposed(in_forward: Transfer, in_backward: Transfer, times: float) -> float:
            """Of weights and gradients. The first gather and the last reduction have nothing to overlap with."""
            first = Transfer().plus(in_forward, forwards)
            second = Transfer().plus(in_backward, times).plus(in_forward, zero.gathered_again)
            passes = ((first, forward, gathers), (second, backward, reductions))
            return sum(
                count * (zero.edge * each.seconds + Transfer().plus(each, 1 - zero.edge).exposed(beside))
                for each, beside, count in passes
            )

        compute = steps * (forward + cost.backward) + reductions * zero.packing
        exchange = steps * (cost.exchange + cost.forward_exchange * self.job.has_reference)
        host = steps * (cost.host + cost.forward_host * self.job.has_reference + zero.host_gather * (1 + forwards))
        host += reductions * zero.host_reduce
        if self.job.hardware.is_gpu:
            host = max(host - compute - steps * cost.again - exchange, 0)
        return Time(
            compute=compute,
            recompute=steps * cost.again,
            host=host,
            activations=exchange,
            zero=exposed(zero.gather, zero.reduce, 1) + zero.after + zero.ahead.exposed(forward),
            offload=exposed(zero.fetch, zero.store, 2 - 1 / reductions) + zero.offloaded_update + steps * cost.offload,
            update=zero.update,
        )

    def _with_waits(self, time: Time, layout: Layout) -> Time:
        """Add what the slowest stage waits for: the pipeline's other stages, and the slowest of the ranks."""
        degrees, hardware = layout.degrees, self.job.hardware
        if degrees.pipeline > 1:
            timing = timing_of(layout.schedule, degrees.pipeline, layout.steps)
            chunks = len(timing.owners) // degrees.pipeline
            passing = (time.compute + time.recompute + time.host + time.activations) / layout.steps
            model = self.parts.model
            nbytes = layout.micro_batch * self.job.sequence / degrees.sequence * model.hidden_size
            if self._blocks[-1].modules[0] in self.parts.cuts(degrees.tensor).on_sequence:
                nbytes /= degrees.tensor
            ranks = Ranks(hardware, degrees.pipeline, degrees.gpus // degrees.pipeline)
            send = ranks.send(nbytes * self.parts.dtype.itemsize)
            transfers = layout.steps * Transfer().plus(send, 2 * chunks).exposed(passing)
            waits = timing.idle * passing + transfers + 2 * (degrees.pipeline - 1) * send.seconds
            if not set(self.parts.row[0].params).isdisjoint(self.parts.row[-1].params):  # Both ends sum a tied weight.
                tied = model.vocabulary * model.hidden_size * self.parts.dtype.itemsize / degrees.tensor
                waits += ranks.send(tied / (degrees.data if layout.zero.stage else 1)).seconds
            time = time._replace(pipeline=waits)
        share = hardware.straggling * log2(max(degrees.gpus / hardware.gpus_per_node, 1))
        share += hardware.lockstep * log2(degrees.gpus // degrees.replicas)
        return time._replace(stragglers=sum(time) * share)


def _peak(stage: _Loaded, memory: Memory, layout: Layout) -> Peak:
    """At the start of backward, when all activations are held, or at its end, when all gradients are."""
    is_first = layout.steps == 1
    start = Peak(memory.state - memory.gradients * is_first, memory.gathered, stage.activations)
    if layout.degrees.pipeline > 1:  # Other micro-batches stay while one passes through backward.
        return start._replace(state=memory.state, buffers=memory.buffers)
    working = stage.cost.layer_working
    early = Peak(start.state, memory.gathered + memory.edge_gradients, stage.cost.saved - stage.cost.loss + working)
    late = Peak(memory.state, memory.buffers - memory.packing, working)
    return max(start, early, late, Peak(memory.state, memory.buffers, 0), key=sum)


@cache
def _one_stage(degrees: Degrees) -> Degrees:
    """A layer's cost does not depend on the pipeline, nor on the number of replicas."""
    return replace(degrees, gpus=degrees.tensor * degrees.sequence * degrees.expert, pipeline=1)


def _for_zero(layout: Layout) -> tuple[Degrees, Choice, int]:
    """ZeRO does not tell sequence-parallel ranks from others, nor three micro-batches from more."""
    return _without_sequence(layout.degrees), layout.zero, min(layout.steps, 3)


@cache
def _without_sequence(degrees: Degrees) -> Degrees:
    return replace(degrees, sequence=1)
