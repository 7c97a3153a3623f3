"""`dsbackend check`: validate a config without training, and say what each key will do."""

import json

import click

from dsbackend.config import Config, load_config
from dsbackend.config.messages import show
from dsbackend.config.root import MICRO, STEPS, TOTAL
from dsbackend.config.schema import json_schema
from dsbackend.config.unfilled import keys_to_fill
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.sharding.degrees import batch_ranks, check_node_size, dims_from_config

_VALUE_WIDTH = 20


@click.command()
@click.argument("config_path", metavar="CONFIG", required=False)
@click.option("--world-size", type=click.IntRange(min=1), metavar="N", help="Check the batch sizes for N ranks in all.")
@click.option("--schema", is_flag=True, help="Print a JSON Schema of configs, for editors, and check nothing.")
def check(config_path: str | None, world_size: int | None, schema: bool) -> None:
    """Validate CONFIG and say what each key will do.

    The exit status is 0 if the config can run. A value of "auto" counts as left to the client.
    """
    if schema:
        if config_path is not None:
            raise click.UsageError("--schema checks no config. Give one or the other.")
        click.echo(json.dumps(json_schema(), indent=2))
        return
    if config_path is None:
        raise click.UsageError("Give the path of a config, or --schema.")

    config = load_config(config_path)
    _print_effects(config)
    for warning in config.warnings:
        click.echo(f"Warning: {warning}", err=True)
    notes = "\n".join(check_config(config, world_size))
    click.echo(f"\n{notes}\n{config.source} can run.")


def check_config(config: Config, world_size: int | None) -> list[str]:
    """Raise what `initialize` would for any model. Returns sentences on the batch sizes and on what is left open."""
    notes = [_describe_batch(config, world_size)]
    _check_optimizer_and_scheduler(config)
    _check_kernel_names(config)
    if keys := keys_to_fill(config):
        notes.append(f"Before training, a client such as the Trainer must fill in {', '.join(keys)}.")
    return notes


def _print_effects(config: Config) -> None:
    key_width = max((len(entry.key) for entry in config.effects), default=0)
    for key, value, effect, detail in config.effects:
        click.echo(f"{key:{key_width}}  {show(value):{_VALUE_WIDTH}}  {effect.value:9}  {detail.replace('`', '')}")


def _describe_batch(config: Config, world_size: int | None) -> str:
    dp = _data_parallel_size(config, world_size)
    left_open = [key for key in (TOTAL, MICRO, STEPS) if key in config.auto_keys]
    if TOTAL in left_open or (MICRO in left_open and config.train_batch_size is None):
        return "Batch sizes are left to the client."
    total, micro, steps = config.batch_sizes(dp)
    if left_open:
        return "Batch sizes are left to the client."
    return f"Batch size {total} = micro-batch {micro} x accumulation steps {steps} x data-parallel ranks {dp}."


def _data_parallel_size(config: Config, world_size: int | None) -> int:
    tensor_size = max(config.tensor_parallel.autotp_size, 1)
    if world_size is None:
        world_size = (config.data_parallel_size or 1) * tensor_size * config.sequence_parallel_size
        num_replicas = dims_from_config(config, world_size, tensor_size).size("dp")
        if config.data_parallel_size is None:
            return _implied_by_batch_sizes(config)
        return batch_ranks(config, num_replicas, tensor_size)
    num_replicas = dims_from_config(config, world_size, tensor_size).size("dp")
    check_node_size(config, world_size // tensor_size)
    return batch_ranks(config, num_replicas, tensor_size)


def _implied_by_batch_sizes(config: Config) -> int:
    """A config with all three sizes was written for one number of ranks. Any other is checked for one rank."""
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    return max(1, total // (micro * steps)) if total and micro and steps else 1


def _check_optimizer_and_scheduler(config: Config) -> None:
    if config.optimizer is None and config.scheduler is None:
        return
    from dsbackend.optim.factory import check_optimizer, check_scheduler  # Imports torch, which takes seconds.

    def auto(prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in config.auto_keys if key.startswith(prefix)]

    try:
        if config.optimizer:
            check_optimizer(config.optimizer.type, config.optimizer.params, auto=auto("optimizer.params."))
        if config.scheduler:
            check_scheduler(config.scheduler.type, config.scheduler.params, auto=auto("scheduler.params."))
    except (ConfigError, UnsupportedError) as error:
        raise type(error)(f"{config.source}: {error}") from None


def _check_kernel_names(config: Config) -> None:
    if isinstance(config.dsbackend.fused_kernels, bool):
        return
    from torch import nn

    from dsbackend.fused import apply_fused_kernels

    try:
        apply_fused_kernels(nn.Identity(), config.dsbackend.fused_kernels)
    except ConfigError as error:
        raise ConfigError(f"{config.source}: {error}") from None
