"""Keeping the ranks together around a batch: all of them start it or none does, and one's failure ends all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NoReturn

from dsbackend.distributed import control, failure
from dsbackend.distributed.group import Group
from dsbackend.errors import CommunicationError, UsageError
from dsbackend.parallel.pipeline.feed import DataExhausted, Feed
from dsbackend.parallel.pipeline.schedules import Action
from dsbackend.zero.runtime import Runtime


def agree_to_start(
    world: Group, readers: Group, call: str, num_micro_batches: int, feed: Feed | None, fault: Exception | None
) -> None:
    """Read the first micro-batch, and raise on every rank if any cannot start. The engine is then as it was.

    Those of the `readers` that have a `feed` must find the same samples in it.
    """
    checksums = None
    if feed and not fault:
        try:
            feed.read()
            checksums = feed.checksums()
        except Exception as error:
            fault = error
    mismatch = _compare_samples(readers, checksums, call)
    fault = fault or mismatch
    action = f"start {call} with {num_micro_batches} micro-batches"
    has_run_out = bool(feed and feed.has_run_out)
    if control.raise_if_any_failed(world, action, fault, UsageError, flag=has_run_out):
        raise_exhausted(world, call, num_micro_batches, feed)


def _compare_samples(readers: Group, checksums: list[int | None] | None, call: str) -> UsageError | None:
    """One part alone may differ with good reason, as inputs do under random augmentation."""
    gathered = control.all_gather_json(readers, checksums, f"the start of {call}")
    by_rank = {rank: each for rank, each in zip(readers.global_ranks, gathered, strict=True) if each and all(each)}
    for (first, ours), (rank, theirs) in pairwise(by_rank.items()):
        if ours[0] != theirs[0] and ours[1] != theirs[1]:
            return UsageError(
                f"Ranks {first} and {rank} work on one micro-batch, but their iterators gave different inputs and "
                "different labels. Shuffle with the same seed on all ranks, and shard the data by "
                "engine.mpu.get_data_parallel_rank(). If a stage's unused part is only a filler, make that None."
            )
    return None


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
