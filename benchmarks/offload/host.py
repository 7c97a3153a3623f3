"""A step with the optimizer offloaded to the host, beside DeepSpeed's, with and without its `reflow` engine.

python -m benchmarks.offload.host
"""

import argparse
import sys

from benchmarks.harness import report
from benchmarks.harness.compare import compare
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import default_device

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "deep-llama"])
    parser.add_argument("--stages", nargs="+", type=int, choices=[1, 2, 3], default=[2, 3])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument(
        "--reflow", action="store_true", help="at stage 3, add DeepSpeed's other engine; it needs a GPU"
    )
    options = parser.parse_args()

    rows = []
    for model in options.models:
        for stage in options.stages:
            jobs = [Job(model, contender, stage, zero=OFFLOAD) for contender in ("dsbackend", "deepspeed")]
            if stage == 3 and options.reflow:
                jobs.append(Job(model, "deepspeed", stage, zero={**OFFLOAD, "reflow": {}}, variant="reflow"))
            results = compare(jobs, world=options.ranks, device=options.device, steps=MODELS[model].steps)
            for result in results:
                row = {"model": model, "stage": stage, "contender": result.job.label}
                row["ms/step"] = f"{result.median_seconds * 1000:.0f}"
                row["x dsbackend"] = f"{result.median_seconds / results[0].median_seconds:.2f}"
                rows.append(row | {"peak MiB": result.peak_bytes // MIB, "loss": f"{result.loss:.3f}"})
                print(*rows[-1].values(), file=sys.stderr)
    print(f"{options.ranks} ranks of one thread; {report.hardware(options.device)}\n\n{report.table(rows, 3)}")


if __name__ == "__main__":
    main()
