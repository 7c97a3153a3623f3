"""Keeping the ranks together around a batch: all of them start it or none does, and one's failure ends all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from dsbackend.distributed import failure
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
    doing, label = f"{call} with {num_micro_batches} micro-batches", f"the start of {call}"
    is_stuck = fault is not None or bool(feed and feed.has_run_out)
    if world.all_reduce_flags_if_same(doing, is_stuck, 1, label) == 0:
        return
    reports = world.all_gather_json([doing, fault and f"{type(fault).__name__}: {fault}"], label)
    if fault:
        raise fault
    for rank, (their_doing, their_fault) in enumerate(reports):
        if their_fault:
            raise UsageError(f"Rank {rank} could not start {call}. {their_fault}")
        if their_doing != doing:
            raise UsageError(f"The ranks have diverged: this one is in {doing}, and rank {rank} in {their_doing}.")
    raise_exhausted(world, call, num_micro_batches, feed)


def has_any_run_out(world: Group, call: str, feed: Feed | None) -> bool:
    """It runs on the host, so on NCCL too a rank hears here of another's failure before it waits for its device."""
    return bool(world.all_reduce_flags(bool(feed and feed.has_run_out), 1, f"the end of {call}"))


def raise_exhausted(world: Group, call: str, num_micro_batches: int, feed: Feed | None) -> NoReturn:
    counts = world.all_gather_json(feed.num_read if feed and feed.has_run_out else None, f"the end of {call}")
    rank, count = next((rank, count) for rank, count in enumerate(counts) if count is not None)
    raise DataExhausted(
        f"The data iterator of rank {rank} was exhausted after {count} of the {num_micro_batches} micro-batches that "
        f"{call} takes, so no weights were changed. To start the data again at its end, wrap the loader in "
        "deepspeed.utils.RepeatingLoader."
    )


@contextmanager
def ending_all_ranks(runtime: Runtime, running: Callable[[], Action | None], stage: int) -> Iterator[None]:
    """An error in the middle of a program leaves the others waiting: tell them the cause, and hang up on them."""
    try:
        yield
    except Exception as error:
        mesh, earlier_cause = runtime.mesh, failure.announced_cause()
        where = f" in {action}" if (action := running()) else ""
        cause = f"Rank {mesh.world.rank} (pipeline stage {stage}) failed{where}: {type(error).__name__}: {error}."
        failure.announce(str(error) if isinstance(error, CommunicationError) else cause)
        for group in mesh.groups():
            group.abort()
        failure.linger()
        runtime.abort(f"a batch failed. {earlier_cause or cause}".rstrip("."))
        if earlier_cause and not isinstance(error, CommunicationError):
            raise CommunicationError(f"{earlier_cause} Then {cause[0].lower()}{cause[1:]}") from error
        raise


@contextmanager
def failing_together(world: Group, doing: str, kind: type[Exception]) -> Iterator[None]:
    """For work that differs by stage and needs no other rank. If one fails, the others must not go on to wait."""
    label = f"the attempt to {doing}"
    try:
        yield
    except Exception as error:
        world.all_reduce_flags(1, 1, label)
        world.all_gather_json(f"{type(error).__name__}: {error}", label)
        raise
    if world.all_reduce_flags(0, 1, label):
        rank, cause = next((rank, cause) for rank, cause in enumerate(world.all_gather_json(None, label)) if cause)
        raise kind(f"Rank {rank} could not {doing}: {cause}")
