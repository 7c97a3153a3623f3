"""A whole Hugging Face Trainer fine-tune on dsbackend and on the real DeepSpeed, from the command to its exit.

    python -m benchmarks.trainer
    python -m benchmarks.trainer --stages 3 --steps 100

Both run the same script and config under torchrun. The job loads the model, trains in bf16 with AdamW, and writes one
checkpoint and the final model. An untimed run of each comes first, in which DeepSpeed compiles its ops.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import report
from benchmarks.harness.measure import MIB
from benchmarks.harness.ranks import DEADLINE, default_device
from benchmarks.step import positive
from tests.support.ranks import free_port

PREFIXES = {"deepspeed": [], "dsbackend": [sys.executable, "-m", "dsbackend", "exec"]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--contenders", nargs="+", choices=PREFIXES, default=list(PREFIXES))
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=[2, 3])
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch", type=positive, default=2, help="sequences on each rank (default: 2)")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sequence (default: 128)")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--no-warmup", action="store_true", help="leave out the untimed runs")
    parser.add_argument("--out", type=Path, default=Path("out/trainer.md"))
    return parser.parse_args()


def config_of(stage: int) -> dict[str, Any]:
    """The usual config for the Trainer, which leaves all it can to the Trainer's arguments."""

    def auto(*keys: str) -> dict[str, Any]:
        return dict.fromkeys(keys, "auto")

    zero = {"stage": stage, **auto("reduce_bucket_size")}
    if stage == 3:
        zero |= auto("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    return {
        **auto("train_batch_size", "train_micro_batch_size_per_gpu"),
        **auto("gradient_accumulation_steps", "gradient_clipping"),
        "bf16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "zero_optimization": zero,
    }


def fine_tune(contender: str, stage: int, steps: int, options: argparse.Namespace) -> dict[str, float]:
    job = {"model": options.model, "batch": options.batch, "length": options.length, "steps": steps}
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed needs ninja.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PATH": search_path}
    # Beside the results, because the system's temporary folder is often memory.
    with tempfile.TemporaryDirectory(dir=options.out.parent.resolve()) as folder:
        Path(folder, "job.json").write_text(json.dumps(job | {"config": config_of(stage)}))
        command = [*PREFIXES[contender], *launcher, "-m", "benchmarks.trainer_job", folder]
        os.sync()  # So that no run pays for the writes of the one before.
        start = time.time()
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE)
        end = time.time()
        if done.returncode:
            sys.exit(f"{done.stderr}\nThe run on {contender} failed.")
        ranks = [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(options.ranks)]
    first = ranks[0]
    if first["contender"] != contender:
        sys.exit(
            "The import redirect is on, so the peer would be dsbackend. Run the benchmark without `dsbackend exec`."
        )
    return {
        "whole s": end - start,
        "start-up s": first["first step"] - start,
        "training s": first["last step"] - first["first step"],
        "saving and exit s": end - first["last step"],
        "peak host MiB": max(rank["host peak"] for rank in ranks) // MIB,
        "mean loss": round(first["loss"], 3),
    }


def main() -> None:
    options = parse_arguments()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for contender in [] if options.no_warmup else options.contenders:
        fine_tune(contender, options.stages[-1], 1, options)
    rows = []
    for stage in options.stages:
        results = {}
        for contender in options.contenders:
            results[contender] = fine_tune(contender, stage, options.steps, options)
            print(f"stage {stage}, {contender}: {results[contender]['whole s']:.1f} s", file=sys.stderr)
        for contender, figures in results.items():
            row: dict[str, object] = {"stage": stage, "contender": contender}
            row |= {name: f"{value:.1f}" if name.endswith(" s") else value for name, value in figures.items()}
            if contender == "dsbackend" and "deepspeed" in results:
                row["speed-up"] = f"{results['deepspeed']['whole s'] / figures['whole s']:.2f}x"
            rows.append(row)
    conditions = (
        f"{options.model}, {options.steps} steps of {options.batch} x {options.length} tokens on each of "
        f"{options.ranks} ranks of one thread, bf16, AdamW; {report.hardware(default_device())}"
    )
    text = f"{conditions}\n\n{report.table(rows, 2)}\n"
    print(text)
    options.out.write_text(text)


if __name__ == "__main__":
    main()
