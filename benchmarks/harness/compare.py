"""Runs jobs side by side. Each has its own ranks, and they take turns, so that drift hits all alike."""

import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from benchmarks.harness import measure
from benchmarks.harness.contenders import CONTENDERS, Job
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import DEADLINE, current_device, pinned_ranks
from tests.support.ranks import Ranks

TURNS = 10

T = TypeVar("T")


@dataclass
class Result:
    """Times are the slowest rank's, and memory the largest rank's."""

    job: Job
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # From the first step on.
    setup_peak_bytes: int = 0  # While the model and the engine were built.
    host_peak_bytes: int = 0  # On CPU the same as `peak_bytes`.
    loss: float = math.nan  # Rank 0's, in the last timed step: contenders that do the same work agree on it.
    host_syncs: int = 0  # In one step of rank 0: numbers read out of tensors, as by `item`.
    collectives: int | None = None  # In one step of rank 0; dsbackend only.
    collective_bytes: int | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)


class Entrant:
    """A job on its own ranks, built and warmed up, that waits for its turns.

    No call outlasts `until`, a reading of `time.monotonic`.
    """

    def __init__(
        self,
        job: Job,
        *,
        world: int,
        device: str,
        warmup: int = 2,
        verbose: bool = False,
        until: float = math.inf,
        idle: Ranks | None = None,
    ) -> None:
        self.job, self.world, self._until = job, world, until
        self.ranks = pinned_ranks(world, device, verbose=verbose, deadline=self._seconds_left(), idle=idle)
        try:
            self.setup_peak_bytes = max(self._run(_build, job))
            self.time_steps(warmup)
        except BaseException:
            self.close()
            raise

    def _seconds_left(self) -> float:
        if (seconds := round(min(self._until - time.monotonic(), DEADLINE), 1)) <= 0:
            raise TimeoutError("the time is up")
        return seconds

    def _run(self, work: Callable[..., T], *args: object) -> list[T]:
        return self.ranks.run(work, *args, deadline=self._seconds_left())

    def time_steps(self, count: int) -> list[float]:
        return [max(seconds) for seconds in zip(*self._run(_time_steps, count), strict=True)]

    def host_bytes(self) -> int:
        """The most that all its ranks together have needed."""
        return sum(self._run(measure.peak_host_memory))

    def result(self, step_seconds: list[float]) -> Result:
        result = Result(self.job, step_seconds, setup_peak_bytes=self.setup_peak_bytes)
        result.peak_bytes = max(self._run(measure.peak_memory))
        result.host_peak_bytes = max(self._run(measure.peak_host_memory))
        result.loss = self._run(_last_loss)[0]
        result.host_syncs = self._run(_count_host_syncs)[0]
        if self.job.contender == "dsbackend":
            result.collectives, result.collective_bytes = self._run(_count_traffic)[0]
        return result

    def close(self) -> None:
        self.ranks.close()


def compare(
    jobs: Sequence[Job], *, world: int, device: str, steps: int, warmup: int = 2, verbose: bool = False
) -> list[Result]:
    """Time `steps` steps of each job. Jobs that do not fit in the host's memory together run one lot after another."""
    results: list[Result] = []
    waiting = list(jobs)
    while waiting:
        entrants: list[Entrant] = []
        try:
            while waiting and _has_room_for_another(entrants):
                entrants.append(Entrant(waiting.pop(0), world=world, device=device, warmup=warmup, verbose=verbose))
            if waiting:
                later = "; ".join(job.label for job in waiting)
                print(f"For lack of memory these do not take turns with the others: {later}", file=sys.stderr)
            results += _take_turns(entrants, steps)
        finally:
            for entrant in entrants:
                entrant.close()
    return results


def _has_room_for_another(entrants: list[Entrant]) -> bool:
    # The next may be half as large again as the largest so far.
    return psutil.virtual_memory().available > 1.5 * max((entrant.host_bytes() for entrant in entrants), default=0)


def _take_turns(entrants: list[Entrant], steps: int) -> list[Result]:
    times: list[list[float]] = [[] for _ in entrants]
    per_turn = math.ceil(steps / TURNS)
    for done in range(0, steps, per_turn):
        for entrant, seconds in zip(entrants, times, strict=True):
            seconds += entrant.time_steps(min(per_turn, steps - done))
    return [entrant.result(seconds) for entrant, seconds in zip(entrants, times, strict=True)]


class _Training:
    """A rank's side of an `Entrant`."""

    def __init__(self, job: Job) -> None:
        self.job, self.model = job, MODELS[job.model]
        with current_device() if self.model.build_on_device else nullcontext():
            module = self.model.build()
        self.step = CONTENDERS[job.contender](module, job)
        self.batches_made = 0
        self.loss = torch.tensor(math.nan)

    def next_batches(self) -> list[dict[str, torch.Tensor]]:
        first, self.batches_made = self.batches_made, self.batches_made + self.job.accumulation
        return [self.model.batch(index, dist.get_rank(), current_device()) for index in range(first, self.batches_made)]

    def train(self, batches: list[dict[str, torch.Tensor]]) -> None:
        self.loss = self.step(batches)


_training: _Training


def _build(job: Job) -> int:
    global _training
    _training = _Training(job)
    gc.collect()
    peak = measure.peak_memory()
    measure.reset_peak_memory()
    return peak


def _time_steps(count: int) -> list[float]:
    return [measure.timed(partial(_training.train, _training.next_batches())) for _ in range(count)]


def _last_loss() -> float:
    return _training.loss.item()


def _count_host_syncs() -> int:
    batches = _training.next_batches()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        _training.train(batches)
    return sum(event.name() == "aten::_local_scalar_dense" for event in profile.profiler.kineto_results.events())


def _count_traffic() -> tuple[int, int]:
    """In a step of its own, because a listener makes the transport time each transfer."""
    from dsbackend.distributed.group import listeners

    sizes: list[int] = []
    listeners.append(lambda op, nbytes, group_size, seconds: sizes.append(nbytes))
    try:
        _training.train(_training.next_batches())
    finally:
        listeners.pop()
    return len(sizes), sum(sizes)
