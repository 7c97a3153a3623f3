"""`dsbackend checkpoint`: the conversion tool."""

import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from dsbackend import checkpoint as api
from dsbackend.checkpoint.format.paths import as_path
from dsbackend.errors import CheckpointError


def _path(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.argument(name, type=click.Path(), callback=lambda _, param, value: as_path(value, name.upper()))


def _reads(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--trust", is_flag=True, help="Let pickles run code. Only for files of your own.")(command)
    command = click.option("--tag", help="The tag to read.  [default: the one named in SOURCE/latest]")(command)
    return _path("source")(command)


def _writes(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("-f", "--force", "overwrite", is_flag=True, help="Replace an earlier output.")(command)
    return _path("out")(command)


def _read_groups(ctx: click.Context, param: click.Parameter, file: Any) -> list[list[str]] | None:
    if file is None:
        return None
    try:
        groups = json.loads(file.read())
    except ValueError as error:
        raise click.BadParameter(f"{file.name} is not JSON: {error}") from error
    if not isinstance(groups, list) or not all(
        isinstance(group, list) and all(isinstance(name, str) for name in group) for group in groups
    ):
        raise click.BadParameter(f'{file.name} must hold a list of names per group: [["a.weight"], ["a.bias"]]')
    return groups


def _groups(sources: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"For {sources}: a JSON file with the names of the optimizer's parameters, as one list per group."
    return click.option("--groups", type=click.File("rb"), callback=_read_groups, help=text)


_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_world_size = click.option("--world-size", type=int, required=True, help="The number of ranks of the job.")


@click.group()
def checkpoint() -> None:
    """Inspect, verify and convert checkpoints.

    SOURCE is a directory that was given to save_checkpoint, in dsbackend or in DeepSpeed; the folder of one tag; or
    the plain weights of a model or an adapter. inspect and verify also take a Trainer's output folder. SOURCE and OUT
    may be URLs, such as s3://bucket/run.
    """
    # A scheduler ends a job with SIGTERM. As an exception it lets a half-written output be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@checkpoint.command()
@_reads
@_json
@click.option("--tensors", "list_tensors", is_flag=True, help="List every tensor.")
def inspect(as_json: bool, list_tensors: bool, **options: Any) -> None:
    """Describe a checkpoint without reading its tensors."""
    facts = api.inspect(**options)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    if "tensors" in facts:
        _print_checkpoint(facts, list_tensors)
    if "model_problem" in facts:
        click.echo(f"The final model cannot be read: {facts['model_problem']}")
    for entry in facts.get("checkpoints", ()):
        verdict = f"cannot resume: {entry['resume_problem']}" if entry["resume_problem"] else "can resume"
        click.echo(f"{Path(entry['path']).name:<18} {verdict}")
    if "checkpoints" in facts:
        click.echo(f"Resume from {facts['resume_from']}" if facts["resume_from"] else "No checkpoint can resume.")


def _print_checkpoint(facts: dict[str, Any], list_tensors: bool) -> None:
    optimizer = facts["optimizer"]
    rows = {
        "Path": facts["path"],
        "Format": facts["format"],
        "Layout": ", ".join(f"{key} {value}" for key, value in facts["layout"].items()),
        "Step": facts["global_steps"],
        "Tensors": len(facts["tensors"]),
        "Elements": ", ".join(f"{count:,} {kind}" for kind, count in facts["elements"].items() if count),
        "Optimizer": optimizer["problem"] or ", ".join(filter(None, [optimizer["name"], *optimizer["state"]])),
        "Files": f"{len(facts['files'])}, {tqdm.format_sizeof(facts['bytes'], 'B')}",
        "Missing": ", ".join(facts["missing_files"]),
        "Problem": facts.get("resume_problem"),
    }
    for key, value in rows.items():
        if value not in (None, ""):
            click.echo(f"{key:<10} {value}")
    width = max(map(len, facts["tensors"]), default=0)
    for name, tensor in facts["tensors"].items() if list_tensors else ():
        ties = "".join(f"  = {alias}" for alias in tensor["aliases"])
        click.echo(f"  {name:<{width}}  {tensor['kind']:<7}  {tensor['dtype']:<8}  {tensor['shape']}{ties}")


@checkpoint.command()
@_reads
@_json
def verify(as_json: bool, **options: Any) -> None:
    """Read everything and check it. Exits with 1 if anything is wrong."""
    try:
        report = api.verify(**options, progress=sys.stderr.isatty())
    except CheckpointError as error:
        report = {"path": str(options["source"]), "ok": False, "problems": [str(error)]}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    elif report["ok"]:
        verdict = "is intact" if report["has_checksums"] else "is complete, but has no checksums to check"
        click.echo(f"{report['path']} {verdict}: {report['files']} files, {tqdm.format_sizeof(report['bytes'], 'B')}.")
    else:
        click.echo("\n".join(f"Error: {problem}" for problem in report["problems"]), err=True)
    sys.exit(0 if report["ok"] else 1)


@checkpoint.command()
@_reads
@_writes
@click.option("--dtype", help="float32, bfloat16 or float16.  [default: the highest precision that was saved]")
@click.option("--max-shard-size", default="5GB", show_default=True, help="The most that one file may hold.")
@click.option("--exclude-frozen", is_flag=True, help="Leave frozen parameters out.")
@_groups("DeepSpeed's stage 0")
def merge(**options: Any) -> None:
    """Write a model, or a LoRA run's adapter, that from_pretrained loads.

    OUT is a folder, or one file of all weights if it ends in .safetensors.
    """
    for path in api.merge(**options, progress=sys.stderr.isatty()):
        click.echo(f"Wrote {path}")


@checkpoint.command()
@_reads
@_writes
@_world_size
@click.option("--stage", type=int, help="The ZeRO stage.  [default: the source's, or 3 for plain weights]")
@click.option("--tp", default=1, help="The tensor-parallel degree.")
@click.option("--pp", default=1, help="The number of pipeline stages.")
@click.option("--ep", default=1, help="The expert-parallel degree.")
def split(**options: Any) -> None:
    """Write a checkpoint with one file for each rank of a job."""
    click.echo(f"Wrote {api.split(**options, progress=sys.stderr.isatty())}")


@checkpoint.command("import")
@_reads
@_writes
@_groups("DeepSpeed's stage 0")
@click.option("--without-optimizer", is_flag=True, help="Leave the optimizer's state out.")
def import_(**options: Any) -> None:
    """Convert a checkpoint of DeepSpeed's to dsbackend's format."""
    click.echo(f"Wrote {api.import_deepspeed(**options, progress=sys.stderr.isatty())}")


@checkpoint.command()
@_reads
@_writes
@_world_size
@click.option("--stage", type=int, required=True, help="The ZeRO stage of the job.")
@click.option("--sub-group-size", type=int, help="The job's setting at stage 3.  [default: the saved job's]")
@_groups("plain weights, or DeepSpeed's stage 0")
def export(**options: Any) -> None:
    """Write a checkpoint from which the real DeepSpeed resumes."""
    click.echo(f"Wrote {api.export_deepspeed(**options, progress=sys.stderr.isatty())}")
