"""Saving, loading and merging GPT-2 124M on 2 ranks: dsbackend, the real DeepSpeed and torch.distributed.checkpoint.

    python -m benchmarks.checkpoint
    python -m benchmarks.checkpoint --stages 3 --folder /mnt/fast

Every figure is the median of the repeats, on the slower rank. Loads read from the page cache. DeepSpeed never calls
fsync, so the others are shown both with it and with it patched out.
"""

import argparse
import gc
import os
import shutil
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.checkpoint_tool import DSBACKEND, measure_command
from benchmarks.harness import report
from benchmarks.harness.contenders import ADAMW, Job
from benchmarks.harness.measure import timed
from benchmarks.harness.models import MODELS
from benchmarks.harness.ranks import current_device, default_device, pinned_ranks

CONTENDERS = ["dsbackend", "deepspeed", "torch"]


class OnEngine:
    def __init__(self, library: Any, job: Job) -> None:
        model = MODELS[job.model].build()
        self.engine = library.initialize(model=model, model_parameters=model.parameters(), config=job.config())[0]
        self.engine.backward(self.engine(**_batch(job)).loss)
        self.engine.step()

    def save(self, path: str) -> None:
        self.engine.save_checkpoint(path)

    def load(self, path: str) -> None:
        self.engine.load_checkpoint(path)


class OnTorch:
    """FSDP2 keeps fp32 weights only, so it has a seventh less to write."""

    def __init__(self, job: Job) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(current_device().type, (dist.get_world_size(),))
        self.model = fully_shard(MODELS[job.model].build(), mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW)
        self.model(**_batch(job)).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path: str) -> None:
        from torch.distributed.checkpoint import save

        save(self._state(), checkpoint_id=path)

    def load(self, path: str) -> None:
        from torch.distributed.checkpoint import load
        from torch.distributed.checkpoint.state_dict import set_state_dict

        load(state := self._state(), checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))


def _batch(job: Job) -> dict[str, torch.Tensor]:
    batch = MODELS[job.model].batch(0, dist.get_rank(), current_device())
    return {key: tokens[:, :8] for key, tokens in batch.items()}  # The step only has to create the optimizer's state.


def _clear(path: str) -> None:
    """Each save starts with nothing to replace and nothing waiting to be written."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()


def measure(job: Job, path: str, repeats: int) -> dict[str, list[float]]:
    runner = OnTorch(job) if job.contender == "torch" else OnEngine(__import__(job.contender), job)
    times: dict[str, list[float]] = {"save": [], "save with fsync": [], "load": []}
    for column in ["save"] if job.contender == "deepspeed" else ["save with fsync", "save"]:
        for _ in range(repeats):
            _clear(path)
            with mock.patch("os.fsync") if column == "save" else nullcontext():
                times[column].append(timed(lambda: runner.save(path)))
    os.sync()
    times["load"] = [timed(lambda: runner.load(path)) for _ in range(repeats)]
    return times


def measure_stall(job: Job, path: str, repeats: int) -> dict[str, list[float]]:
    import dsbackend
    from dsbackend.checkpoint import background

    gc.collect()
    runner, stalls = OnEngine(dsbackend, job), []
    for _ in range(1 + repeats):
        _clear(path)
        stalls.append(timed(lambda: runner.save(path)))
        background.wait()
    return {"async stall": stalls[1:], "first async stall": stalls[:1]}


def run_contender(job: Job, folder: Path, repeats: int, device: str) -> dict[str, object]:
    saved = folder / "saved"
    with pinned_ranks(2, device) as ranks:
        per_rank = ranks.run(measure, job, str(saved), repeats)
        if job.contender == "dsbackend":
            in_background = Job(job.model, job.contender, job.stage, sections={"dsbackend": {"async_checkpoint": True}})
            stalls = ranks.run(measure_stall, in_background, str(saved), repeats)
            per_rank = [times | stall for times, stall in zip(per_rank, stalls, strict=True)]
    row: dict[str, object] = {"stage": job.stage, "contender": job.contender}
    row["size, MB"] = round(sum(file.stat().st_size for file in saved.rglob("*")) / 1e6)
    for column in per_rank[0]:
        slower = [max(repeat) for repeat in zip(*(times[column] for times in per_rank), strict=True)]
        row[f"{column}, s"] = f"{statistics.median(slower):.2f}" if slower else ""
    if job.contender != "torch":
        ours = job.contender == "dsbackend"
        command = [*DSBACKEND, "merge"] if ours else [sys.executable, str(saved / "zero_to_fp32.py")]
        seconds, peak = measure_command([*command, str(saved), str(folder / "merged")])
        row |= {"merge, s": f"{seconds:.2f}", "merge, MB": round(peak / 1e6)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", nargs="+", type=int, choices=[1, 2, 3], default=[2, 3])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()
    rows = []
    for stage in options.stages:
        for contender in options.contenders:
            if contender != "torch" or stage == 3:
                with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                    job = Job(options.model, contender, stage)
                    rows.append(run_contender(job, Path(folder), options.repeats, options.device))
                print(rows[-1], file=sys.stderr, flush=True)
    print(f"{report.hardware(options.device)}\n\n{report.table(rows, text_columns=2)}")


if __name__ == "__main__":
    main()
