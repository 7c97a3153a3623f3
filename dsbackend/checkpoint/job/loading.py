"""Loading into a running job. Every rank calls `load`.

Whatever can fail on one rank alone runs inside a step of a `CollectiveCall`, so that it fails on all.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from dsbackend.checkpoint import sources
from dsbackend.checkpoint.deepspeed_format.hints import Hints
from dsbackend.checkpoint.format import folder, latest, manifest, previous
from dsbackend.checkpoint.format.contents import Checkpoint
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.job.restore import LoadOptions, Restore
from dsbackend.checkpoint.job.sharded_state import ShardedStateDict
from dsbackend.checkpoint.job.state import TrainState, run_locally
from dsbackend.device.node import ranks_on_this_node
from dsbackend.distributed.control import CollectiveCall
from dsbackend.errors import CheckpointError
from dsbackend.offload.headroom import host_headroom


def load(
    state: TrainState, load_dir: PathLike, tag: str | None, options: LoadOptions
) -> tuple[str | None, dict[str, Any] | None]:
    """Returns the checkpoint's path and the client's state, or two Nones if there is neither a tag nor `latest`."""
    call = state.begin_call("load_checkpoint")
    directory = run_locally(call.run, lambda: as_path(load_dir, "load_dir"))

    # Find the save that all ranks hold.
    pointers = [folder.LATEST, folder.LATEST_UNIVERSAL]
    if state.config.checkpoint.load_universal:
        pointers.reverse()
    tag = _find_tag(call, directory, tag, pointers)
    if tag is None:
        state.warn(f"Nothing was loaded: {directory / pointers[0]} does not exist, and no tag was given.")
        return None, None
    if state.optimizer:
        state.optimizer.follow_groups()
    tensors = state.sharded_state_dict()
    trust = _may_run_code()
    checkpoint = _open_together(call, directory, tag, trust, _hints(state, tensors))

    # Plan which saved array fills which live one. A parameter that is frozen for now keeps its state for later.
    if state.optimizer:
        with_state = {name for name, tensor in checkpoint.tensors.items() if options.optimizer and tensor.state_roles}
        num_shards = len(state.optimizer.shards)
        state.optimizer.follow_groups(also=tensors.frozen_among(with_state))
        if len(state.optimizer.shards) > num_shards:
            tensors = state.sharded_state_dict()
    restore = run_locally(call.run, lambda: Restore(state, tensors, checkpoint, options, trust))
    if not options.custom_load_fn:
        call.run(restore.match.used, partial(restore.match.check_all_used, is_strict=options.strict))

    # Read and verify. What is verified stays in memory until it is used, if there is room to spare.
    cache_bytes = 0 if state.context.is_offloaded_to_disk else host_headroom() // 4 // ranks_on_this_node()
    call.run(lambda: restore.read(cache_bytes))

    # Commit. Nothing has changed on any rank until here.
    state.runtime.weights_will_change()
    call.run(restore.apply)
    state.context.last_folders = [(directory / tag).absolute()]
    return str(checkpoint.path), restore.client_state


def _may_run_code() -> bool:
    """This variable is torch's own way to say that pickles are trusted."""
    return os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def _hints(state: TrainState, tensors: ShardedStateDict) -> Hints:
    return Hints(
        groups=tensors.group_members() or None,
        tensor_rank=state.mesh["tp"].rank,
        tensor_degree=state.mesh["tp"].size,
        tp_shards={info.name: info.tp_shard for info in tensors.infos if info.tp_shard},
        names=frozenset(info.name for info in tensors.infos),
        tied_layers=getattr(state.module, "tied_layer_keys", {}),
    )


def _find_tag(call: CollectiveCall, directory: Path, tag: str | None, pointers: list[str]) -> str | None:
    """The first rank's tag. After a crash some nodes' `latest` may be older, but no tag in one is incomplete."""
    chosen = call.run(
        lambda: latest.read(directory, *pointers) if tag is None else tag,
        lambda tags: [next((tag for tag in tags if tag is not None), None)] * len(tags),
    )
    return call.run(lambda: previous.resolve(directory, chosen, is_asked_for=tag is not None), lambda tags: tags)


def _open_together(call: CollectiveCall, directory: Path, tag: str, trust: bool, hints: Hints) -> Checkpoint:
    """Open the save that some rank sees committed, and that all hold at least as staged."""
    path = directory / tag
    found: dict[str, Checkpoint] = {}

    def look() -> dict[str, Any]:
        staged = folder.staged_saves(path)
        if sources.holds_checkpoint(path) or not staged:
            checkpoint = sources.open_tag(directory, tag, trust, hints)
            found[checkpoint.save_id] = checkpoint
        return {"path": str(path), "committed": list(found), "staged": staged}

    save_id = call.run(look, _choose_save)
    return run_locally(call.run, lambda: found.get(save_id) or manifest.read(folder.staged_path(path, save_id)))


def _choose_save(views: list[dict[str, Any]]) -> list[str]:
    committed = {save: rank for rank, view in enumerate(views) for save in view["committed"]}
    for save in committed:
        if all(save in view["committed"] + view["staged"] for view in views):
            return [save] * len(views)
    if not committed:
        raise CheckpointError(
            f"{views[0]['path']}/{manifest.NAME} is missing: the save did not finish. Use another tag."
        )
    save, holder = next(iter(committed.items()))
    other = next(rank for rank, view in enumerate(views) if save not in view["committed"] + view["staged"])
    raise CheckpointError(
        f"{views[holder]['path']}/{manifest.NAME} on rank {holder} and {views[other]['path']}/{manifest.NAME} on rank "
        f"{other} are from different saves. Give every node the files of one save."
    )
