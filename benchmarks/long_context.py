"""Sequence parallelism by Ulysses and by a ring: `python -m benchmarks.long_context [--time]`.

Memory is a count of bytes, so ranks may share cores. Each is also given as a multiple of 1 / degree of one rank's.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.harness.models import Model
from benchmarks.harness.ranks import current_device, default_device, pinned_ranks
from benchmarks.harness.report import hardware, table
from benchmarks.parallel import LLAMA, make_engine, memory_row, peak_of_tensors, race, use_engine
from dsbackend.parallel.sequence import UlyssesSPAttentionHF

SPLITS = {1: [1], 2: [1, 2], 3: [3], 4: [1, 2, 4]}  # The sizes of the ring at each degree.


def start(model: Model, ring_size: int, recomputes: bool) -> tuple[Any, Callable[[], Tensor]]:
    module, degree = model.build(), dist.get_world_size()
    if recomputes:
        module.gradient_checkpointing_enable()
    mpu = UlyssesSPAttentionHF.register_with_transformers(module, "sdpa", degree, 1)
    engine = make_engine("dsbackend", module, mpu, dsbackend={"ring_size": ring_size})
    positions = torch.arange(model.tokens, device=current_device())[None].chunk(degree, 1)[dist.get_rank()]
    batch = dict.fromkeys(("input_ids", "labels", "shift_labels"), positions % model.settings["vocab_size"])
    # With a mask that is all ones, transformers makes none of the length squared, which would favour the split.
    batch |= {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
    return engine, lambda: engine(**batch).loss


def memory(*settings: Any) -> dict[str, float]:
    """The peak includes the weights' gradients, which no split divides. That of activations adds into earlier ones."""
    engine, forward = start(*settings)
    row = memory_row(engine, forward)
    with engine.no_sync():
        for _ in range(2):  # The second term makes the sums fp32.
            engine.backward(forward())
        return row | {"peak of activations": peak_of_tensors(lambda: engine.backward(forward()))}


def set_up_step(*settings: Any) -> None:
    use_engine(*start(*settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3072, help="in the full sequence; a multiple of 12")
    parser.add_argument("--vocabulary", type=int, default=8192, help="with a small one, the peak lies within a layer")
    parser.add_argument("--time", action="store_true", help="time a step on 2 ranks, and count no memory")
    parser.add_argument("--recompute", action="store_true", help="checkpoint each layer's activations")
    parser.add_argument("--device", default=default_device(), choices=("cpu", "cuda"))
    options = parser.parse_args()
    print(hardware(options.device))
    model = replace(LLAMA, settings=LLAMA.settings | {"vocab_size": options.vocabulary}, tokens=options.tokens)
    if options.time:
        contenders = {
            name: (set_up_step, model, size, options.recompute) for name, size in (("Ulysses", 1), ("ring", 2))
        }
        print(f"\nA Llama step, {options.tokens} tokens\n{table(race(contenders, options.device, steps=6))}")
        return
    rows, alone = [], {}
    for degree, ring_sizes in SPLITS.items():
        with pinned_ranks(degree, options.device) as ranks:
            for ring_size in ring_sizes:
                found = ranks.run(memory, model, ring_size, options.recompute, deadline=1800)
                largest = {key: max(row[key] for row in found) for key in found[0]}
                alone = alone or largest
                cells = {
                    f"{key}, MiB": f"{size:.1f} ({size * degree / alone[key]:.2f})" for key, size in largest.items()
                }
                rows.append({"Ulysses x ring": f"{degree // ring_size} x {ring_size}", **cells})
    print(f"\nLlama memory per rank, {options.tokens} tokens\n{table(rows)}")


if __name__ == "__main__":
    main()
