"""The loss of a small Llama with each lossy option, beside bf16's: `python -m benchmarks.low_precision`.

It learns to predict bytes of real text, on two ranks at stage 3. All runs have one seed, and bf16 has a second too. An
option passes if its loss on held-out text is within 1% of bf16's, or within the gap between bf16's seeds.
"""

import argparse
import statistics
import sysconfig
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

SEQUENCE = 128
MODEL = tied_llama(layers=4, hidden=128, inner=384, heads=4, key_heads=2, vocabulary=256, tokens=SEQUENCE)
# At a higher rate the end of the warm-up is unstable, and any rounding then sends a run on another course.
LEARNING_RATE = 1e-3
HELD_OUT_BATCHES = 64
SMOOTHING = 20  # Steps to a point of the plot.


@dataclass(frozen=True)
class Option:
    zero: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, Any] = field(default_factory=dict)
    is_half_frozen: bool = False
    seed: int = 0  # Of the first weights and the order of the batches.

    @property
    def reference(self) -> str:
        return "bf16, half frozen" if self.is_half_frozen else "bf16"


_WEIGHTS, _GRADIENTS = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
_FROZEN = {"zero_quantized_nontrainable_weights": True}
_FP8 = {"quantization": {"subchannel": {"enabled": True}}}
_STATE = {"dsbackend": {"optimizer_state": "8bit"}}
OPTIONS = {
    "bf16": Option(),
    "bf16, second seed": Option(seed=1),
    "quantized weights": Option(_WEIGHTS),
    "quantized gradients": Option(_GRADIENTS),
    "FP8": Option(sections=_FP8),
    "8-bit state": Option(sections=_STATE),
    "all together": Option(_WEIGHTS | _GRADIENTS | _FROZEN, _FP8 | _STATE),
    "bf16, half frozen": Option(is_half_frozen=True),
    "bf16, half frozen, second seed": Option(is_half_frozen=True, seed=1),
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


def train(option: Option, settings: argparse.Namespace) -> Run:
    import dsbackend

    model = MODEL.build(option.seed)
    if option.is_half_frozen:
        model.model.layers[::2].requires_grad_(False)
    schedule = {"total_num_steps": settings.steps, "warmup_num_steps": settings.steps // 5, "warmup_type": "linear"}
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
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(option.seed)).tolist()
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


def mean_of(runs: list[Run]) -> Run:
    losses = [statistics.mean(of_ranks) for of_ranks in zip(*(run.losses for run in runs), strict=True)]
    return Run(losses, statistics.mean(run.held_out_loss for run in runs))


def rows_of(runs: dict[str, Run]) -> list[dict[str, object]]:
    changes = {name: runs[name].held_out_loss / runs[OPTIONS[name].reference].held_out_loss - 1 for name in runs}
    rows: list[dict[str, object]] = []
    for name, change in changes.items():
        rows.append({"run": name, "held-out loss": f"{runs[name].held_out_loss:.4f}"})
        if name != OPTIONS[name].reference:
            rows[-1]["change"] = f"{change:+.2%}"
        if not name.startswith("bf16"):
            allowed = max(0.01, abs(changes[f"{OPTIONS[name].reference}, second seed"]))
            rows[-1]["passes"] = "yes" if abs(change) <= allowed else "NO"
    return rows


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    def smoothed(name: str) -> torch.Tensor:
        return torch.stack([part.mean() for part in torch.tensor(runs[name].losses).split(SMOOTHING)])

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    losses, changes = figure.subplots(1, 2)
    for name, option in OPTIONS.items():
        own = smoothed(name)
        steps = torch.arange(1, len(own) + 1) * SMOOTHING
        style = {"linewidth": 1.2, "linestyle": "--" if name.startswith("bf16") else "-"}
        losses.plot(steps, own, label=name, **style)
        changes.plot(steps, 100 * (own / smoothed(option.reference) - 1), **style)
    losses.set(xlabel="step", title="Training loss")
    changes.set(xlabel="step", title="% above bf16's")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--batch", type=positive, default=6, help=f"rows of {SEQUENCE} bytes a rank")
    parser.add_argument("--text", type=Path, help="a text file of a few MB")
    parser.add_argument("--out", type=Path, default=Path("out/low-precision.png"), help="the plot")
    settings = parser.parse_args()
    runs = {}
    with Ranks(2, DEADLINE, device=settings.device) as ranks:
        for name, option in OPTIONS.items():
            runs[name] = mean_of(ranks.run(train, option, settings, deadline=DEADLINE))
            print(f"{name}: {runs[name].held_out_loss:.4f}", flush=True)
    print(f"\nAfter {settings.steps} steps; {report.hardware(settings.device)}\n\n{report.table(rows_of(runs))}")
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    plot(runs, settings.out)


if __name__ == "__main__":
    main()
