"""Saving from a running job. Every rank calls `save`.

Whatever can fail on one rank alone runs inside a step of a `CollectiveCall`, so that it fails on all.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dsbackend.checkpoint import background
from dsbackend.checkpoint.format import folder, page_cache, storage
from dsbackend.checkpoint.format.contents import Checkpoint, Piece, Record
from dsbackend.checkpoint.format.paths import PathLike, as_path, is_remote
from dsbackend.checkpoint.format.records import Packed
from dsbackend.checkpoint.format.shards import ShardWriter, WriteItem
from dsbackend.checkpoint.job.capture import Capture
from dsbackend.checkpoint.job.save_plan import SavePlan, plan_save
from dsbackend.checkpoint.job.sharded_state import reduce_gradients
from dsbackend.checkpoint.job.staging import SnapshotMemory, Staging, copy_to_host
from dsbackend.checkpoint.job.state import TrainState, run_locally
from dsbackend.checkpoint.job.transaction import Transaction
from dsbackend.distributed.control import CollectiveCall
from dsbackend.errors import CheckpointArgumentError, CheckpointError
from dsbackend.log import logger

# Gives this rank's pieces on the host. A write that has failed calls it again.
Values = Callable[[], Iterable[tuple[WriteItem, np.ndarray]]]


@dataclass(frozen=True)
class SaveOptions:
    client_state: Mapping[str, Any] | None
    client_state_per_rank: bool  # If not, the first data-parallel rank's counts for all.
    save_latest: bool
    exclude_frozen: bool


def save(state: TrainState, save_dir: PathLike, tag: str, options: SaveOptions) -> None:
    """Write a checkpoint to `save_dir/tag`. With `async_checkpoint` it returns once the state has been copied."""
    call = state.begin_call("save_checkpoint")
    config = state.config.checkpoint
    check_save_dir(call, save_dir)
    tag, save_id = call.run(lambda: tag, partial(_choose_tag, validation=config.tag_validation))

    # Describe what this rank holds.
    if state.optimizer:
        state.optimizer.follow_groups()
    if accumulation := state.accumulation.state_dict() if state.optimizer else None:
        reduce_gradients(state.runtime)
    capture = run_locally(call.run, lambda: Capture(state, accumulation, options.exclude_frozen, options.client_state))

    # Plan who writes what.
    transaction = Transaction(call, as_path(save_dir), tag, save_id)
    transaction.begin(paths_may_differ=config.use_node_local_storage)
    plan = plan_save(transaction, capture.metadata, capture.fingerprints(options.client_state_per_rank))
    _warn_of_misuse(state, transaction.folder)
    in_background, kept_copy = _prepare_background(state, transaction)

    # Write and commit.
    superseded, state.context.last_shard = state.context.last_shard, transaction.shard_path

    def collect() -> tuple[dict[str, Packed], Values]:
        values = _snapshot(capture, plan, state.context.snapshot) if in_background else _stream(capture, plan)
        return capture.records(plan.replicas), values

    records, values = run_locally(transaction.run, collect)
    lists_all = state.mesh.data.rank == 0

    def write_shard() -> Checkpoint:
        if superseded:
            page_cache.evict(superseded)
        return _write_shard(transaction, plan, capture.description, records, values, lists_all)

    commit = partial(transaction.commit, write_shard, options.save_latest, state.config.dsbackend.keep_checkpoints)
    if in_background:
        background.start(commit, str(transaction.folder))
    else:
        commit()
    state.context.last_folders = [transaction.folder, kept_copy] if kept_copy else [transaction.folder]


def check_save_dir(call: CollectiveCall, path: PathLike) -> None:
    def check() -> None:
        as_path(path, "save_dir")
        if not str(path).strip():
            raise CheckpointError(f'save_dir is {path!r}, which names no folder. For the working directory, give ".".')

    try:
        call.run(check)
    except CheckpointError as error:
        if error.__cause__ is None:  # Another rank is at fault.
            raise
        raise CheckpointArgumentError(*error.args) from None


def _choose_tag(tags: list[str], validation: str) -> list[tuple[str, str]]:
    """Rank 0's tag and a new id for the save, for every rank."""
    if other := next((rank for rank, tag in enumerate(tags) if tag != tags[0]), None):
        problem = f"Rank 0 saves under the tag {tags[0]!r}, but rank {other} under {tags[other]!r}."
        if validation == "fail":
            raise CheckpointError(f"{problem} Give every rank the same tag.")
        if validation == "warn":
            logger.warning(f"{problem} All will use rank 0's.")
    folder.check_tag(tags[0])
    return [(tags[0], folder.new_save_id())] * len(tags)


def _warn_of_misuse(state: TrainState, tag_folder: Path) -> None:
    """Clients such as Accelerate and Lightning give each save its own directory, and write local files into it."""
    directory = tag_folder.parent
    if (keep := state.config.dsbackend.keep_checkpoints) and directory not in state.context.directories:
        state.context.directories.add(directory)
        if len(state.context.directories) == keep + 2:  # One more may be for the best checkpoint.
            state.warn(
                f"dsbackend.keep_checkpoints counts the tags of one directory, but this job has saved into {keep + 2}, "
                f"the last being {directory}. To have old checkpoints deleted, save them all into one."
            )
    if is_remote(directory) and (stray := next(filter(Path.is_file, Path(str(directory)).glob("*")), None)):
        state.warn(
            f"{stray.absolute()} is on this machine and not in {directory}: the code that wrote it took the URL for "
            "a local path. If a resume needs that file, put its content into client_state, or save to a mount."
        )


def _prepare_background(state: TrainState, transaction: Transaction) -> tuple[bool, Path | None]:
    """Whether this save goes on in the background, and where the checkpoint before it is kept meanwhile."""
    if not state.config.dsbackend.async_checkpoint:
        return False, None
    if state.context.is_offloaded_to_disk:  # It is there because a snapshot of it would not fit.
        state.warn("State is offloaded to disk, so this checkpoint is streamed now and not in the background.")
        return False, None
    copy, obstacle = transaction.keep_previous(state.context.last_folders)
    is_in_one_directory = all(path.parent == transaction.folder.parent for path in state.context.last_folders[:1])
    if obstacle and state.config.dsbackend.keep_checkpoints and is_in_one_directory:
        return True, None  # Then it is we who delete the one before it, and not user code.
    if obstacle:
        state.warn(
            "This checkpoint is written now and not in the background, because the one before it cannot be "
            f"kept by hard links meanwhile: {obstacle}. To do without them, save into one directory and leave the "
            "deleting to dsbackend.keep_checkpoints."
        )
    return not obstacle, copy


def _stream(capture: Capture, plan: SavePlan) -> Values:
    """Each piece is valid until the next."""
    staging = Staging()
    return lambda: ((piece, staging.download(data)) for piece, data in plan.select(capture.buckets()))


def _snapshot(capture: Capture, plan: SavePlan, memory: SnapshotMemory) -> Values:
    """Copies of this rank's pieces, so that training can go on while they are written."""
    copies = memory.tensors([(piece.box.sizes, dtype) for piece, dtype in plan.dtypes.items()])
    copy_of = dict(zip(plan.dtypes, copies, strict=True))
    values = [(piece, copy_to_host(copy_of[piece], data)) for piece, data in plan.select(capture.buckets())]
    return lambda: values


def _write_shard(
    transaction: Transaction,
    plan: SavePlan,
    description: Checkpoint,
    records: dict[str, Packed],
    values: Values,
    lists_all: bool,
) -> Checkpoint:
    """Returns `description` with the pieces that were written.

    It is cut down to the tensors that this rank wrote, unless the rank `lists_all` to give the manifest their order.
    """
    writer = ShardWriter(transaction.shard_path, transaction.save_id, plan.dtypes, records)

    def fill(append: storage.Append) -> tuple[dict[str, Record], dict[WriteItem, Piece]]:
        return writer.begin(append), {item: writer.write(item, array) for item, array in values()}

    stored, pieces = storage.create(transaction.shard_path, fill, writer.file.size)
    storage.sync(transaction.folder)

    for item, piece in pieces.items():
        description.tensors[item.name].arrays[item.role].pieces.append(piece)
    description = replace(description, save_id=transaction.save_id, records=stored, saved_at=time.time_ns())
    if lists_all:
        return description
    written = {piece.name for piece in plan.dtypes}
    # An empty tensor has no pieces, but it may have some on another rank, and the manifest must note that.
    tensors = {n: t for n, t in description.tensors.items() if n in written or t.scalars or t.record or 0 in t.shape}
    groups = [replace(g, params=[name for name in g.params if name in tensors]) for g in description.groups]
    return replace(description, job={}, tensors=tensors, groups=[group for group in groups if group.params])
