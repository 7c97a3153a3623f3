"""How much of its traffic a step hides, on a link so slow that the traffic takes as long as a step on a fast one.

    python -m benchmarks.slow_link
    python -m benchmarks.slow_link --model deep-llama --transports tcp

A ratio of 1 would be perfect overlap, and 2 none. The same ranks take turns on the two links. The "torch" transport
makes the calls that GPUs get, but gloo's reduce-scatter sends twice NCCL's bytes. The "tcp" transport sends NCCL's.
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
TURNS = 3
_OVERLAP = {"dsbackend": {"overlap_param_gather": True}}

_train: Callable[[], object]  # On a rank.


def _build(job: Job) -> None:
    global _train
    model = MODELS[job.model]
    batches = [model.batch(0, dist.get_rank(), current_device())]
    _train = partial(on_dsbackend(model.build(), job), batches)
    _time_steps(2)


def _time_steps(count: int) -> list[float]:
    """From the end of one step to the end of the next. Any pause or barrier between them would hide traffic too."""
    ends = []
    for _ in range(count + 1):
        _train()
        ends.append(time.perf_counter())
    return [end - start for start, end in pairwise(ends)]


def row_of(ranks: Ranks, job: Job, steps: int) -> dict[str, object]:
    link.set_rate(None)
    ranks.run(_build, job, deadline=DEADLINE)
    before = link.bytes_sent()
    first = ranks.run(_time_steps, steps, deadline=DEADLINE)[0]
    megabits = (link.bytes_sent() - before) * 8 / 1e6 / (steps + 1)
    rate = round(megabits / statistics.median(first))
    times: dict[int | None, list[float]] = {rate: [], None: []}
    for _ in range(TURNS):
        for each, seconds in times.items():
            link.set_rate(each)
            seconds += ranks.run(_time_steps, steps, deadline=DEADLINE)[0]
    slow, fast = map(statistics.median, times.values())
    return {
        "transport": job.transport,
        "stage": job.stage,
        "contender": job.label,
        "Mbit/s": rate,
        "traffic (ms)": f"{1000 * megabits / rate:.0f}",
        "fast link (ms)": f"{1000 * fast:.0f}",
        "slow link (ms)": f"{1000 * slow:.0f}",
        "ratio": f"{slow / fast:.2f}",
    }


def jobs_of(model: str, transport: str) -> list[Job]:
    job = partial(Job, model, "dsbackend", transport=transport)
    return [
        job(2),
        job(2, sections=_OVERLAP, variant="overlap_param_gather"),
        job(3),
        job(3, zero={"stage3_max_reuse_distance": 0}, variant="reuse distance 0"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen2")
    parser.add_argument("--transports", nargs="+", choices=["torch", "tcp"], default=["torch", "tcp"])
    parser.add_argument("--steps", type=positive, default=4, help="steps to time in each turn on a link")
    options = parser.parse_args()
    link.throttle(1)  # This enters the namespace. Each row sets its own rates.
    rows = []
    for job in (job for transport in options.transports for job in jobs_of(options.model, transport)):
        with pinned_ranks(RANKS) as ranks:
            rows.append(row_of(ranks, job, options.steps))
    print(report.table(rows, 3))
    print(report.hardware("cpu"))


if __name__ == "__main__":
    main()
