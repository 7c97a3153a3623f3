"""The `dsbackend` command. A subcommand is imported only when it runs, so that most never wait for torch."""

from importlib import import_module
from typing import Any

import click

from dsbackend.errors import DsbackendError
from dsbackend.version import __version__

# Command name: (the click command in the module of that name, its line in `dsbackend --help`).
_COMMANDS = {
    "exec": ("exec_", "Run any command with `import deepspeed` giving dsbackend."),
    "run": ("run", "Start a job on one or several machines, with DeepSpeed's launcher flags."),
    "check": ("check", "Validate a config and say what each key will do."),
    "plan": ("plan", "Estimate the memory per rank for a model and a config."),
    "checkpoint": ("checkpoint", "Inspect, verify and convert checkpoints."),
    "stacks": ("stacks", "Ask a running job which ranks wait in which collective, and where the others are."),
    "report": ("report", "Show the state of this installation."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        attribute, _ = _COMMANDS[cmd_name]
        return getattr(import_module(f"dsbackend.cli.{cmd_name}"), attribute)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DsbackendError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="dsbackend")
def main() -> None:
    """A drop-in replacement for DeepSpeed's training backend."""
