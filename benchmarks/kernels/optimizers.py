"""The optimizer updates and the reductions on fp32 tensors, beside torch's own and, on a GPU, DeepSpeed's."""

import argparse
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import dsbackend_kernels as kernels
from benchmarks.harness import report
from benchmarks.harness.ranks import default_device
from benchmarks.kernels.timing import median_seconds
from dsbackend_kernels.optimizers.moments import QuantizedMoment

Contenders = dict[str, Callable[[], object]]


def updates(size: int, device: str) -> Iterator[tuple[str, Contenders]]:
    param, grad, first, second = (torch.rand(size, device=device) for _ in range(4))
    param.grad = grad
    common: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
    betas: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, **common}
    sgd: dict[str, Any] = {"momentum": 0.9, "dampening": 0, "nesterov": False}
    memory = torch.zeros(2, QuantizedMoment.nbytes(size), dtype=torch.uint8, device=device)
    moments = QuantizedMoment.of(memory[0], is_signed=True), QuantizedMoment.of(memory[1], is_signed=False)
    ours = {
        "adam_step": partial(kernels.adam_step, param, grad, first, second, eps=1e-8, step=2, **betas),
        "adam_step, 8-bit": partial(kernels.adam_step, param, grad, *moments, eps=1e-8, step=2, **betas),
        "sgd_step": partial(kernels.sgd_step, param, grad, first, step=2, **sgd, **common),
        "adagrad_step": partial(kernels.adagrad_step, param, grad, second, eps=1e-10, **common),
        "lion_step": partial(kernels.lion_step, param, grad, first, **betas),
        "lamb_step": partial(kernels.lamb_step, param, grad, first, second, eps=1e-8, step=2, **betas),
    }
    in_torch: dict[str, Any] = {
        "adam_step": torch.optim.AdamW,
        "sgd_step": partial(torch.optim.SGD, **sgd),
        "adagrad_step": torch.optim.Adagrad,
    }
    in_deepspeed: dict[str, Any] = {}
    if device == "cuda" and report.has_deepspeed():
        from deepspeed.ops import adam, lamb, lion

        classes = {"adam_step": adam.FusedAdam, "lion_step": lion.FusedLion, "lamb_step": lamb.FusedLamb}
        with ThreadPoolExecutor() as pool:  # Each compiles its op, for most of a minute.
            in_deepspeed = {name: pool.submit(kind, [param], **common) for name, kind in classes.items()}

    for name, step in ours.items():
        contenders: Contenders = {"dsbackend": step, "eager": partial(on_reference, step)}
        if name in in_torch:
            contenders["eager"] = in_torch[name]([param], **common).step
            if device == "cpu" or name != "adagrad_step":
                contenders["torch's fused op"] = in_torch[name]([param], fused=True, **common).step
        if name in in_deepspeed:
            try:
                contenders["DeepSpeed"] = in_deepspeed[name].result().step
            except Exception as error:  # It has many ways to say that it cannot compile.
                print(f"DeepSpeed's {name} is left out: {error}", file=sys.stderr)
        yield name, contenders


def on_reference(step: Callable[[], object]) -> None:
    """For the optimizers that torch lacks."""
    with kernels.use_backend("reference"):
        step()


def reductions(size: int, device: str) -> Iterator[tuple[str, Contenders]]:
    grads = list(torch.randn(size, device=device).bfloat16().chunk(64))
    yield (
        "sum_of_squares, 64 x bf16",
        {
            "dsbackend": partial(kernels.sum_of_squares, grads),
            "eager": lambda: sum(grad.float().square().sum() for grad in grads),
            "torch's fused op": partial(torch.nn.utils.get_total_norm, grads, foreach=True),
        },
    )
    total, (mine, theirs) = torch.zeros(size, device=device), torch.randn(2, size, device=device).bfloat16()
    yield (
        "accumulate, 2 x bf16",
        {
            "dsbackend": partial(kernels.accumulate, total, [mine, theirs], scale=0.5, add=True),
            "eager": lambda: total.add_(mine, alpha=0.5).add_(theirs, alpha=0.5),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=2**25)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = []
    for family in (updates, reductions):
        for name, contenders in family(options.elements, options.device):
            seconds = median_seconds(contenders, options.device)
            ours = seconds.pop("dsbackend")
            peers = {peer: f"{theirs / ours:.2f}x" for peer, theirs in seconds.items()}
            rows.append({"kernel": name, "ms": f"{ours * 1e3:.2f}", **peers})
    print(f"{options.elements:,} elements, {options.threads} threads; {report.hardware(options.device)}")
    print(f"A peer's column is its time over ours.\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
