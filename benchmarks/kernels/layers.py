"""Forward plus backward of each layer kernel, beside eager torch, torch's fused op and torch.compile.

On a GPU, DeepSpeed's Triton ops and Liger Kernel (if it is installed) join in, and peak memory is shown too.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import report
from benchmarks.harness.measure import MIB
from benchmarks.harness.ranks import default_device
from benchmarks.kernels.layer_cases import SIZES, Case, cases
from benchmarks.kernels.timing import median_seconds


def forward_and_backward(function: Callable[..., Any], inputs: list[Tensor]) -> Callable[[], object]:
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    grads: list[Tensor] = []

    def run() -> object:
        outputs = function(*inputs)
        if not grads:
            grads.extend(map(torch.ones_like, outputs if isinstance(outputs, tuple) else [outputs]))
        return torch.autograd.grad(outputs, trained, grads)

    return run


def peak_gpu_mib(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) // MIB


def compare(case: Case, device: str, with_compile: bool) -> dict[str, str]:
    functions = {"dsbackend": case.ours, "eager": case.composed}
    if with_compile:
        functions["torch.compile"] = torch.compile(case.composed)
    # Each has its own inputs, because Liger's kernels overwrite theirs.
    contenders = {name: forward_and_backward(each, case.inputs()) for name, each in (functions | case.peers).items()}
    seconds = median_seconds(contenders, device)
    ours = seconds["dsbackend"]
    cells = {name: f"{theirs / ours:.2f}x" for name, theirs in seconds.items()} | {"dsbackend": f"{ours * 1e3:.3f} ms"}
    if device == "cuda":
        return {name: f"{cell}, {peak_gpu_mib(contenders[name])} MiB" for name, cell in cells.items()}
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--sizes", choices=SIZES, help="default: llama3-8b on a GPU, smollm2-135m on the CPU")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    sizes = options.sizes or ("llama3-8b" if options.device == "cuda" else "smollm2-135m")
    known = cases(SIZES[sizes], getattr(torch, options.dtype), options.device)
    if unknown := set(options.kernels) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))} on this device; choose from {', '.join(known)}")

    rows = []
    for name in options.kernels or known:
        rows.append({"kernel": name, **compare(known[name], options.device, not options.no_compile)})
        print(*(f"{heading}: {cell}" for heading, cell in rows[-1].items()), sep=", ", file=sys.stderr)
    print(f"Sizes of {sizes}, {options.dtype}, {options.threads} threads; {report.hardware(options.device)}")
    print(f"A peer's column is its time over ours.\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
