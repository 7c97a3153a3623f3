"""How much of its traffic a step hides, on a link so slow that the traffic takes as long as a step on a fast one.

    python -m benchmarks.slow_link

A ratio of 1 would be perfect overlap, and 2 none. The same ranks take turns on the two links.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch.distributed as dist

from benchmarks.harness import link, report
from benchmarks.harness.arguments import positive
from benchmarks.harness.contenders import Job, on_dsbackend
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import DEADLINE, current_device, pinned_ranks
from tests.support.ranks import Ranks

RANKS = 2
TURNS = 2
_OVERLAP = {"dsbackend": {"overlap_param_gather": True}}


_train: Callable[[], object]  # On a rank.


def _build(job: Job) -> int:
    """Returns the bytes that all ranks together send in a step."""
    from dsbackend.distributed.group import listeners

    global _train
    model = MODELS[job.model]
    batches = [model.batch(0, dist.get_rank(), current_device())]
    _train = partial(on_dsbackend(model.build(), job), batches)
    _train()
    sizes: list[int] = []
    listeners.append(lambda _operation, nbytes, _ranks, _seconds: sizes.append(nbytes))
    _train()
    listeners.pop()
    return sum(sizes) * (RANKS - 1)  # Each sends (ranks - 1) / ranks of a collective's full buffer.


def _time_steps(count: int) -> list[float]:
    """From the end of one step to the end of the next. Any pause or barrier between them would hide traffic too."""
    ends = []
    for _ in range(count + 1):
        _train()
        ends.append(time.perf_counter())
    return [end - start for start, end in pairwise(ends)]


def row_of(ranks: Ranks, job: Job, steps: int) -> dict[str, object]:
    link.set_rate(None)
    megabits = ranks.run(_build, job, deadline=DEADLINE)[0] * 8 / 1e6
    rate = round(megabits / statistics.median(ranks.run(_time_steps, steps, deadline=DEADLINE)[0]))
    times: dict[int | None, list[float]] = {rate: [], None: []}
    for _ in range(TURNS):
        for each, seconds in times.items():
            link.set_rate(each)
            seconds += ranks.run(_time_steps, steps, deadline=DEADLINE)[0]
    slow, fast = map(statistics.median, times.values())
    return {
        "stage": job.stage,
        "contender": job.label,
        "Mbit/s": rate,
        "traffic (ms)": f"{1000 * megabits / rate:.0f}",
        "fast link (ms)": f"{1000 * fast:.0f}",
        "slow link (ms)": f"{1000 * slow:.0f}",
        "ratio": f"{slow / fast:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen2")
    parser.add_argument("--steps", type=positive, default=5, help="steps to time in each turn on a link")
    options = parser.parse_args()
    link.throttle(1)  # This enters the namespace. Each row sets its own rates.
    jobs = [
        Job(options.model, "dsbackend", 2, transport=link.TRANSPORT),
        Job(options.model, "dsbackend", 2, sections=_OVERLAP, variant="overlap_param_gather", transport=link.TRANSPORT),
        Job(options.model, "dsbackend", 3, transport=link.TRANSPORT),
    ]
    rows = []
    for job in jobs:
        with pinned_ranks(RANKS) as ranks:
            rows.append(row_of(ranks, job, options.steps))
    print(report.table(rows, 2))
    print(report.hardware("cpu"))


if __name__ == "__main__":
    main()
