"""`dsbackend plan`: the fastest layouts that fit a model and a cluster, and the config of the best."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from pydantic import TypeAdapter, ValidationError

from dsbackend.cli.check import check_config
from dsbackend.config import load_config
from dsbackend.config.backend import PipelineSchedule
from dsbackend.config.values import Bytes

if TYPE_CHECKING:
    from dsbackend.plan.pricing import Estimate
    from dsbackend.plan.request import Request
    from dsbackend.plan.search import Search

_GIB = 2**30
_DEGREE: dict[str, Any] = {"type": click.IntRange(1, 1 << 20), "metavar": "N"}
_COUNT: dict[str, Any] = {"type": click.IntRange(1, 1 << 30), "metavar": "N"}
_SPEED: dict[str, Any] = {"type": click.FloatRange(1e-6, 1e6), "metavar": "GB/S"}
_LINKS = ("node_link", "network_link")  # click takes NaN to be within any range.
_TOP = 5
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_SCHEDULES = (*get_args(PipelineSchedule), "dualpipev")
_EXTRAS = ("fused-kernels", "fp8", "8bit-state", "quantized-weights", "quantized-gradients")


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
@click.option("--gpus", **_DEGREE, help="GPUs in all.  [default: 1]")
@click.option("--sequence", **_COUNT, help="Tokens in a sample.")
@click.option("--batch", **_COUNT, help="Samples in an update.")
@click.option(
    "--hardware", metavar="NAME", help="h100, h200, a100-80gb, a100-40gb, rtx3090, rtx4090, rtx5090 or a file."
)
@click.option("--gpu-memory", metavar="SIZE", callback=_size, help="Of one GPU. By default the hardware's.")
@click.option("--host-memory", metavar="SIZE", callback=_size, help="Host memory per GPU. By default no limit.")
@click.option("--gpus-per-node", **_DEGREE, help="GPUs that share the fast link.")
@click.option("--node-link", **_SPEED, help="What a GPU sends to the others of its node.")
@click.option("--network-link", **_SPEED, help="What a GPU sends to other nodes.")
@click.option("--nvme-path", metavar="FOLDER", help="Allow offloading to this folder on a disk.")
@click.option("--stage", type=click.IntRange(0, 3), help="The ZeRO stage.")
@click.option("--tp", **_DEGREE, help="Tensor-parallel ranks.")
@click.option("--pp", **_DEGREE, help="Pipeline stages.")
@click.option("--ep", **_DEGREE, help="Expert-parallel ranks.")
@click.option("--sp", **_DEGREE, help="Sequence-parallel ranks.")
@click.option("--tokens", type=click.IntRange(0, 1 << 40), metavar="N", help="In a micro-batch.")
@click.option("--recompute", type=click.Choice(["none", "selective", "full"], case_sensitive=False))
@click.option("--checkpointing", is_flag=True, help="The program itself has every layer recompute its activations.")
@click.option("--schedule", type=click.Choice(_SCHEDULES, case_sensitive=False), help="Use it. With --pp, draw it.")
@click.option("--micro-batches", type=click.IntRange(1, 256), metavar="N", help="In the drawing. By default 2 x --pp.")
@click.option("--lora", **_DEGREE, help="Train only LoRA's adapters, of this rank.")
@click.option("--qlora", **_DEGREE, help="The same, on a 4-bit base.")
@click.option("--lora-target", metavar="NAME", multiple=True, help="A layer to adapt. By default all linear ones.")
@click.option("--freeze", metavar="PATTERN", multiple=True, help="Do not train these modules or parameters.")
@click.option("--reference", is_flag=True, help="A frozen reference model runs on every batch too.")
@click.option("--allow", type=click.Choice(_EXTRAS), multiple=True, help="Use this if it gains.")
@click.option("--top", **_DEGREE, help=f"How many layouts to show.  [default: {_TOP}]")
@click.option("--json", "as_json", is_flag=True, help="Print the layouts as a list, best first.")
@click.option("--plot", type=_NEW_FILE, help="Draw their time and memory in this file.")
@click.option("--out", type=_NEW_FILE, help="Write the config to this new file.")
@click.option("--measure", is_flag=True, help="Time this machine, and write a file for --hardware to --out.")
def plan(
    model_name: str | None,
    micro_batches: int | None,
    allow: tuple[str, ...],
    top: int | None,
    as_json: bool,
    plot: Path | None,
    out: Path | None,
    measure: bool,
    **options: Any,
) -> None:
    """Find the fastest layout for MODEL that fits, predict its speed and memory, and give its config.

    MODEL is a Hugging Face name or folder, of which only config.json is read, or a parameter count such as 7B.
    An option that is given is held fixed, and the rest is searched. With no --sequence, --batch or --hardware, only
    the stage and the offload are varied. The exit status is 1 if nothing fits.
    """
    given = {name: value for name, value in options.items() if value is not None and value is not False and value != ()}
    if out and out.exists() and not measure:
        raise click.UsageError(f"{out} exists already. Give --out a new name.")
    if measure:
        if model_name or given.keys() - {"gpus"} or allow or plot or top or as_json or micro_batches:
            raise click.UsageError("--measure takes only --gpus and --out. Then plan with --hardware FILE.")
        _measure(given.get("gpus"), out or Path("hardware.json"))
        return
    _check_options(model_name, micro_batches, given)
    varies_layout = bool(allow or top or as_json or plot or given.keys() & {"sequence", "batch", "hardware", "stage"})
    if as_json and (micro_batches or model_name is None):
        raise click.UsageError("--json lists the layouts of a MODEL, and draws no schedule.")
    if "schedule" in given and not as_json and ("pp" in given or micro_batches or not (varies_layout and model_name)):
        from dsbackend.parallel.pipeline.timeline import draw

        if not 2 <= (stages := given.get("pp", 1)) <= 64:
            raise click.UsageError(f"--schedule needs --pp from 2 to 64, and it is {stages}.")
        click.echo(draw(given["schedule"], stages, micro_batches or 2 * stages))
    if model_name is None:
        return

    from dsbackend.plan.request import Request

    request = Request(**given)
    search = request.search(model_name, varies_layout)
    if not as_json:
        click.echo(_heading(model_name, search))
    if varies_layout:
        best = _show_layouts(request, search, allow, top or _TOP, as_json, plot)
    else:
        best = _show_stages(search, has_config="config" in given)
    if as_json and best and not out:
        return
    if best is None or not best.fits:
        raise click.ClickException(_why_nothing_fits(search))
    _give_config(search, best, out, is_quiet=as_json)


def _check_options(model_name: str | None, micro_batches: int | None, given: dict[str, Any]) -> None:
    faults = {
        "Give a MODEL, or a --schedule to draw.": model_name is None and "schedule" not in given,
        "A link's speed should be a number.": any(math.isnan(given.get(name, 0)) for name in _LINKS),
        "--micro-batches belongs to --schedule.": micro_batches and "schedule" not in given,
        "Give --lora or --qlora, not both.": {"lora", "qlora"} <= given.keys(),
        "--lora-target belongs to --lora or --qlora.": "lora_target" in given and not given.keys() & {"lora", "qlora"},
        "Give --recompute or --checkpointing, not both.": {"recompute", "checkpointing"} <= given.keys(),
    }
    for message in filter(faults.get, faults):
        raise click.UsageError(message)


def _heading(model_name: str, search: "Search") -> str:
    job, model = search.job, search.parts.model
    total = sum(param.numel() for param in model.module.parameters())
    trained = sum(param.numel() for param in model.module.parameters() if param.requires_grad)
    hardware = job.hardware
    return (
        f"{model_name}: {model.description}, {total:,} parameters in {job.config.model_dtype}"
        + f", {trained:,} of them trained" * (trained != total)
        + f"\n{job.gpus} x {hardware.name} of {hardware.memory_gib:,.1f} GiB, {job.usable_bytes / _GIB:,.1f} usable"
    )


def _show_layouts(
    request: "Request", search: "Search", allowed: tuple[str, ...], top: int, as_json: bool, chart: Path | None
) -> "Estimate | None":
    from dsbackend.plan import report
    from dsbackend.plan.extras import best_with_extras, gains_of_extras

    estimates, used = best_with_extras(search, allowed, top, must_fit=not request.is_one_layout)
    if estimates:
        best = estimates[0]
        config = load_config(best.job.config_of(best.layout))
        check_config(config, search.job.gpus // best.layout.degrees.pipeline)
        search.parts.check_job(config, best.layout.degrees)
    if as_json:
        click.echo(json.dumps([report.as_json(each) for each in estimates], indent=2))
    elif estimates:
        click.echo(
            f"{best.layout.batch:,} samples of {search.job.sequence:,} tokens in an update. Times are predictions."
        )
        click.echo("\n".join([f"With {', '.join(used)}.\n" if used else "", *report.layout_table(estimates), ""]))
        for line in report.describe_gains(best, gains_of_extras(search, best)):
            click.echo(line)
    if chart and estimates:
        report.plot(estimates, chart)
    return estimates[0] if estimates else None


def _show_stages(search: "Search", has_config: bool) -> "Estimate | None":
    from dsbackend.plan.job import Choice
    from dsbackend.plan.report import stage_table
    from dsbackend.plan.search import prefer_full_weights

    estimates = search.by_stage()
    best = next((each for each in prefer_full_weights(estimates) if each.fits), None)
    layout = estimates[0].layout
    activations = search.pricer.bounds(layout)[1]
    counted = f"about {activations / _GIB:,.2f} GiB of activations" if activations else "no activations (see --tokens)"
    click.echo(
        f"ZeRO over {layout.degrees.data}; {layout.steps} micro-batch(es) in a step\n"
        f"GiB per GPU. GPU is the peak of state, buffers and {counted}. The last three columns are traffic per step.\n"
    )
    click.echo(
        "\n".join(stage_table(search.pricer, estimates, best, Choice.of(search.job.config) if has_config else None))
    )
    if best and best.layout.zero.uses_disk and not search.job.disk_folder:
        raise click.ClickException("The fastest that fits offloads to disk. Name a folder on it with --nvme-path.")
    return best


def _why_nothing_fits(search: "Search") -> str:
    from dsbackend.plan.search import fewest_gpus

    if gpus := fewest_gpus(search):
        advice = f"The fewest GPUs that would do are {gpus:,}."
    else:
        advice = "More GPUs would not help with what is held fixed."
    return f"Nothing fits. {advice} Or try fewer --tokens, --recompute full, --tp, --sp, --lora or --nvme-path."


def _give_config(search: "Search", best: "Estimate", out: Path | None, is_quiet: bool) -> None:
    from dsbackend.plan.requirements import check_has_config, duties_of_program

    check_has_config(search.parts, best.layout.degrees)
    config = best.job.config_of(best.layout)
    notes = check_config(load_config(config), search.job.gpus // best.layout.degrees.pipeline)
    text = json.dumps(config, indent=2)
    if out:
        _write(out, text)
    if not is_quiet:
        duties = duties_of_program(best.job, search.parts, best.layout)
        click.echo("\n".join(["", *notes, *duties, "", f"The config is in {out}." if out else text]))


def _measure(num_ranks: int | None, out: Path) -> None:
    """Outside a job, it starts one on this machine, whose ranks come back here."""
    from dsbackend.device.current import accelerator_properties, select_device
    from dsbackend.distributed.group import Group
    from dsbackend.distributed.startup import init_distributed
    from dsbackend.plan.measure import measure_hardware

    if out.exists() and os.environ.get("RANK", "0") == "0":
        raise click.UsageError(f"{out} exists already. Give --out a new name.")
    if "RANK" not in os.environ:
        num_ranks = num_ranks or len(list(accelerator_properties())) or 2
        launcher = [
            sys.executable,
            "-m",
            "dsbackend",
            "run",
            "--quiet",
            "--num_nodes",
            "1",
            "--num_gpus",
            str(num_ranks),
        ]
        ranks = ["--no_local_rank", "--module", "dsbackend", "plan", "--measure", f"--out={out}"]
        raise SystemExit(subprocess.run([*launcher, *ranks], check=False).returncode)
    init_distributed()
    world = Group.world(select_device())
    text = measure_hardware(world).model_dump_json(indent=2)
    if world.rank == 0:
        _write(out, text)
        click.echo(f"{text}\n\nThat is in {out}. Plan with --hardware {out}.")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n")
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from error
