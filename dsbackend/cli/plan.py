"""`dsbackend plan`: what each stage and offload needs for a model, and the fastest config that fits."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from pydantic import TypeAdapter, ValidationError

from dsbackend.cli.check import check_config
from dsbackend.config import load_config
from dsbackend.config.backend import PipelineSchedule
from dsbackend.config.values import Bytes

if TYPE_CHECKING:
    from dsbackend.plan.choices import Choice, Limits, Row

_GIB = 2**30
_DEGREE: dict[str, Any] = {"type": click.IntRange(1, 1 << 20), "default": 1, "metavar": "N"}
_SCHEDULES = get_args(PipelineSchedule)
_HEADINGS = ["stage", "optimizer", "weights", "state", "buffers", "GPU", "host", "disk", "network", "PCIe", "disk I/O"]


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    """A small bare number is in GiB, as people give a GPU's memory."""
    if text is None:
        return None
    is_bare = text.strip().replace(".", "", 1).isdecimal() and float(text) < 100_000
    try:
        return TypeAdapter(Bytes).validate_python(f"{text}GiB" if is_bare else text)
    except ValidationError:
        raise click.BadParameter(f"{text!r} is not a size such as 80GiB or 24GB.") from None


@click.command()
@click.argument("model_name", metavar="MODEL", required=False)
@click.option("--config", metavar="FILE", help="Start from this config. By default: bf16 and AdamW.")
@click.option("--gpus", **_DEGREE, help="GPUs in all.")
@click.option("--gpu-memory", metavar="SIZE", callback=_size, help="Of one GPU. By default this machine's, or 80GiB.")
@click.option("--host-memory", metavar="SIZE", callback=_size, help="Host memory per GPU. By default no limit.")
@click.option("--tokens", type=click.IntRange(0, 1 << 40), default=0, metavar="N", help="In a micro-batch of one GPU.")
@click.option("--checkpointing", is_flag=True, help="Every layer recomputes its activations.")
@click.option("--tp", **_DEGREE, help="Tensor-parallel ranks.")
@click.option("--pp", **_DEGREE, help="Pipeline stages.")
@click.option("--ep", **_DEGREE, help="Expert-parallel ranks.")
@click.option("--sp", **_DEGREE, help="Sequence-parallel ranks.")
@click.option("--nvme-path", metavar="FOLDER", help="For a config that offloads to disk.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write the config to this new file.")
@click.option(
    "--schedule", type=click.Choice(_SCHEDULES, case_sensitive=False), help="Use and draw it, for --pp stages."
)
@click.option("--micro-batches", type=click.IntRange(1, 256), metavar="N", help="In the drawing. By default 2 x --pp.")
def plan(model_name: str | None, schedule: str | None, micro_batches: int | None, **options: Any) -> None:
    """Estimate the memory and traffic per GPU for MODEL, and give the fastest config that fits.

    MODEL is a Hugging Face name or folder, of which only config.json is read, or a parameter count such as 7B.
    The exit status is 1 if there is no such config.
    """
    if model_name is None and schedule is None:
        raise click.UsageError("Give a MODEL, or a --schedule to draw.")
    if micro_batches and not schedule:
        raise click.UsageError("--micro-batches belongs to --schedule.")
    if options["out"] and options["out"].exists():
        raise click.UsageError(f"{options['out']} exists already. Give --out a new name.")
    if schedule:
        from dsbackend.parallel.pipeline.timeline import draw

        if not 2 <= options["pp"] <= 64:
            raise click.UsageError(f"--schedule needs --pp from 2 to 64, and it is {options['pp']}.")
        click.echo(draw(schedule, options["pp"], micro_batches or 2 * options["pp"]))
    if model_name is not None:
        _plan(model_name, schedule, **options)


def _plan(
    model_name: str,
    schedule: str | None,
    config: str | None,
    gpus: int,
    gpu_memory: int | None,
    host_memory: int | None,
    tokens: int,
    checkpointing: bool,
    nvme_path: str | None,
    out: Path | None,
    **degree: int,
) -> None:
    import torch

    from dsbackend.device.current import accelerator_properties
    from dsbackend.plan.activations import Batch, activation_bytes, micro_batches_in_flight
    from dsbackend.plan.choices import USABLE_SHARE, Limits, Planner, base_config
    from dsbackend.plan.models import load_model
    from dsbackend.plan.parallelism import Degrees, blocks_of_one_rank
    from dsbackend.plan.requirements import check_model_fits, duties_of_program, why_no_config
    from dsbackend.plan.tensor_parallel import tensor_cuts

    degrees = Degrees(gpus, degree["tp"], degree["pp"], degree["ep"], degree["sp"])
    source = base_config(config, degrees, schedule, checkpointing)
    given = load_config(source)
    degrees = replace(degrees, tensor=max(given.tensor_parallel.autotp_size, 1), sequence=given.sequence_parallel_size)
    if given.expert_parallel.enabled:
        degrees = replace(degrees, expert=given.expert_parallel.autoep_size)
    model = load_model(model_name)
    check_model_fits(model, given, degrees)
    cuts = tensor_cuts(model, given.tensor_parallel, degrees.tensor, given.dsbackend.autotp_shards_sequence)
    blocks = blocks_of_one_rank(model.module, degrees, cuts)
    planner = Planner(blocks, source, degrees, nvme_path)
    if gpu_memory is None:
        gpu_memory = next((gpu.total_memory for gpu in accelerator_properties()), 80 * _GIB)
    itemsize = getattr(torch, planner.config.model_dtype).itemsize
    in_flight = micro_batches_in_flight(given.dsbackend.pipeline_schedule, degrees.pipeline, planner.accumulation_steps)
    activations = activation_bytes(model, blocks, Batch(tokens, checkpointing, in_flight), degrees, itemsize, cuts)
    limits = Limits(int(gpu_memory * USABLE_SHARE) - activations, host_memory)
    rows = list(planner.rows(limits))
    best = min((row for row in rows if limits.allow(row.costs)), key=lambda row: row.costs.seconds, default=None)

    total = sum(param.numel() for param in model.module.parameters())
    counted = f"about {activations / _GIB:,.2f} GiB of activations" if tokens else "no activations (see --tokens)"
    click.echo(
        f"{model_name}: {model.description}, {total:,} parameters in {planner.config.model_dtype}\n"
        f"{gpus} GPU(s) of {gpu_memory / _GIB:,.1f} GiB, {USABLE_SHARE:.0%} usable; ZeRO over {degrees.data}; "
        f"{planner.accumulation_steps} micro-batch(es) in a step\n"
        f"GiB per GPU. GPU = state + buffers + {counted}. The last three columns are traffic per step.\n"
    )
    _print_rows(rows, activations, limits, best, planner.own_choice if config else None)
    if best is None:
        raise click.ClickException("Nothing fits. Try more --gpus, fewer --tokens, --checkpointing, or --tp or --sp.")
    if reason := why_no_config(degrees):
        raise click.ClickException(reason)
    if "nvme" in (best.choice.optimizer, best.choice.weights) and planner.nvme_path is None:
        raise click.ClickException("The fastest that fits offloads to disk. Name a folder on it with --nvme-path.")
    notes = check_config(load_config(best.config), gpus // degrees.pipeline)
    click.echo("\n".join(["", *notes, *duties_of_program(degrees, checkpointing)]))
    _give_config(best, out)


def _print_rows(
    rows: "list[Row]", activations: int, limits: "Limits", best: "Row | None", own: "Choice | None"
) -> None:
    from dsbackend.observe.units import table

    cells = [_HEADINGS]
    notes = [""]
    for row in rows:
        choice = row.choice
        costs = row.costs
        places = [place.replace("none", "-") for place in (choice.optimizer, choice.weights)]
        if choice.ratio != 1:
            places[0] += f" {choice.ratio:.0%}"
        memory = [costs.state, costs.buffers, costs.state + costs.buffers + activations, costs.host, costs.disk]
        sizes = [*memory, costs.network_traffic, costs.bus_traffic, costs.disk_traffic]
        cells.append([str(choice.stage), *places, *(f"{size / _GIB:,.2f}" if size else "-" for size in sizes)])
        verdict = "fastest that fits" if row is best else "fits" if limits.allow(costs) else "too large"
        notes.append(f"{verdict} (your config)" if choice == own else verdict)
    for line, note in zip(table(cells), notes, strict=True):
        click.echo(f"{line}  {note}".rstrip())


def _give_config(row: "Row", out: Path | None) -> None:
    text = json.dumps(row.config, indent=2)
    if out is None:
        click.echo(f"\n{text}")
        return
    try:
        out.write_text(text + "\n")
    except OSError as error:
        raise click.ClickException(f"Cannot write {out}: {error.strerror}.") from error
    click.echo(f"\nThe config is in {out}.")
