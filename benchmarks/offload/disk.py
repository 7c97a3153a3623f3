"""Trains a 1.3B-parameter Llama on one rank with its weights and optimizer on disk, and saves a checkpoint.

    python -m benchmarks.offload.disk

It shows the process's peak resident memory after each phase, and the step beside the disk's own speed. It needs about
45 GB in --folder, and leaves nothing there.
"""

import argparse
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.harness import measure, report
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import Model
from benchmarks.harness.ranks import default_device

GB = 10**9
PROBE_BLOCK, PROBE_BLOCKS = 64 * MIB, 64
LLAMA = {"hidden_size": 2048, "intermediate_size": 5504, "num_attention_heads": 16, "vocab_size": 32000}


def disk_speeds(folder: str) -> tuple[float, float]:
    """Bytes per second read and written, by plain direct I/O with nothing else going on."""
    block, offsets = mmap.mmap(-1, PROBE_BLOCK), range(0, PROBE_BLOCK * PROBE_BLOCKS, PROBE_BLOCK)
    block.write(os.urandom(PROBE_BLOCK))
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)

    def speed(call: Callable[..., int]) -> float:
        start = time.perf_counter()
        return sum(call(descriptor, [block], offset) for offset in offsets) / (time.perf_counter() - start)

    try:
        speed(os.pwritev)  # A step overwrites, so the first write, which allocates, does not count.
        return speed(os.preadv), speed(os.pwritev)
    finally:
        os.close(descriptor)


def run_phase(name: str, work: Callable[[], Any], speeds: tuple[float, float]) -> dict[str, object]:
    before, start = psutil.Process().io_counters(), time.perf_counter()
    result = work()
    seconds, after = time.perf_counter() - start, psutil.Process().io_counters()
    read, written = after.read_bytes - before.read_bytes, after.write_bytes - before.write_bytes
    row = {
        "phase": name,
        "seconds": f"{seconds:.1f}",
        "GB read": f"{read / GB:.1f}",
        "GB written": f"{written / GB:.1f}",
        "plain I/O, s": f"{read / speeds[0] + written / speeds[1]:.1f}",
        "peak MiB so far": measure.peak_host_memory() // MIB,
        "loss": f"{result:.3f}" if isinstance(result, float) else "",
    }
    print(*row.values(), flush=True)
    return row


class Training:
    def __init__(self, model: Model, folder: str) -> None:
        on_disk = {"device": "nvme", "nvme_path": folder}
        zero = {"offload_optimizer": on_disk, "offload_param": on_disk, "stage3_max_reuse_distance": 0}
        self.model, self.config = model, Job("", "dsbackend", 3, zero=zero).config()

    def build(self) -> None:
        from transformers.integrations import HfDeepSpeedConfig

        import dsbackend

        self.hf_config = HfDeepSpeedConfig(self.config)  # While it lives, transformers builds under zero.Init.
        self.engine, *_ = dsbackend.initialize(model=self.model.build(), config=self.config)

    def step(self) -> float:
        loss = self.engine(**self.model.batch(0, 0, self.engine.device)).loss
        self.engine.backward(loss)
        self.engine.step()
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("out"), help="on the disk to measure (default: out)")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help="the first reads no optimizer state, for it is all zeros")
    options = parser.parse_args()
    hardware = report.hardware(default_device())

    import dsbackend

    dsbackend.install()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
        speeds = disk_speeds(folder)
        training = Training(Model("llama", {**LLAMA, "num_hidden_layers": options.layers}, options.tokens, 0), folder)
        rows = [run_phase("build", training.build, speeds)]
        rows += [run_phase(f"step {step + 1}", training.step, speeds) for step in range(options.steps)]
        rows.append(run_phase("save", partial(training.engine.save_checkpoint, folder), speeds))
    total = sum(param.ds_numel for param in training.engine.parameters())
    print(f"\n{total:,} parameters, {options.tokens} tokens, {torch.get_num_threads()} threads; {hardware}")
    print(f"The disk reads {speeds[0] / GB:.2f} GB/s and writes {speeds[1] / GB:.2f} GB/s.\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
