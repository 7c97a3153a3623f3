"""The host's Adam step of a mixed-precision run, beside DeepSpeedCPUAdam, torch's fused AdamW and a plain copy.

The work: scale a bf16 gradient for clipping, update fp32 weights and moments, and write bf16 weights.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import dsbackend_kernels as kernels
from benchmarks.harness import report
from benchmarks.kernels.timing import median_seconds

LR, WEIGHT_DECAY, CLIPPING = 1e-4, 0.01, 1.0
BYTES_PER_ELEMENT = 28  # The least that the step can move: 2 + 3 * 4 read, and as much written.

Step = Callable[[bool], None]  # The argument says whether to compute the gradient's norm too.


def ours(grad: torch.Tensor, out: torch.Tensor) -> Step:
    param, exp_avg, exp_avg_sq = torch.randn(len(grad)), torch.zeros(len(grad)), torch.zeros(len(grad))
    settings = {"lr": LR, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": WEIGHT_DECAY}

    def step(with_norm: bool) -> None:
        scale = CLIPPING / kernels.sum_of_squares([grad]).sqrt() if with_norm else torch.tensor(0.5)
        kernels.adam_step(param, grad, exp_avg, exp_avg_sq, step=1, grad_scale=scale, out=out, **settings)

    return step


def peer(optimizer_class: Callable[..., torch.optim.Optimizer], grad: torch.Tensor, out: torch.Tensor) -> Step:
    param = torch.randn(len(grad))
    wide_grad = param.grad = torch.zeros(len(grad))
    optimizer = optimizer_class([param], lr=LR, weight_decay=WEIGHT_DECAY)

    def step(with_norm: bool) -> None:
        wide_grad.copy_(grad)
        wide_grad.mul_(CLIPPING / wide_grad.norm() if with_norm else 0.5)
        optimizer.step()
        out.copy_(param)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=63_000_000)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed needs ninja.
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    grad = torch.randn(options.elements).bfloat16()
    out = torch.zeros_like(grad)
    steps = {
        "dsbackend": ours(grad, out),
        "DeepSpeedCPUAdam": peer(DeepSpeedCPUAdam, grad, out),
        "torch AdamW, fused": peer(partial(torch.optim.AdamW, fused=True), grad, out),
    }
    source, target = torch.ones(options.elements), torch.zeros(options.elements)
    contenders = {name: partial(step, False) for name, step in steps.items()}
    contenders |= {f"{name} with norm": partial(step, True) for name, step in steps.items()}
    seconds = median_seconds({**contenders, "copy": partial(target.copy_, source)}, "cpu")

    rows = [
        {
            "step": name,
            "ms": f"{seconds[name] * 1e3:.1f}",
            "vs DeepSpeed": f"{seconds['DeepSpeedCPUAdam'] / seconds[name]:.2f}x",
            "useful GB/s": f"{BYTES_PER_ELEMENT * options.elements / seconds[name] / 1e9:.1f}",
            "ms with the norm": f"{seconds[f'{name} with norm'] * 1e3:.1f}",
        }
        for name in steps
    ]
    copy_speed = 2 * source.nbytes / seconds["copy"] / 1e9
    rows.append({"step": "fp32 copy", "ms": f"{seconds['copy'] * 1e3:.1f}", "useful GB/s": f"{copy_speed:.1f}"})
    print(f"{options.elements:,} elements; {kernels.describe()['CPU kernels']}; {report.hardware('cpu')}\n")
    print(report.table(rows))


if __name__ == "__main__":
    main()
