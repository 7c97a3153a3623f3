"""What all ranks do together around a batch: agree to start it, agree on how it ended, and share its result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from dsbackend.comm import failure
from dsbackend.comm.mesh import Mesh
from dsbackend.comm.transport import Group
from dsbackend.errors import CommunicationError, UsageError
from dsbackend.pipeline.executor import Executor
from dsbackend.pipeline.feed import DataExhausted, Feed
from dsbackend.pipeline.packing import Description, pack, put_together, take_apart, unpack
from dsbackend.zero.runtime import Runtime

_COUNT_BITS = 32


def agree_to_start(world: Group, call: str, num_micro_batches: int, feed: Feed | None, fault: Exception | None) -> None:
    """Read the first micro-batch, and raise on every rank if any cannot start. The engine is then as it was."""
    if feed and not fault:
        try:
            feed.read()
        except Exception as error:
            fault = error
    # A key and its complement: under OR they overlap unless every rank has the same key.
    key = (2 * num_micro_batches + (call == "train_batch")) % (1 << _COUNT_BITS)
    ballot = (key << _COUNT_BITS | ~key % (1 << _COUNT_BITS)) << 1
    is_ready = fault is None and not (feed and feed.has_run_out)
    if world.vote(ballot | (not is_ready), 2 * _COUNT_BITS + 1, f"the start of {call}") == ballot:
        return
    own = [f"{call} with {num_micro_batches} micro-batches", fault and f"{type(fault).__name__}: {fault}"]
    reports = world.share(own, f"the start of {call}")
    if fault:
        raise fault
    for rank, (doing, their_fault) in enumerate(reports):
        if their_fault:
            raise UsageError(f"Rank {rank} could not start {call}. {their_fault}")
        if doing != own[0]:
            raise UsageError(f"The ranks have diverged: this one is in {own[0]}, and rank {rank} in {doing}.")
    raise_exhausted(world, call, num_micro_batches, feed)


def has_any_run_out(world: Group, call: str, feed: Feed | None) -> bool:
    """It runs on the host, so on NCCL too a rank hears here of another's failure before it waits for its device."""
    return bool(world.vote(bool(feed and feed.has_run_out), 1, f"the end of {call}"))


def raise_exhausted(world: Group, call: str, num_micro_batches: int, feed: Feed | None) -> None:
    counts = world.share(feed.num_read if feed and feed.has_run_out else None, f"the end of {call}")
    rank, count = next((rank, count) for rank, count in enumerate(counts) if count is not None)
    raise DataExhausted(
        f"The data iterator of rank {rank} was exhausted after {count} of the {num_micro_batches} micro-batches that "
        f"{call} takes, so no weights were changed. To start the data again at its end, wrap the loader in "
        "deepspeed.utils.RepeatingLoader."
    )


@contextmanager
def ending_all_ranks(runtime: Runtime, executor: Executor, stage: int) -> Iterator[None]:
    """An error in the middle of a program leaves the others waiting: tell them the cause, and hang up on them."""
    try:
        yield
    except Exception as error:
        mesh, earlier_cause = runtime.mesh, failure.announced_cause()
        where = f" in {executor.action}" if executor.action else ""
        cause = f"Rank {mesh.world.rank} (pipeline stage {stage}) failed{where}: {type(error).__name__}: {error}."
        failure.announce(str(error) if isinstance(error, CommunicationError) else cause)
        for group in _groups(runtime):
            group.hang_up()
        failure.linger()
        runtime.closed_because = f"a batch failed. {earlier_cause or cause}".rstrip(".")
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
        world.vote(1, 1, label)
        world.share(f"{type(error).__name__}: {error}", label)
        raise
    if world.vote(0, 1, label):
        rank, cause = next((rank, cause) for rank, cause in enumerate(world.share(None, label)) if cause)
        raise kind(f"Rank {rank} could not {doing}: {cause}")


def average(results: Sequence[Any]) -> Any:
    """The mean in fp32 over micro-batches of each tensor in a result."""
    return tree_map(lambda *values: _mean(values), *results)


def over_replicas(result: Any, mesh: Mesh) -> Any:
    def reduce(tensor: Tensor) -> Tensor:
        tensor = tensor.to(mesh.device, copy=True, memory_format=torch.contiguous_format)
        mesh.data.all_reduce(tensor, "the loss", scale=1 / mesh.data.size).wait()
        return tensor

    return tree_map_only(Tensor, reduce, result) if mesh.data.size > 1 else result


def from_stage(result: Any, source: int, pipeline: Group) -> Any:
    """The `result` of one stage, on all stages."""
    if pipeline.size == 1:
        return result
    description, tensors = take_apart(result)
    text = pipeline.share(description.to_bytes().decode() if pipeline.rank == source else None, "the loss")[source]
    structure, specs = Description.from_bytes(text.encode())
    buffer = pack(tensors if pipeline.rank == source else [None] * len(specs), specs, pipeline.device)
    pipeline.broadcast(buffer, "the loss", source).wait()
    return put_together(structure, [view.clone() for view in unpack(buffer, specs)])


def _mean(values: Sequence[Any]) -> Any:
    if not isinstance(values[0], Tensor):
        return values[0]
    if any(value.shape != values[0].shape for value in values):
        raise UsageError("The outputs have different shapes, so they have no mean. Pass reduce_output=None.")
    return torch.stack(list(values)).mean(0, dtype=torch.promote_types(values[0].dtype, torch.float32))


def _groups(runtime: Runtime) -> list[Group]:
    mesh = runtime.mesh
    groups = [mesh.world, mesh.data, mesh.pipeline, mesh.tensor]
    groups += [group for bucket in runtime.buckets for group in (bucket.sharding.weights, bucket.sharding.replicas)]
    return list({group.process_group: group for group in groups if group}.values())
