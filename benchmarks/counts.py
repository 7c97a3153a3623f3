"""What one steady training step asks of a GPU, counted on the stand-in for dsbackend and FSDP2.

    python -m benchmarks.counts
    python -m benchmarks.counts --tokens 256 --accumulation 2

Counts do not depend on the machine or its load. A transfer is exposed if the compute stream waits for it with fewer
than five launches since the one that the transfer itself waits for: on a GPU the host runs ahead, so a transfer starts
there, however late it is issued. Triton's interpreter runs our kernels, so that each counts as one launch.
"""

import argparse
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.harness.arguments import positive
from benchmarks.harness.contenders import CONTENDERS, Job
from benchmarks.harness.models import Model, tied_llama
from tests.support.gpu_standin import checker
from tests.support.gpu_standin.checks import Use
from tests.support.ranks import Ranks

_LAUNCHES_THAT_HIDE = 5
# One block is in flight each way, and only the norms persist. The defaults give a large model the same.
_SIZES = {"reduce_bucket_size": 1, "stage3_prefetch_bucket_size": 1, "stage3_param_persistence_threshold": 512}
_RESHARDING = {**_SIZES, "stage3_max_reuse_distance": 0}
_ON_HOST = {"device": "cpu", "pin_memory": True}
_OFFLOADED = {**_RESHARDING, "offload_optimizer": _ON_HOST, "offload_param": _ON_HOST}
_OVERLAP = {"dsbackend": {"overlap_param_gather": True}}

JOBS = {
    "stage 2": Job("", "dsbackend", 2, zero=_SIZES),
    "stage 2, overlap_param_gather": Job("", "dsbackend", 2, zero=_SIZES, sections=_OVERLAP),
    "stage 3, all cached": Job("", "dsbackend", 3, zero=_SIZES),
    "stage 3, all persistent": Job("", "dsbackend", 3, zero={"reduce_bucket_size": 1}),
    "FSDP2, not resharding": Job("", "fsdp2", 2),
    "stage 3": Job("", "dsbackend", 3, zero=_RESHARDING),
    "FSDP2": Job("", "fsdp2", 3),
    "stage 3, offloaded": Job("", "dsbackend", 3, zero=_OFFLOADED),
    "FSDP2, offloaded": Job("", "fsdp2", 3, zero=_OFFLOADED),
    "the model alone": Job("", "baseline"),
}
_COLUMNS = ["host syncs", "launches", "collectives", "collective bytes", "exposed bytes", "exposed copy bytes"]


def llama(blocks: int, width: int, tokens: int) -> Model:
    model = tied_llama(blocks, width, 3 * width, 4, 4, 8 * width, tokens)
    return replace(model, settings=model.settings | {"tie_word_embeddings": False})


@contextmanager
def _counting_exposed_bytes() -> Iterator[None]:
    launch, compute = checker.launch, torch.cuda.current_device()
    in_flight: list[tuple[int, int, int, str, int]] = []

    def watched(stream: int, name: str, uses: list[Use]) -> None:
        launch(stream, name, uses)
        now, own = checker.record(compute), checker.record(stream)
        is_collective = "::" not in name and "Triton" not in name
        if is_collective or (name == "aten::copy_" and min(use.device for use in uses) < 0):
            size = max(sum(use.end - use.start for use in uses if use.written == kind) for kind in (True, False))
            column = "exposed bytes" if is_collective else "exposed copy bytes"
            in_flight.append((stream, own[stream], own.get(compute, 0), column, size))
        for transfer in [transfer for transfer in in_flight if now.get(transfer[0], 0) >= transfer[1]]:
            in_flight.remove(transfer)
            if now[compute] - transfer[2] < _LAUNCHES_THAT_HIDE:
                checker.counts[transfer[3]] += transfer[4]

    checker.launch = watched  # type: ignore[method-assign]
    try:
        yield
    finally:
        del checker.launch


def count_step(job: Job, model: Model) -> dict[str, int]:
    """Run it on the stand-in's ranks. The first step records the order of the collectives, and the second counts."""
    gc.collect()
    held = checker.allocated
    step = CONTENDERS[job.contender](model.build(), job)
    batches = [model.batch(index, dist.get_rank(), torch.device("cuda")) for index in range(job.accumulation)]
    with _counting_exposed_bytes():
        step(batches)
        before = checker.counts.copy()
        checker.peak = checker.allocated
        step(batches)
    return {column: checker.counts[column] - before[column] for column in _COLUMNS} | {
        "peak bytes": checker.peak - held
    }


def _join() -> None:
    torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl")  # FSDP2 takes the norm of offloaded gradients on the host.


def standin_ranks(world: int) -> Ranks:
    return Ranks(world, timeout=None, setup=_join, device="standin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="ROW")
    parser.add_argument("--blocks", type=positive, default=16)
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--tokens", type=positive, default=16, help="in a micro-batch")
    parser.add_argument("--accumulation", type=positive, default=1, help="micro-batches in a step")
    parser.add_argument("--ranks", type=positive, default=2)
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    model = llama(options.blocks, options.width, options.tokens)
    rows = []
    with standin_ranks(options.ranks) as ranks:
        for name in options.jobs:
            counts = ranks.run(count_step, replace(JOBS[name], accumulation=options.accumulation), model, deadline=600)
            rows.append({"job": name} | {column: f"{count:,}" for column, count in counts[0].items()})
    print(f"{options.blocks} blocks of width {options.width}, {options.accumulation} x {options.tokens} tokens\n")
    print(report.table(rows))


if __name__ == "__main__":
    main()
