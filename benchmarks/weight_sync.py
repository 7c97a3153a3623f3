"""Going through the full weights of a stage 3 model, as an RL trainer does to update its inference engine.

    python -m benchmarks.weight_sync
    python -m benchmarks.weight_sync --models gpt2 --ranks 4

Times are the median of the repeats, on the slowest rank. Bytes are the sizes of the tensors that dsbackend's
collectives fill on one rank.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import report
from benchmarks.harness.arguments import positive
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import timed
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import default_device, pinned_ranks


def one_by_one(library: Any, engine: Any) -> None:
    """The loop of TRL and OpenRLHF."""
    for param in engine.module.parameters():
        with library.zero.GatheredParameters([param]):
            pass


def with_full_parameters(engine: Any) -> None:
    for _ in engine.full_parameters():
        pass


def bytes_moved(loop: Callable[[], None]) -> int:
    from dsbackend.distributed.group import listeners

    sizes: list[int] = []
    listeners.append(lambda _operation, nbytes, _ranks, _seconds: sizes.append(nbytes))
    try:
        loop()
    finally:
        listeners.pop()
    return sum(sizes)


def measure(job: Job, repeats: int) -> dict[str, dict[str, Any]]:
    library = __import__(job.contender)
    model = MODELS[job.model].build()
    model_bytes = 2 * sum(param.numel() for param in model.parameters())  # In bf16.
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=job.config())[0]
    loops: dict[str, Callable[[], None]] = {"GatheredParameters": partial(one_by_one, library, engine)}
    if job.contender == "dsbackend":
        loops["full_parameters"] = partial(with_full_parameters, engine)
    results = {}
    for name, loop in loops.items():
        times = [timed(loop) for _ in range(1 + repeats)][1:]
        moved = bytes_moved(loop) if job.contender == "dsbackend" else None
        results[name] = {"times": times, "model": model_bytes, "moved": moved}
    return results


def rows_for(job: Job, world: int, repeats: int, device: str) -> list[dict[str, object]]:
    with pinned_ranks(world, device) as ranks:
        per_rank = ranks.run(measure, job, repeats, deadline=1800)
    rows = []
    for name, result in per_rank[0].items():
        slowest = map(max, zip(*(results[name]["times"] for results in per_rank), strict=True))
        row: dict[str, object] = {"model": job.model, "contender": job.contender, "loop": name}
        row |= {"time, ms": f"{1000 * statistics.median(slowest):.0f}", "model, MB": f"{result['model'] / 1e6:.1f}"}
        if result["moved"] is not None:
            row |= {"moved, MB": f"{result['moved'] / 1e6:.1f}", "ratio": f"{result['moved'] / result['model']:.3f}"}
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    contenders = ["dsbackend", "deepspeed"] if report.has_deepspeed() else ["dsbackend"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["deep-llama", "large-llama"])
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--repeats", type=positive, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()
    jobs = [Job(model, contender, stage=3) for model in options.models for contender in options.contenders]
    rows = [row for job in jobs for row in rows_for(job, options.ranks, options.repeats, options.device)]
    print(f"{report.hardware(options.device)}\n\n{report.table(rows, text_columns=3)}")


if __name__ == "__main__":
    main()
