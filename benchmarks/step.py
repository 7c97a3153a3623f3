"""Step time and peak memory of dsbackend, the real DeepSpeed, FSDP2 and the compute-only baseline, side by side.

    python -m benchmarks.step
    python -m benchmarks.step --models deep-llama --contenders dsbackend --stages 3
    python -m benchmarks.step --models deep-llama --contenders dsbackend dsbackend-quantized --stages 3 --link 400

The contenders of one model and stage take turns, and the baseline is measured again beside each stage. On CPU
dsbackend has two rows: with shared memory, and with torch's collectives, which are what GPUs get. With `--link`
the first goes over TCP too.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import link, report
from benchmarks.harness.arguments import positive
from benchmarks.harness.compare import Result, compare
from benchmarks.harness.contenders import CONTENDERS, Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import default_device

# By default stage 3 may keep a small model's parameters from forward to backward. This row shows it releasing them.
NO_REUSE = "dsbackend-no-reuse"
TORCH_TRANSPORT = "dsbackend-torch"
QUANTIZED = "dsbackend-quantized"
ROWS = ["baseline", "dsbackend", TORCH_TRANSPORT, NO_REUSE, QUANTIZED, "deepspeed", "fsdp2"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "deep-llama"])
    parser.add_argument("--contenders", nargs="+", choices=ROWS, default=[row for row in ROWS if row != QUANTIZED])
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=range(4))
    parser.add_argument("--steps", type=positive, help="steps to time (default: 4 to 60, by model)")
    parser.add_argument("--warmup", type=positive, default=2, help="untimed steps first (default: 2)")
    parser.add_argument("--accumulation", type=positive, default=1, help="micro-batches in a step")
    parser.add_argument("--ranks", type=positive, help="default: 2, or 1 with a single GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--offload", choices=["cpu", "nvme"], help="offload the optimizer, at stages 1 to 3")
    parser.add_argument("--offload-params", action="store_true", help="with --offload: at stage 3, parameters too")
    parser.add_argument("--config", type=json.loads, default={}, help="more top-level config keys, as JSON")
    parser.add_argument("--out", type=Path, default=Path("out/step"), help="where OUT.md, .json and .png go")
    parser.add_argument("--verbose", action="store_true", help="show what the ranks print")
    link.add_argument(parser)
    options = parser.parse_args()
    gpus = torch.cuda.device_count()
    options.ranks = options.ranks or (1 if options.device == "cuda" and gpus == 1 else 2)
    if options.device == "cuda" and options.ranks > gpus:
        parser.error(f"{options.ranks} ranks need as many GPUs, and this machine has {gpus}")
    if options.offload_params and not options.offload:
        parser.error("--offload-params needs --offload")
    if options.link and options.device == "cuda":
        parser.error("--link needs --device cpu: the GPUs of one machine do not talk over its loopback")
    return options


def jobs_of(model: str, stage: int, options: argparse.Namespace, nvme_path: str) -> list[Job]:
    zero: dict[str, Any] = {}
    if options.offload and stage > 0:
        zero["offload_optimizer"] = {"device": options.offload, "nvme_path": nvme_path}
        if options.offload_params and stage == 3:
            zero["offload_param"] = zero["offload_optimizer"]

    def job(contender: str, variant: str = "", **more_zero: Any) -> Job:
        transport = link.TRANSPORT if options.link else ""
        keys = {**zero, **more_zero}
        return Job(model, contender, stage, options.accumulation, keys, options.config, variant, transport)

    jobs = {name: job(name) for name in CONTENDERS}
    jobs[QUANTIZED] = job("dsbackend", "quantized", zero_quantized_weights=stage == 3, zero_quantized_gradients=True)
    if options.device == "cpu":
        jobs[TORCH_TRANSPORT] = replace(job("dsbackend", "torch's collectives"), transport="torch")
    if stage == 3:
        jobs[NO_REUSE] = job("dsbackend", "reuse distance 0", stage3_max_reuse_distance=0)
    # FSDP2 runs "like stage 2" beside stage 1 too, since it then shards at least as much.
    if stage == 0 or options.offload == "nvme":
        del jobs["fsdp2"]  # It has nothing of the kind.
    return [jobs[name] for name in ROWS if name in jobs and name in options.contenders]


def row_of(result: Result, results: list[Result], device: str) -> dict[str, object]:
    job, seconds = result.job, result.median_seconds

    beside = {
        other.job.contender: other.median_seconds
        for other in results
        if (other.job.model, other.job.stage) == (job.model, job.stage)
    }
    baseline = beside.get("baseline") if job.contender != "baseline" else None
    peers = [beside[name] for name in ("deepspeed", "fsdp2") if name in beside]
    row = {
        "model": job.model,
        "stage": job.stage,
        "contender": job.label,
        "ms/step": f"{seconds * 1000:.0f}",
        "range": f"{min(result.step_seconds) * 1000:.0f}-{max(result.step_seconds) * 1000:.0f}",
        "x baseline": f"{seconds / baseline:.2f}" if baseline else "",
        "ms added": f"{(seconds - baseline) * 1000:.0f}" if baseline else "",
        "vs best peer": f"{min(peers) / seconds:.2f}x" if peers and job.contender == "dsbackend" else "",
        "peak MiB": result.peak_bytes // MIB,
        "set-up MiB": result.setup_peak_bytes // MIB,
        "loss": f"{result.loss:.3f}" if job.contender != "baseline" else "",
        "host syncs": result.host_syncs,
    }
    if device == "cuda":
        row["host MiB"] = result.host_peak_bytes // MIB
    if result.collective_bytes is not None:
        row |= {"collectives": result.collectives, "MiB in them": f"{result.collective_bytes / MIB:.1f}"}
    return row


def panels_of(model: str, results: list[Result]) -> dict[str, report.Bars]:
    times: dict[str, dict[str, float]] = {}
    peaks: dict[str, dict[str, float]] = {}
    for result in results:
        if result.job.model == model:
            group = f"stage {result.job.stage}"
            times.setdefault(group, {})[result.job.label] = result.median_seconds * 1000
            peaks.setdefault(group, {})[result.job.label] = result.peak_bytes / MIB
    return {f"{model}: ms per step": times, f"{model}: peak MiB per rank": peaks}


def main() -> None:
    options = parse_arguments()
    link.throttle(options.link)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    # Beside the results, because the system's temporary folder is often memory.
    with tempfile.TemporaryDirectory(dir=options.out.parent.resolve()) as nvme_path:
        for model in options.models:
            for stage in options.stages:
                jobs = jobs_of(model, stage, options, nvme_path)
                steps = options.steps or MODELS[model].steps
                where = {"world": options.ranks, "device": options.device, "verbose": options.verbose}
                for result in compare(jobs, steps=steps, warmup=options.warmup, **where):
                    results.append(result)
                    figures = f"{result.median_seconds * 1000:.0f} ms, {result.peak_bytes // MIB} MiB"
                    print(f"{model}, stage {stage}, {result.job.label}: {figures}", file=sys.stderr)
    if not results:
        sys.exit("None of these contenders runs at these stages.")

    offload = f", offload to {options.offload}" if options.offload else ""
    throttled = f", a link of {options.link} Mbit/s" if options.link else ""
    conditions = (
        f"{options.ranks} ranks of one thread, bf16, AdamW, accumulation {options.accumulation}{offload}{throttled}; "
        f"{report.hardware(options.device)}"
    )
    text = f"{conditions}\n\n{report.table([row_of(result, results, options.device) for result in results], 3)}\n"
    print(text)
    Path(f"{options.out}.md").write_text(text)
    Path(f"{options.out}.json").write_text(json.dumps([asdict(result) for result in results], indent=1))
    report.chart([panels_of(model, results) for model in options.models], conditions, Path(f"{options.out}.png"))
    print(f"Saved as {options.out}.md, .json and .png")


if __name__ == "__main__":
    main()
