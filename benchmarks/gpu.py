"""Llama 3.2 1B at 8,192 tokens a GPU, beside FSDP2 and DeepSpeed, and then the kernels: `make gpu-bench`.

A GPU holds one contender at a time, so they run one after another. The report names whatever fails or hangs, and the
rest goes on. The exit status is 0 if all of dsbackend's own rows and the kernels ran.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import torch

from benchmarks.harness import report
from benchmarks.harness.arguments import positive
from benchmarks.harness.compare import Entrant, Result
from benchmarks.harness.contenders import ADAMW, Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import idle_ranks
from dsbackend.device import peak_rates
from tests.support.ranks import RankError, Ranks
from tools import timed_run
from tools.timed_run import TimedRun, last_line, run_command

ROW_SECONDS = 120  # DeepSpeed compiles its optimizer within its row.

KERNEL_BENCHMARKS = {  # With the arguments of a rehearsal.
    "layers": ["rms_norm", "linear_cross_entropy", "--sizes", "tiny", "--no-compile"],
    "optimizers": ["--elements", "4096"],
}


FUSED = {"fused_kernels": True}
COMPILED = {**FUSED, "compile": True}
FP8 = {"quantization": {"subchannel": {"enabled": True}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
OVERLAP = {"dsbackend": {"overlap_host_update": True}}
OPTIONS = {
    "fused kernels": {"dsbackend": FUSED},
    "fused, compiled": {"dsbackend": COMPILED},
    "fused, compiled, FP8": {"dsbackend": COMPILED, **FP8},
    "fused, 8-bit state": {"dsbackend": {**FUSED, "optimizer_state": "8bit"}},
    "fused, selective recomputation": {"dsbackend": {**FUSED, "recompute": "selective"}},
    "fused, full recomputation": {"dsbackend": {**FUSED, "recompute": "full"}},
}


def jobs_of(model: str, device: str) -> list[Job]:
    """The most telling come first, in case time runs out."""
    can_compile = device != "standin"
    # This one needs no CUDA compiler.
    torch_adamw = {"optimizer": {"type": "AdamW", "params": {**ADAMW, "torch_adam": True, "fused": True}}}
    plain = [
        Job(model, "dsbackend", 3),
        Job(model, "fsdp2", 3),
        Job(model, "deepspeed", 3, sections=torch_adamw, variant="torch's AdamW"),
    ]
    with_options = [
        Job(model, "dsbackend", 3, sections=sections, variant=name)
        for name, sections in OPTIONS.items()
        if can_compile or "compile" not in sections["dsbackend"]
    ]
    compiled_peer = [Job(model, "fsdp2", 3, sections={"compile": True}, variant="compiled")] if can_compile else []
    at_stage_2 = [replace(job, stage=2) for job in plain]
    offloaded = [Job(model, "dsbackend", 2, zero=OFFLOAD, variant="offload")]
    if device != "cpu":  # CPU ranks refuse it.
        offloaded.append(replace(offloaded[0], sections=OVERLAP, variant="offload, overlap_host_update"))
    others = [Job(model, "baseline"), *compiled_peer, *at_stage_2, *offloaded, Job(model, "deepspeed", 3)]
    return [*plain, *with_options, *others]


def name_of(job: Job) -> str:
    return job.label if job.contender == "baseline" else f"{job.label}, stage {job.stage}"


def time_job(job: Job, idle: Ranks, device: str, steps: int, seconds: float) -> Result:
    entrant = Entrant(job, world=len(idle.processes), device=device, until=time.monotonic() + seconds, idle=idle)
    return entrant.result(entrant.time_steps(steps))


def figures_of(result: Result, peak_tflops: float | None) -> dict[str, object]:
    model = MODELS[result.job.model]
    tokens_per_second = model.tokens / result.median_seconds
    achieved = tokens_per_second * model.flops_per_token()
    return {
        "ms/step": f"{result.median_seconds * 1000:.0f}",
        "range": f"{min(result.step_seconds) * 1000:.0f}-{max(result.step_seconds) * 1000:.0f}",
        "tokens/s a GPU": f"{tokens_per_second:,.0f}",
        "MFU": f"{achieved / (peak_tflops * 1e12):.1%}" if peak_tflops else "",
        "peak MiB": result.peak_bytes // MIB,
    }


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.run = run = TimedRun("gpu-bench", options)
        self.model = "tiny-llama" if run.is_rehearsal else "llama3.2-1b"
        self.device = "cpu" if run.device == "cpu" else "cuda"
        self.world = options.ranks or (1 if run.is_rehearsal else torch.cuda.device_count())
        self.steps = options.steps or MODELS[self.model].steps
        card = "" if run.is_rehearsal else torch.cuda.get_device_name()
        self.peak_tflops = options.peak_tflops or peak_rates.peak_tflops(card)
        self.rows: list[dict[str, object]] = []
        self.problems: list[str] = []
        self.kernel_sections: list[str] = []
        self.succeeded = True

    def add_row(self, job: Job, idle: Ranks) -> None:
        name = name_of(job)
        print(f"Running {name}", flush=True)
        try:
            with idle:
                result = time_job(job, idle, self.device, self.steps, min(ROW_SECONDS, self.run.left()))
        except (RankError, TimeoutError, ConnectionError) as error:
            with (self.run.logs / "llama.log").open("a") as log:
                print(f"{name}: {error}\n", file=log)
            self.problems.append(f"- {name} has no figures: {last_line(str(error))}")
            self.succeeded &= job.contender != "dsbackend"
            return
        figures = figures_of(result, self.peak_tflops)
        if self.run.is_rehearsal:
            figures = dict.fromkeys(figures, "-")
        is_baseline = job.contender == "baseline"
        row = {"contender": job.label, "stage": "" if is_baseline else job.stage, **figures}
        self.rows.append({**row, "loss": "" if is_baseline else f"{result.loss:.3f}"})

    def add_kernels(self, name: str, seconds: float) -> None:
        print(f"Running the kernels: {name}", flush=True)
        command = ["-m", f"benchmarks.kernels.{name}", "--device", self.device]
        if self.run.device == "standin":
            command = ["-m", "tests.support.gpu_standin", *command]
        if self.run.is_rehearsal:
            command += KERNEL_BENCHMARKS[name]
        log = self.run.logs / f"{name}.log"
        status = run_command([sys.executable, *command], log, seconds)
        output = log.read_text()
        if status != 0:
            self.succeeded = False
            text = f"Stopped after {seconds:.0f} s." if status is None else f"It failed: {last_line(output)}"
        elif self.run.is_rehearsal:
            text = "It ran. A rehearsal has no figures."
        else:
            table = "\n".join(line for line in output.splitlines() if line.startswith("|"))
            text = f"A peer's column is its time over ours.\n\n{table}"
        self.kernel_sections.append(f"## Kernels: {name}\n\n{text}")

    def sections(self) -> list[str]:
        peak = f"MFU is of {self.peak_tflops:g} TFLOP/s" if self.peak_tflops else "MFU needs --peak-tflops"
        conditions = (
            f"Random weights, {MODELS[self.model].tokens:,} tokens a rank, {self.world} rank(s), bf16, AdamW; the "
            f"median of {self.steps} steps. {'A rehearsal has no figures' if self.run.is_rehearsal else peak}."
        )
        sections = [f"## {self.model}", conditions, report.table(self.rows), "\n".join(self.problems)]
        return [section for section in [*sections, *self.kernel_sections] if section]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, help="default: one for each GPU")
    parser.add_argument("--steps", type=positive, help="steps to time, after two that are not (default: 10)")
    parser.add_argument("--peak-tflops", type=positive, help="for MFU; known for common GPUs")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the rows and kernels")
    timed_run.add_arguments(parser)
    options = parser.parse_args()
    benchmark = Benchmark(options)
    run = benchmark.run
    if run.device == "standin":
        os.environ["TRITON_INTERPRET"] = "1"

    # A build that is stopped at its deadline leaves a lock, on which every later build in that folder would wait.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as builds, ExitStack() as stack:
        os.environ["TORCH_EXTENSIONS_DIR"] = builds
        jobs = [job for job in jobs_of(benchmark.model, run.device) if options.only.search(name_of(job))]
        with ThreadPoolExecutor() as pool:  # Each row's imports take longer than its steps.
            starts = [pool.submit(idle_ranks, benchmark.world, benchmark.device) for _ in jobs]
        for job, idle in zip(jobs, [stack.enter_context(start.result()) for start in starts], strict=True):
            benchmark.add_row(job, idle)
            run.write_report(["**INCOMPLETE**", *benchmark.sections()])
        kernels = list(filter(options.only.search, KERNEL_BENCHMARKS))
        for done, name in enumerate(kernels):
            benchmark.add_kernels(name, run.left() / (len(kernels) - done))
            run.write_report(["**INCOMPLETE**", *benchmark.sections()])
    run.finish([*([] if benchmark.succeeded else ["**FAILED**"]), *benchmark.sections()], benchmark.succeeded)


if __name__ == "__main__":
    main()
