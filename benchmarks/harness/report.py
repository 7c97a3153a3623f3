"""Markdown tables and bar charts, ready for the docs."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_COLOURS = {"baseline": "#b0b0b0", "dsbackend": "#0072b2", "deepspeed": "#e69f00", "fsdp2": "#009e73"}
_HATCHES = ["////", "....", "xxxx"]

# A panel's bars: group, then the contender's label, then the value.
Bars = Mapping[str, Mapping[str, float]]


def has_deepspeed() -> bool:
    return find_spec("deepspeed") is not None


def hardware(device: str) -> str:
    import torch

    if device == "cuda" and not (torch.version.cuda or torch.version.hip):
        machine = "the stand-in GPU, whose figures say nothing of a real one"
    elif device == "cuda":
        machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
        machine = f"{len(os.sched_getaffinity(0))} cores of {name}"
    return f"{machine}; torch {torch.__version__}, DeepSpeed {version('deepspeed') if has_deepspeed() else 'absent'}"


def table(rows: Sequence[Mapping[str, object]], text_columns: int = 1) -> str:
    """A Markdown table that also lines up in a terminal. Columns after the first `text_columns` are right-aligned."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    columns = []
    for index, cells in enumerate(zip(*lines, strict=True)):
        width = max(3, *map(len, cells))
        is_text = index < text_columns
        heading, *values = (cell.ljust(width) if is_text else cell.rjust(width) for cell in cells)
        columns.append([heading, "-" * width if is_text else "-" * (width - 1) + ":", *values])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def chart(panels: Sequence[Mapping[str, Bars]], title: str, path: Path) -> None:
    """Draw rows of bar charts, each row a mapping from a panel's title to its bars."""
    from matplotlib.figure import Figure

    num_columns = max(map(len, panels))
    figure = Figure(figsize=(6.5 * num_columns, 3.3 * len(panels) + 0.8), layout="constrained")
    legend = {}
    hatches: dict[str, str] = {"": ""}  # By variant.
    for row, row_axes in zip(panels, figure.subplots(len(panels), num_columns, squeeze=False), strict=True):
        for (name, groups), axes in zip(row.items(), row_axes, strict=False):
            width = 0.85 / max(map(len, groups.values()))
            for position, bars in enumerate(groups.values()):
                for index, (label, value) in enumerate(bars.items()):
                    contender, _, variant = label.partition(",")
                    at = position + (index - (len(bars) - 1) / 2) * width
                    colour = _COLOURS.get(contender, "#cc79a7")
                    hatch = hatches.setdefault(variant, _HATCHES[(len(hatches) - 1) % len(_HATCHES)])
                    legend[label] = axes.bar(at, value, width * 0.92, color=colour, hatch=hatch, edgecolor="white")
                    axes.bar_label(legend[label], fmt="%.0f", fontsize=7)
            axes.set_xticks(range(len(groups)), list(groups))
            axes.set_title(name, fontsize=11)
            axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=9)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=130)
