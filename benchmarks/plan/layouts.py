"""The planner's predicted times against measured ones, on two ranks, and how near its pick comes to the fastest.

    python -m benchmarks.plan.layouts
    python -m benchmarks.plan.layouts --link 1000

It first measures the machine, as `dsbackend plan --measure` does. The pick is that of a search with nothing held fixed.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import AutoConfig

from benchmarks.harness import link, report
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks
from benchmarks.plan.running import Planned, one_layout, start
from dsbackend.device.current import synchronize
from dsbackend.distributed.group import Group
from dsbackend.plan.measure import measure_hardware
from dsbackend.plan.report import describe
from dsbackend.plan.request import Request

_SIZES = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024}
MODELS = {
    "llama": {"hidden_size": 384, "intermediate_size": 1024, **_SIZES},
    "mixtral": {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 4, **_SIZES},
}
_CONFIG = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}  # In fp32, which every CPU is good at.
_SEQUENCE, _BATCH = 128, 8
_LAYOUTS: list[dict[str, Any]] = [
    *({"stage": stage, "samples": 4} for stage in range(4)),
    {"stage": 1, "samples": 1},
    {"stage": 2, "samples": 2},
    {"stage": 1, "samples": 4, "recompute": "full"},
    {"stage": 3, "samples": 4, "recompute": "selective"},
    {"tp": 2, "samples": 8},
    {"sp": 2, "samples": 8},
    {"pp": 2, "samples": 4},
    {"pp": 2, "samples": 1},
    {"pp": 2, "samples": 2, "schedule": "zero_bubble"},
]


def measured_hardware() -> str:
    return measure_hardware(Group.world(current_device())).model_dump_json()


def timed(planned: Planned, steps: int) -> float:
    """The median update, after one that warms up."""
    engine, update = start(planned)
    seconds = []
    for _ in range(steps + 1):
        dist.barrier()
        began = time.perf_counter()
        update()
        synchronize(current_device())
        dist.barrier()
        seconds.append(time.perf_counter() - began)
    engine.destroy()
    return statistics.median(seconds[1:])


def compare(ranks: Any, name: str, folder: str, hardware: Path, steps: int, limit: int | None) -> None:
    AutoConfig.for_model(name, **MODELS[name]).save_pretrained(folder)
    job: dict[str, Any] = {
        "config": _CONFIG,
        "gpus": 2,
        "hardware": str(hardware),
        "sequence": _SEQUENCE,
        "batch": _BATCH,
    }
    (pick,) = Request(**job).search(folder).best(1)
    layouts = [*_LAYOUTS, *[{"ep": 2, "samples": 4}] * (name == "mixtral")][:limit]
    estimates = [pick, *(one_layout(folder, **job, **layout) for layout in layouts)]
    rows, times = [], []
    for layout, estimate in {describe(each.layout): each for each in estimates}.items():
        times.append(seconds := max(ranks.run(timed, Planned.of(folder, estimate), steps, deadline=DEADLINE)))
        milliseconds = {"predicted ms": round(estimate.seconds * 1e3), "measured ms": round(seconds * 1e3)}
        rows.append({"layout": layout, **milliseconds, "error": f"{estimate.seconds / seconds - 1:+.0%}"})
    print(
        f"\n{name}\n\n{report.table(rows)}\n\n"
        f"The pick, in the first row, takes {times[0] / min(times) - 1:.1%} longer than the fastest.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layouts", type=int, help="time only so many besides the pick")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    link.add_argument(parser)
    options = parser.parse_args()
    link.throttle(options.link)
    if options.link:
        os.environ["DSBACKEND_TRANSPORT"] = link.TRANSPORT
    with pinned_ranks(2, options.device) as ranks, tempfile.TemporaryDirectory() as folder:
        hardware = Path(folder, "hardware.json")
        hardware.write_text(ranks.run(measured_hardware, deadline=DEADLINE)[0])
        print(f"{report.hardware(options.device)}\n{hardware.read_text()}")
        for name in options.models:
            compare(ranks, name, folder, hardware, options.steps, options.layouts)


if __name__ == "__main__":
    main()
