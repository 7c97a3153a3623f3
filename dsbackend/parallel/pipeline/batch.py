"""Keeping the ranks together around a batch: all of them start it or none does, and one's failure ends all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from dsbackend.distributed import control, failure
from dsbackend.distributed.group import Group
from dsbackend.errors import CommunicationError, UsageError
from dsbackend.parallel.pipeline.feed import DataExhausted, Feed
from dsbackend.parallel.pipeline.schedules import Action
from dsbackend.zero.runtime import Runtime


def agree_to_start(world: Group, call: str, num_micro_batches: int, feed: Feed | None, fault: Exception | None) -> None:
    """Read the first micro-batch, and raise on every rank if any cannot start. The engine is then as it was."""
    if feed and not fault:
        try:
            feed.read()
        except Exception as error:
            fault = error
    action = f"start {call} with {num_micro_batches} micro-batches"
    has_run_out = bool(feed and feed.has_run_out)
    if control.raise_if_any_failed(world, action, fault, UsageError, flag=has_run_out):
        raise_exhausted(world, call, num_micro_batches, feed)


def has_any_run_out(world: Group, call: str, feed: Feed | None) -> bool:
    """This runs on the host, so a rank learns of another's failure here, before it waits for its device."""
    return bool(control.all_reduce_flags(world, bool(feed and feed.has_run_out), 1, f"the end of {call}"))


def raise_exhausted(world: Group, call: str, num_micro_batches: int, feed: Feed | None) -> NoReturn:
    counts = control.all_gather_json(world, feed.num_read if feed and feed.has_run_out else None, f"the end of {call}")
    rank, count = next((rank, count) for rank, count in enumerate(counts) if count is not None)
    raise DataExhausted(
        f"The data iterator of rank {rank} was exhausted after {count} of the {num_micro_batches} micro-batches that "
        f"{call} takes, so no weights were changed. To start the data again at its end, wrap the loader in "
        "deepspeed.utils.RepeatingLoader."
    )


@contextmanager
def ending_all_ranks(runtime: Runtime, running: Callable[[], Action | None], stage: int) -> Iterator[None]:
    """If the block fails, other stages would wait until they time out. So publish the cause, and abort the groups."""
    try:
        yield
    except Exception as error:
        mesh = runtime.mesh
        earlier_cause = failure.announced_cause()
        where = f" in {action}" if (action := running()) else ""
        cause = f"Rank {mesh.world.rank} (pipeline stage {stage}) failed{where}: {type(error).__name__}: {error}."
        failure.announce(str(error) if isinstance(error, CommunicationError) else cause)
        for group in mesh.groups():
            control.abort(group)
        failure.wait_until_all_informed()
        runtime.abort(f"a batch failed. {earlier_cause or cause}".rstrip("."))
        if earlier_cause and not isinstance(error, CommunicationError):
            raise CommunicationError(f"{earlier_cause} Then {cause[0].lower()}{cause[1:]}") from error
        raise
