"""The planner's model state against the memory that a rank really holds between backward and the update.

    python -m benchmarks.offload.plan

On CPU that is the growth of the resident set, and on a GPU the allocator's figure.
"""

import argparse
import gc
import sys
from dataclasses import replace

import psutil
import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks
from dsbackend.device.pages import release_free_heap


def memory_in_use() -> int:
    gc.collect()
    if current_device().type == "cuda":
        return torch.cuda.memory_allocated()
    release_free_heap()  # Freed activations would otherwise count.
    return psutil.Process().memory_info().rss


def measured(job: Job) -> int:
    """Against what is left once the engine and the model are gone, so that libraries' own memory does not count."""
    import dsbackend

    model = replace(MODELS[job.model], tokens=8)
    engine = dsbackend.initialize(model=model.build(), config=job.config())[0]
    batch = model.batch(0, dist.get_rank(), current_device())
    engine.backward(engine(**batch).loss)
    engine.step()
    engine.backward(engine(**batch).loss)
    engine.empty_partition_cache()  # The plan counts what this frees as buffers, and not as state.
    with_state = memory_in_use()
    engine.destroy()
    del engine
    return with_state - memory_in_use()


def planned(job: Job, world: int) -> int:
    from dsbackend.plan.hardware import KNOWN
    from dsbackend.plan.job import Choice, Layout
    from dsbackend.plan.job import Job as PlannedJob
    from dsbackend.plan.models import Model
    from dsbackend.plan.parallelism import Degrees
    from dsbackend.plan.parts import Parts
    from dsbackend.plan.pricing import Pricer

    with torch.device("meta"):
        model = Model.of(MODELS[job.model].build())
    plan = PlannedJob(job.config(), KNOWN["cpu"], world, sequence=0)
    layout = Layout(Degrees(world), Choice(job.stage), micro_batch=1, steps=1)
    return Pricer(plan, Parts(model, plan.config)).zero_costs(layout)[0].state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "deep-llama", "large-llama"])
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=[0, 2, 3])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()
    rows = []
    for job in (Job(model, "dsbackend", stage) for model in options.models for stage in options.stages):
        with pinned_ranks(options.ranks, options.device) as ranks:
            got, want = max(ranks.run(measured, job, deadline=DEADLINE)), planned(job, options.ranks)
        sizes = {"planned MiB": want // MIB, "measured MiB": got // MIB, "error": f"{want / got - 1:+.1%}"}
        rows.append({"model": job.model, "stage": job.stage, **sizes})
        print(*rows[-1].values(), file=sys.stderr)
    print(f"{options.ranks} ranks, bf16, AdamW; {report.hardware(options.device)}\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
