"""A training step with the fused kernels off and on: time and peak memory.

    python -m benchmarks.fused_step

On a GPU, Liger Kernel (if it is installed) and torch.compile run in the same engine as peers.
"""

import argparse
import importlib.util
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import measure, report
from benchmarks.harness.contenders import Job, on_dsbackend
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks

VARIANTS = ["off", "on", "liger", "torch.compile"]


class Training:
    """A rank's model and engine."""

    current: "Training"

    def __init__(self, model: Model, variant: str, stage: int) -> None:
        module = model.build()
        if variant == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(model=module)
        if variant == "torch.compile":
            module.compile()
        job = Job("", "dsbackend", stage, sections={"dsbackend": {"fused_kernels": variant == "on"}})
        self.model, self.step, self.loss = model, on_dsbackend(module, job), torch.tensor(0.0)

    def train(self, batch: dict[str, torch.Tensor]) -> None:
        self.loss = self.step([batch])


def build(model: Model, variant: str, stage: int) -> None:
    Training.current = Training(model, variant, stage)
    measure.reset_peak_memory()


def time_step(index: int) -> tuple[float, int, float]:
    training = Training.current
    batch = training.model.batch(index, dist.get_rank(), current_device())
    return measure.timed(partial(training.train, batch)), measure.peak_memory(), training.loss.item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument(
        "--model",
        choices=["smollm2-135m", "llama3.2-1b"],
        help="default: llama3.2-1b on a GPU, smollm2-135m on the CPU",
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="the first is the baseline")
    parser.add_argument("--tokens", type=int, help="in a rank's micro-batch")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--ranks", type=int, help="default: 2 on the CPU, and every GPU")
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after one that is not")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.model = options.model or ("llama3.2-1b" if on_gpu else "smollm2-135m")
    options.ranks = options.ranks or (torch.cuda.device_count() if on_gpu else 2)
    if options.variants is None:
        has_liger = importlib.util.find_spec("liger_kernel") is not None
        options.variants = [name for name in VARIANTS if has_liger or name != "liger"] if on_gpu else VARIANTS[:2]
    return options


def run_in_turns(variants: list[str], model: Model, options: argparse.Namespace) -> dict[str, tuple[float, int, float]]:
    """Each variant's median seconds, peak bytes and last loss."""
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    results = {}
    with ExitStack() as stack:
        entrants = {name: stack.enter_context(pinned_ranks(options.ranks, options.device)) for name in variants}
        for name, ranks in entrants.items():
            ranks.run(build, model, name, options.stage, deadline=DEADLINE)
            ranks.run(time_step, 0, deadline=DEADLINE)
        for index in range(1, options.steps + 1):
            for name, ranks in entrants.items():
                times, peaks, losses = zip(*ranks.run(time_step, index, deadline=DEADLINE), strict=True)
                seconds[name].append(max(times))
                print(f"step {index}, {name}: {max(times):.2f} s, {max(peaks) // measure.MIB} MiB", file=sys.stderr)
                results[name] = statistics.median(seconds[name]), max(peaks), losses[0]
    return results


def main() -> None:
    options = parse_arguments()
    model = replace(MODELS[options.model], tokens=options.tokens or MODELS[options.model].tokens)
    results: dict[str, tuple[float, int, float]] = {}
    # A GPU holds one at a time.
    for lot in [[name] for name in options.variants] if options.device == "cuda" else [options.variants]:
        results |= run_in_turns(lot, model, options)

    base_seconds, base_peak, _ = results[options.variants[0]]
    rows = [
        {
            "kernels": name,
            "ms/step": f"{seconds * 1000:.0f}",
            "speed": f"{base_seconds / seconds:.2f}x",
            "peak MiB": peak // measure.MIB,
            "memory": f"{peak / base_peak - 1:+.0%}",
            "loss": f"{loss:.4f}",
        }
        for name, (seconds, peak, loss) in results.items()
    ]
    print(f"{options.model}, {model.tokens} tokens on each of {options.ranks} ranks, stage {options.stage}, bf16")
    print(f"{report.hardware(options.device)}\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
