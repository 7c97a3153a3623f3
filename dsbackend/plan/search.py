"""Finding the fastest layouts that fit.

All but ZeRO's choices give a layout a least time and a least memory, which are cheap to work out. Layouts are taken in
the order of that time, and priced in full only while they could still beat those that have been found.
"""

from bisect import insort
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import inf

from torch.optim import Optimizer

from dsbackend.config.root import STEPS
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.parallel.pipeline.schedules import NAMES
from dsbackend.plan.job import Choice, Job, Layout, Recomputation
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.parts import Parts
from dsbackend.plan.pricing import Estimate, Pricer
from dsbackend.plan.requirements import can_run, check_degrees, check_optimizer_fits, check_replicas, has_pipeline_plan
from dsbackend.sharding.degrees import batch_ranks
from dsbackend.sharding.dims import divisors

OFFLOADS = [
    *(Choice(stage, "cpu") for stage in (1, 2, 3)),
    Choice(3, "cpu", "cpu"),
    *(Choice(stage, "nvme") for stage in (2, 3)),
    Choice(3, "nvme", "cpu"),
    Choice(3, "nvme", "nvme"),
]
_RECOMPUTATIONS = [
    Recomputation(),
    *(Recomputation(kind, share) for kind in ("selective", "full") for share in (1.0, 0.5)),
    Recomputation("full", 0.25),
    Recomputation("full", 0.75),
    Recomputation("full", is_offloaded=True),
]
# Beyond these, more only costs: ranks wait for each other, or a rank's products are as efficient as they get.
_MAX_TENSOR, _MAX_STAGES, _MIN_SEQUENCE_PART, _MAX_TOKENS = 16, 32, 2048, 2**17
_MAX_GPUS = 1 << 16


@dataclass(frozen=True)
class Fixed:
    """What the search holds fixed. It chooses whatever is None."""

    stage: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    expert: int | None = None
    sequence: int | None = None
    micro_batch: int | None = None
    recompute: Recomputation | None = None
    schedule: str | None = None
    offload: Choice | None = None  # Only its offload counts.
    varies_groups: bool = True  # Whether it tries shard groups, hpZ and stage 3 without its cache.

    @classmethod
    def at_degrees_of(cls, layout: Layout, others: "Fixed") -> "Fixed":
        degrees = layout.degrees
        return replace(
            others, tensor=degrees.tensor, pipeline=degrees.pipeline, expert=degrees.expert, sequence=degrees.sequence
        )


class Search:
    def __init__(self, job: Job, parts: Parts, fixed: Fixed, optimizer: Optimizer | None = None) -> None:
        """`optimizer` is the program's own, if it has one."""
        self.job = job
        self.parts = parts
        self.fixed = fixed
        self.pricer = Pricer(job, parts)
        self._optimizer = optimizer or self.pricer.optimizer
        self._choices: dict[tuple[int, int], list[list[Choice]]] = {}

    def best(self, count: int, must_fit: bool = True) -> list[Estimate]:
        """Fastest first. They differ in their degrees or their stage. Unless it `must_fit`, the first is priced."""
        if not must_fit:
            layout = next(self.layouts())
            if not self.can_run(layout.zero, layout.degrees):
                raise ConfigError(
                    "The config's shard groups, hpZ or optimizer do not fit this stage and these degrees."
                )
            return [self.pricer.price(layout)]
        found: dict[tuple[Degrees, int], Estimate] = {}
        ranks: list[float] = []  # Of those, in order.
        plain = [(self.pricer.bounds(layout)[0], layout) for layout in self.layouts()]
        for least, layout in sorted(plain, key=lambda candidate: candidate[0]):
            limit = ranks[count - 1] if len(ranks) >= count else inf
            if least >= limit:
                break
            for estimate in self._fitting(layout, limit, found):
                key = (layout.degrees, estimate.layout.zero.stage)
                if key not in found or rank_of(estimate) < rank_of(found[key]):
                    if key in found:
                        ranks.remove(rank_of(found[key]))
                    found[key] = estimate
                    insort(ranks, rank_of(estimate))
        return sorted(map(self.with_least_offload, sorted(found.values(), key=rank_of)[:count]), key=rank_of)

    def any_fits(self) -> bool:
        return any(next(self._fitting(layout, inf, {}), None) for layout in self.layouts())

    def layouts(self) -> Iterator[Layout]:
        """Each with the least recomputation, and a stage that stands for any.

        With none, it raises the first refusal. There the open degrees are 1, so it is about what the user has given.
        """
        refusal: Exception | None = None
        is_empty = True
        stage = 1 if self.fixed.stage is None else self.fixed.stage
        for sizes in self._degrees():
            try:
                degrees = Degrees(self.job.gpus, *sizes)
                check_replicas(self.job.config, degrees)
                batches = self._batches(degrees)
                check_optimizer_fits(self._optimizer, self.job.config, degrees)
                check_degrees(self.parts, degrees)
            except (ConfigError, UnsupportedError) as error:
                refusal = refusal or error
                continue
            for (micro_batch, steps), schedule in product(batches, self._schedules(degrees)):
                is_empty = False
                yield Layout(degrees, Choice(stage), micro_batch, steps, self.recomputations()[0], schedule)
        if is_empty:
            raise refusal or ConfigError("No degrees divide both the GPUs and the model. Hold fewer of them fixed.")

    def by_stage(self) -> list[Estimate]:
        """The first layout with each stage and offload that the engine takes, and with the config's own."""
        layout = next(self.layouts())
        choices = dict.fromkeys([*map(Choice, range(4)), *OFFLOADS, Choice.of(self.job.config)])
        runnable = [choice for choice in choices if self.can_run(choice, layout.degrees)]
        found = {choice: self.pricer.price(layout._replace(zero=choice)) for choice in runnable}
        rows = []
        for choice, estimate in found.items():
            is_needed = choice.optimizer == "cpu" and not found[Choice(choice.stage)].fits
            if (
                is_needed
                and choice.ratio == 1
                and (least := self.with_least_offload(estimate)).layout.zero not in found
            ):
                rows.append(least)
            rows.append(estimate)
        return rows

    def can_run(self, choice: Choice, degrees: Degrees) -> bool:
        return can_run(self._optimizer, self.pricer.zero_config(choice), degrees)

    def with_least_offload(self, estimate: Estimate) -> Estimate:
        """Where host offload is needed, but not of all the state: the least `ratio` that fits."""
        layout, zero = estimate.layout, estimate.layout.zero
        if (zero.optimizer, zero.weights) != ("cpu", "none") or self.fixed.offload:
            return estimate
        partial = (self.pricer.price(layout._replace(zero=zero._replace(ratio=share / 10))) for share in range(1, 10))
        return next((each for each in partial if each.fits), estimate)

    def _fitting(self, plain: Layout, limit: float, found: dict[tuple[Degrees, int], Estimate]) -> Iterator[Estimate]:
        """With each recomputation that might beat `limit`, the first choice of each ladder that fits.

        Within a ladder each choice is leaner and slower than the one before. So once one fits, it and those after it
        are not tried with slower recomputation.
        """
        layouts = [plain._replace(recompute=each) for each in self.recomputations()]
        ladders = [list(ladder) for ladder in self._ladders(plain.degrees)]
        for (least, activations), layout in sorted(
            zip(map(self.pricer.bounds, layouts), layouts, strict=True), key=lambda pair: pair[0]
        ):
            if least >= limit:
                return
            for ladder in filter(None, ladders) if activations <= self.job.usable_bytes else ():
                rival = found.get((plain.degrees, ladder[0].stage))
                if rival and rank_of(rival) <= least:
                    continue
                if sum(self.pricer.needs(layout._replace(zero=ladder[-1]))[0]) > self.job.usable_bytes:
                    continue
                for index, choice in enumerate(ladder):
                    peak, on_host, _ = self.pricer.needs(layout._replace(zero=choice))
                    if self.job.has_room(sum(peak), on_host):
                        yield self.pricer.price(layout._replace(zero=choice))
                        del ladder[index:]
                        break

    def _ladders(self, degrees: Degrees) -> list[list[Choice]]:
        if (key := (degrees.data, degrees.tensor)) not in self._choices:
            ladders = (
                [each for each in ladder if self.can_run(each, degrees)] for ladder in self._all_ladders(degrees)
            )
            self._choices[key] = [ladder for ladder in ladders if ladder]
        return self._choices[key]

    def _all_ladders(self, degrees: Degrees) -> Iterator[list[Choice]]:
        fixed, job = self.fixed, self.job
        own = job.config.zero_optimization
        on_a_node = max(job.hardware.gpus_per_node // degrees.tensor, 1)
        varies = fixed.varies_groups and own.mics_shard_size < 1 and own.zero_hpz_partition_size <= 1
        sizes = [on_a_node * 4**power for power in range(5)] if varies else []
        sizes = [size for size in sizes if 1 < size < degrees.data and degrees.data % size == 0]
        for stage in range(4) if fixed.stage is None else [fixed.stage]:
            if fixed.offload:
                if stage >= (3 if fixed.offload.weights != "none" else fixed.offload.optimizer != "none"):
                    yield [fixed.offload._replace(stage=stage)]
            else:
                offloads = [each for each in OFFLOADS if each.stage == stage]
                offloads = [each for each in offloads if (job.disk_folder if each.uses_disk else job.hardware.is_gpu)]
                ladder = [Choice(stage), *offloads]
                if stage == 3 and fixed.varies_groups and "stage3_max_reuse_distance" not in own.model_fields_set:
                    ladder = [Choice(3), *(each._replace(reuse_distance=0) for each in ladder)]
                if stage == 3 and degrees.data == 1 and fixed.stage is None:  # It shards nothing, and can only offload.
                    ladder = [each for each in ladder if each.weights != "none"]
                yield ladder
            if stage and (fixed.offload is None or fixed.offload.optimizer == fixed.offload.weights == "none"):
                yield from ([Choice(stage, shard_size=size)] for size in sizes)
                yield from ([Choice(stage, node_size=size)] for size in sizes[:2] if stage == 3)

    def _degrees(self) -> Iterator[tuple[int, int, int, int]]:
        """Tensor, pipeline, expert and sequence degrees."""
        fixed, job, model = self.fixed, self.job, self.parts.model
        options = divisors(job.gpus)

        def sizes(given: int | None, limit: float) -> list[int]:
            return [given] if given else [size for size in options if size == 1 or size <= limit]

        is_known = model.config is not None or model.is_made_up
        stages = 1
        if fixed.pipeline is None and job.gpus > 1 and not job.has_reference:
            stages = _MAX_STAGES if model.is_made_up or (is_known and has_pipeline_plan(self.parts)) else 1
        # A batch with fewer samples than ranks leaves them nothing to share but the sequences.
        parts_of_sequence = max(job.sequence / _MIN_SEQUENCE_PART, min(job.gpus / (job.batch or job.gpus), 8))
        for tensor, pipeline, expert, sequence in product(
            sizes(fixed.tensor, min(_MAX_TENSOR, max(job.hardware.gpus_per_node, 2)) * is_known),
            sizes(fixed.pipeline, min(stages, len(self.parts.row) - 2)),
            sizes(fixed.expert, self.parts.num_experts),
            sizes(fixed.sequence, parts_of_sequence * is_known),
        ):
            # A pipeline of the program's own layers takes no other degree from the config.
            is_added = (tensor > 1 and not fixed.tensor) or (sequence > 1 and not fixed.sequence)
            if is_added and pipeline > 1 and not (model.is_made_up or has_pipeline_plan(self.parts)):
                continue
            if fixed.sequence or job.sequence % sequence == 0:
                yield tensor, pipeline, expert, sequence

    def _batches(self, degrees: Degrees) -> list[tuple[int, int]]:
        """The sizes of a micro-batch, each with the number of them in an update."""
        job, given = self.job, self.fixed.micro_batch
        if job.batch is None:
            return [(given or 1, accumulation_steps(job, degrees))]
        if job.batch % (degrees.replicas * (given or 1)):
            raise ConfigError(
                f"The batch of {job.batch} samples cannot be divided among {degrees.replicas} data-parallel ranks in "
                f"micro-batches of {given or 1}. Make --batch a multiple of {degrees.replicas * (given or 1)}."
            )
        own = job.batch // degrees.replicas
        limit = _MAX_TOKENS * degrees.sequence / max(job.sequence, 1)
        sizes = [given] if given else [size for size in range(1, min(own, max(int(limit), 1)) + 1) if own % size == 0]
        return [(size, own // size) for size in sizes]

    def _schedules(self, degrees: Degrees) -> list[str]:
        if self.fixed.schedule or degrees.pipeline == 1:
            return [self.fixed.schedule or "1f1b"]
        # GPipe has the bubble of 1F1B, and holds more.
        has_two_chunks = 2 * degrees.pipeline <= len(self.parts.row)
        return [name for name in NAMES if name != "gpipe"] if has_two_chunks else ["1f1b", "zero_bubble"]

    def recomputations(self) -> list[Recomputation]:
        if self.fixed.recompute or not self.parts.model.blocks:
            return [self.fixed.recompute or Recomputation()]
        return [each for each in _RECOMPUTATIONS if self.job.hardware.is_gpu or not each.is_offloaded]


def accumulation_steps(job: Job, degrees: Degrees) -> int:
    """As the config has them."""
    config = job.config
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    if STEPS in config.auto_keys and not (total and micro):
        return 2  # An integration may choose any number, and from two on the memory is the same.
    if total is None and micro is None:
        return config.gradient_accumulation_steps or 1  # An integration will fill in the sizes.
    tensor_size = degrees.tensor if degrees.pipeline == 1 else 1
    return config.batch_sizes(batch_ranks(config, degrees.replicas, tensor_size)).accumulation_steps


def fewest_gpus(search: Search) -> int | None:
    """The fewest with which some layout fits. It tries doublings, and then whole nodes in between."""

    def fits(gpus: int) -> bool:
        job = search.job
        batch = job.batch * gpus // job.gpus if job.batch and job.batch_grows else job.batch
        with suppress(ConfigError, UnsupportedError):
            return Search(replace(job, gpus=gpus, batch=batch), search.parts, search.fixed).any_fits()
        return False

    start = search.job.gpus
    doublings = (start << power for power in range(1, 17) if start << power <= _MAX_GPUS)
    enough = next(filter(fits, doublings), None)
    if enough is None:
        return None
    node = search.job.hardware.gpus_per_node
    step = max(node, enough // 16) if enough > node else 1
    return next(filter(fits, range((enough // 2 // step + 1) * step, enough, step)), enough)


def rank_of(estimate: Estimate) -> float:
    """Its time. Among equals the lowest stage from 1 up wins."""
    return estimate.seconds * (1 + 1e-9 * ((estimate.layout.zero.stage - 1) % 4))


def prefer_full_weights(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Fastest first, but stage 3 must gain 2% and 2 ms: a program cannot read its weights between steps."""
    return sorted(
        estimates, key=lambda each: rank_of(each) * 1.02 + 0.002 if each.layout.zero.stage == 3 else rank_of(each)
    )
