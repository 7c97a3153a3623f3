"""The planner's results as text, as JSON and as a chart."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsbackend.errors import ConfigError
from dsbackend.observe.units import table
from dsbackend.plan.hardware import GIB
from dsbackend.plan.job import Choice, Layout
from dsbackend.plan.pricing import Estimate, Peak, Pricer, Time

_STAGE_HEADINGS = ["stage", "optimizer", "weights", "state", "buffers", "GPU", "host", "disk", "network", "PCIe"]
_TIME_LABELS = {
    "activations": "tp/sp/ep",
    "zero": "ZeRO",
}


def describe(layout: Layout) -> str:
    """Such as "stage 3, tp 8, 2 x 16, selective recomputation"."""
    degrees, zero, recompute = layout.degrees, layout.zero, layout.recompute
    words = [f"stage {zero.stage}"]
    sizes = {"tp": degrees.tensor, "pp": degrees.pipeline, "ep": degrees.expert, "sp": degrees.sequence}
    words += [f"{name} {size}" + f" {layout.schedule}" * (name == "pp") for name, size in sizes.items() if size > 1]
    words += [f"shard groups of {zero.shard_size}"] * bool(zero.shard_size)
    words += [f"hpZ {zero.node_size}"] * bool(zero.node_size)
    words += ["no cache"] * (zero.reuse_distance == 0)
    words.append(f"micro-batch {layout.micro_batch} x {layout.steps}")
    if recompute.kind != "none":
        share = f" of {recompute.share:.0%}" * (recompute.share != 1)
        words.append(f"{recompute.kind} recomputation{share}" + " with inputs on the host" * recompute.is_offloaded)
    if zero.optimizer != "none":
        words.append(f"{zero.ratio:.0%} of the " * (zero.ratio != 1) + f"optimizer on {zero.optimizer}")
    words += [f"weights on {zero.weights}"] * (zero.weights != "none")
    return ", ".join(words)


def layout_table(estimates: Sequence[Estimate]) -> list[str]:
    parts = [name for name in Time._fields if any(_share(each, name) >= 0.005 for each in estimates)]
    figures = [["", "tokens/s/GPU", "MFU", "step s", "GPU GiB", *Peak._fields, "host"]]
    shares = [["", *(_TIME_LABELS.get(name, name) for name in parts)]]
    for number, each in enumerate(estimates, 1):
        speed = [f"{each.tokens_per_second_per_gpu:,.0f}", f"{each.mfu:.1%}", f"{each.seconds:,.3f}"]
        figures.append([str(number), *speed, *map(_gib, (each.gpu_bytes, *each.peak, each.host_bytes))])
        shares.append([str(number), *(f"{_share(each, name):.0%}" for name in parts)])
    names = [
        f"{number}  {describe(each.layout)}" + " (too large)" * (not each.fits)
        for number, each in enumerate(estimates, 1)
    ]
    return [*names, "", *table(figures), "", "Where the time goes:", *table(shares)]


def stage_table(pricer: Pricer, estimates: Sequence[Estimate], best: Estimate | None, own: Choice | None) -> list[str]:
    """A row for each stage and offload of one layout."""
    cells = [[*_STAGE_HEADINGS, "disk I/O"]]
    notes = [""]
    for each in estimates:
        zero = each.layout.zero
        memory, traffic = pricer.zero_costs(each.layout)
        places = [place.replace("none", "-") for place in (zero.optimizer, zero.weights)]
        places[0] += f" {zero.ratio:.0%}" * (zero.ratio != 1)
        sizes = (memory.state, memory.buffers, each.gpu_bytes, each.host_bytes, each.disk_bytes, *traffic)
        cells.append([str(zero.stage), *places, *map(_gib, sizes)])
        verdict = "fastest that fits" if each is best else "fits" if each.fits else "too large"
        notes.append(verdict + " (your config)" * (zero == own))
    return [f"{line}  {note}".rstrip() for line, note in zip(table(cells), notes, strict=True)]


def describe_gains(best: Estimate, gains: Mapping[str, Estimate]) -> Iterator[str]:
    for name, other in gains.items():
        faster = best.seconds / other.seconds - 1
        change = (other.gpu_bytes - best.gpu_bytes) / GIB
        yield f"--allow {name} would give {faster:+.0%} tokens a second, with {change:+,.1f} GiB."


def as_json(estimate: Estimate) -> dict[str, Any]:
    layout, degrees = estimate.layout, estimate.layout.degrees
    return {
        "layout": describe(layout),
        "tokens_per_second_per_gpu": estimate.tokens_per_second_per_gpu,
        "mfu": estimate.mfu,
        "step_seconds": estimate.seconds,
        "gpu_gib": estimate.gpu_bytes / GIB,
        "host_gib": estimate.host_bytes / GIB,
        "disk_gib": estimate.disk_bytes / GIB,
        "fits": estimate.fits,
        "stage": layout.zero.stage,
        "dp": degrees.replicas,
        "tp": degrees.tensor,
        "pp": degrees.pipeline,
        "ep": degrees.expert,
        "sp": degrees.sequence,
        "schedule": layout.schedule if degrees.pipeline > 1 else None,
        "tokens": layout.micro_batch * estimate.job.sequence,
        "recompute": layout.recompute.kind,
        "seconds": estimate.time._asdict(),
        "gib": {name: size / GIB for name, size in estimate.peak._asdict().items()},
        "config": estimate.job.config_of(layout),
    }


def plot(estimates: Sequence[Estimate], path: Path) -> None:
    """Stacked bars of time and of memory, in the format that the file's suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("--plot needs `pip install matplotlib`.") from None
    figure = Figure(figsize=(15, 2.2 + 0.5 * len(estimates)), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True)
    panels = (
        (times, "Seconds for an update", Time._fields, [each.time for each in estimates], 1),
        (memory, "GiB on a GPU at the peak", Peak._fields, [each.peak for each in estimates], GIB),
    )
    for axes, title, names, rows, unit in panels:
        for index, name in enumerate(names):
            if any(row[index] for row in rows):
                widths, starts = [row[index] / unit for row in rows], [sum(row[:index]) / unit for row in rows]
                axes.barh(
                    range(len(rows)), widths, left=starts, label=_TIME_LABELS.get(name, name) if unit == 1 else name
                )
        axes.set_title(title)
    memory.axvline(estimates[0].job.usable_bytes / GIB, color="black", linestyle="--", label="usable")
    for axes in (times, memory):
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False)
    times.set_yticks(range(len(estimates)), [describe(each.layout) for each in estimates])
    times.invert_yaxis()
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write the chart to {path}: {error}") from error


def _share(estimate: Estimate, name: str) -> float:
    return getattr(estimate.time, name) / estimate.seconds


def _gib(size: float) -> str:
    return f"{size / GIB:,.2f}" if size else "-"
