"""`dsbackend exec`: become another command, with the import redirect."""

import os
import signal
import sys

import click

from dsbackend.environment import rank_variables
from dsbackend.nccl import order_nccl_launches
from dsbackend.redirect import redirect_variables

# The statuses that a shell gives.
_NOT_FOUND = 127
_NOT_EXECUTABLE = 126


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...]) -> None:
    """Run COMMAND so that `import deepspeed` and the `deepspeed` command give dsbackend, in it and its children.

    \b
    dsbackend exec torchrun --nproc_per_node 8 train.py
    dsbackend exec accelerate launch train.py
    dsbackend exec bash finetune.sh
    """
    # Python ignores these two, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = command[0]
    if not program:
        raise click.UsageError("The command is empty.")
    order_nccl_launches()
    # torchrun would die of SIGUSR1 while its ranks save, and would catch the SIGHUP that nohup has switched off.
    hangup = "" if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ",SIGHUP"
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", f"SIGTERM,SIGINT,SIGQUIT,SIGUSR1{hangup}")
    try:
        # With this process replaced, signals and the exit status need no forwarding.
        os.execvpe(program, command, {**os.environ, **rank_variables(), **redirect_variables(os.environ)})
    except OSError as error:
        hint = f" To run a script: dsbackend exec python {program}" if program.endswith(".py") else ""
        click.echo(f"Error: Cannot run {program!r}: {error.strerror}.{hint}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)
