"""`dsbackend stacks`: the report on a hang, on request."""

from contextlib import suppress
from itertools import groupby

import click
import psutil

from dsbackend.distributed.hang_report import format_report
from dsbackend.distributed.local_ranks import LocalRank, local_ranks
from dsbackend.distributed.watchdog import answer_seconds


@click.command()
@click.argument("pid", type=int, required=False)
def stacks(pid: int | None) -> None:
    """Say which ranks of a running job wait in which collective, and show the stacks of the others.

    Run it on any of the job's hosts, as the job's user. PID is a rank or its launcher; without it, each of your jobs on
    this host is asked. The job goes on undisturbed.
    """
    try:
        jobs = [list(ranks) for _, ranks in groupby(local_ranks(), key=lambda rank: rank.job)]
        jobs = [ranks for ranks in jobs if pid is None or any(_is_within(rank, pid) for rank in ranks)]
        for ranks in jobs:
            pids = ", ".join(str(rank.pid) for rank in ranks)
            click.echo(f"A job of {ranks[0].world_size} rank(s), whose processes here are {pids}:\n{_report(ranks)}")
    except OSError as error:
        raise click.ClickException(str(error)) from error
    if not jobs:
        raise click.ClickException(
            f"You have no rank on this host{'' if pid is None else f' that is process {pid} or was started by it'}. "
            "A rank can be asked once it has called `init_distributed` or `initialize`, in the same container, "
            "unless DSBACKEND_HANG_SECONDS is 0 or it cannot write to /tmp."
        )


def _is_within(rank: LocalRank, pid: int) -> bool:
    with suppress(psutil.Error):
        return rank.pid == pid or any(parent.pid == pid for parent in psutil.Process(rank.pid).parents())
    return False


def _report(ranks: list[LocalRank]) -> str:
    speaker = next((rank for rank in ranks if not rank.is_silent), None)
    if speaker and (report := speaker.ask(6 * answer_seconds(speaker.world_size))):
        return report
    states = [state for rank in ranks if (state := rank.state_if_silent())]
    return f"No rank on this host can ask the others.\n{format_report(states, (rank.rank for rank in ranks))}"
