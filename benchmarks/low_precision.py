"""The loss of a small Llama with each lossy option, beside bf16's: `python -m benchmarks.low_precision`.

It learns to predict bytes of real text, on two ranks at stage 3, from two seeds. An option passes if its loss on
held-out text, averaged over the seeds, is within 1% of its reference's, or within the gap between its two seeds.
"""

import argparse
import json
import os
import statistics
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.harness.arguments import positive
from benchmarks.harness.contenders import Job
from benchmarks.harness.models import tied_llama
from benchmarks.harness.ranks import DEADLINE, default_device
from tests.support.ranks import Ranks

SEEDS = (0, 1)
SEQUENCE = 256
MODEL = tied_llama(layers=4, hidden=256, inner=768, heads=4, key_heads=2, vocabulary=256, tokens=SEQUENCE)
LEARNING_RATE = 1e-3
HELD_OUT_BATCHES = 16
SMOOTHING = 20  # Steps to a point of the plot.


@dataclass(frozen=True)
class Option:
    zero: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, Any] = field(default_factory=dict)
    is_half_frozen: bool = False

    @property
    def reference(self) -> str:
        return "bf16, half frozen" if self.is_half_frozen else "bf16"


_WEIGHTS, _GRADIENTS = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
_FROZEN = {"zero_quantized_nontrainable_weights": True}
_FP8 = {"quantization": {"subchannel": {"enabled": True}}}
_STATE = {"dsbackend": {"optimizer_state": "8bit"}}
OPTIONS = {
    "bf16": Option(),
    "quantized weights": Option(_WEIGHTS),
    "quantized gradients": Option(_GRADIENTS),
    "FP8": Option(sections=_FP8),
    "8-bit state": Option(sections=_STATE),
    "all together": Option(_WEIGHTS | _GRADIENTS | _FROZEN, _FP8 | _STATE),
    "bf16, half frozen": Option(is_half_frozen=True),
    "quantized frozen weights": Option(_FROZEN, is_half_frozen=True),
}


@dataclass
class Run:
    losses: list[float]
    held_out_loss: float


def read_text(path: Path | None) -> torch.Tensor:
    """Rows of bytes, shuffled. The default is the source of Python's standard library, which every machine has."""
    paths = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(each.read_bytes() for each in paths)), dtype=torch.uint8)
    rows = text[: len(text) // SEQUENCE * SEQUENCE].view(-1, SEQUENCE)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(option: Option, seed: int, settings: argparse.Namespace) -> Run:
    import dsbackend

    model = MODEL.build(seed)
    if option.is_half_frozen:
        model.model.layers[::2].requires_grad_(False)
    schedule = {"total_num_steps": settings.steps, "warmup_num_steps": settings.steps // 10, "warmup_type": "linear"}
    sections = {
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule},
        "log_level": "warning",
    }
    config = Job("", "dsbackend", 3, zero=option.zero, sections=sections | option.sections).config()
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 1000  # Every matrix is sharded.
    engine, *_ = dsbackend.initialize(model=model, model_parameters=model.parameters(), config=config)

    own_rows = read_text(settings.text)[dist.get_rank() :: dist.get_world_size()].to(engine.device, torch.long)
    batches = own_rows.split(settings.batch)[:-1]
    held_out, training = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed)).tolist()
    losses = []
    for step in range(settings.steps):
        rows = training[order[step % len(order)]]
        loss = engine(rows, labels=rows).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    engine.eval()
    with torch.no_grad():
        held_out_loss = torch.stack([engine(rows, labels=rows).loss for rows in held_out]).mean().item()
    return Run(torch.stack(losses).tolist(), held_out_loss)


def on_two_ranks(option: Option, seed: int, settings: argparse.Namespace) -> Run:
    with Ranks(2, DEADLINE, device=settings.device) as ranks:
        runs = ranks.run(train, option, seed, settings, deadline=DEADLINE)
    losses = [statistics.mean(pair) for pair in zip(*(run.losses for run in runs), strict=True)]
    return Run(losses, statistics.mean(run.held_out_loss for run in runs))


def row_of(name: str, runs: dict[str, list[Run]]) -> dict[str, object]:
    own, reference = ([run.held_out_loss for run in runs[key]] for key in (name, OPTIONS[name].reference))
    row: dict[str, object] = {
        "option": name,
        **{f"seed {n}": f"{loss:.4f}" for n, loss in zip(SEEDS, own, strict=True)},
    }
    if name != OPTIONS[name].reference:
        change = statistics.mean(own) / statistics.mean(reference) - 1
        allowed = max(0.01, max(reference) / min(reference) - 1)
        row |= {"change": f"{change:+.2%}", "passes": "yes" if abs(change) <= allowed else "NO"}
    return row


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    def smoothed(run: Run) -> torch.Tensor:
        return torch.stack([part.mean() for part in torch.tensor(run.losses).split(SMOOTHING)])

    figure = Figure(figsize=(12, 7), layout="constrained")
    for index, (losses, changes) in enumerate(figure.subplots(2, len(SEEDS), sharex=True, sharey="row").T):
        for name, of_seeds in runs.items():
            own, reference = smoothed(of_seeds[index]), smoothed(runs[OPTIONS[name].reference][index])
            steps = torch.arange(1, len(own) + 1) * SMOOTHING
            losses.plot(steps, own, label=name, linewidth=1)
            changes.plot(steps, 100 * (own / reference - 1), linewidth=1)
        losses.set(title=f"Seed {SEEDS[index]}", ylabel="training loss", yscale="log")
        changes.set(xlabel="step", ylabel="% above bf16's")
    figure.legend(*losses.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda", "standin"], default=default_device())
    parser.add_argument("--steps", type=positive, default=600)
    parser.add_argument("--batch", type=positive, default=12, help="rows of 256 bytes a rank")
    parser.add_argument("--text", type=Path, help="a text file of a few MB")
    parser.add_argument("--at-once", type=positive, default=max(len(os.sched_getaffinity(0)) // 2, 1), help="runs")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot and the losses")
    settings = parser.parse_args()
    # NCCL's kernels spin while they wait, which starves the other ranks on a shared card.
    os.environ["DSBACKEND_TEST_BACKEND"] = "gloo"
    with ThreadPoolExecutor(settings.at_once) as pool:
        started = {
            name: [pool.submit(on_two_ranks, OPTIONS[name], seed, settings) for seed in SEEDS] for name in OPTIONS
        }
    runs = {name: [future.result() for future in futures] for name, futures in started.items()}
    print(f"Held-out loss after {settings.steps} steps; {report.hardware(settings.device)}\n")
    print(report.table([row_of(name, runs) for name in runs]))
    settings.out.mkdir(parents=True, exist_ok=True)
    (settings.out / "low-precision.json").write_text(json.dumps(runs, default=vars))
    plot(runs, settings.out / "low-precision.png")


if __name__ == "__main__":
    main()
