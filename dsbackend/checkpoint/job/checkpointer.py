"""`save_checkpoint`, `load_checkpoint` and `save_16bit_model`: between the engine and `dsbackend.checkpoint`."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from dsbackend.checkpoint import background
from dsbackend.checkpoint.format import files, folder
from dsbackend.checkpoint.format.boxes import MAX_PIECE_BYTES
from dsbackend.checkpoint.format.records import Packed
from dsbackend.checkpoint.format.tensors import Snapshot
from dsbackend.checkpoint.job import loading
from dsbackend.checkpoint.job.capture import Capture
from dsbackend.checkpoint.job.restore import Restore, Wanted
from dsbackend.checkpoint.job.saving import Save, Values
from dsbackend.checkpoint.sources import PathLike
from dsbackend.device.node import ranks_on_this_node
from dsbackend.device.targets import Tier
from dsbackend.distributed.control import Peers
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.offload.headroom import host_headroom


class Checkpointer:
    """Every rank calls each method. Whatever can fail on one rank alone runs inside a step that all agree on."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)
        self._snapshot = Snapshot(engine.runtime.memory)
        self._previous: list[Path] = []  # Where the last checkpoint that was saved or loaded may be, the best first.
        if engine.settings.dsbackend.async_checkpoint and not _is_on_disk(engine):
            self._snapshot.reserve(_share_of_state(engine))

    def save(
        self,
        save_dir: PathLike,
        tag: object,
        client_state: Mapping[str, Any] | None,
        save_latest: bool,
        exclude_frozen_parameters: bool,
    ) -> bool:
        engine = self._engine
        peers = self._meet("save_checkpoint")
        capture = Capture(engine, exclude_frozen_parameters)
        peers.agree(lambda: _check_save_dir(save_dir))
        capture.reduce_gradients()
        peers.agree(lambda: capture.describe(client_state, Path(save_dir)))

        save = Save(peers, Path(save_dir), save_latest, engine.settings.checkpoint.use_node_local_storage)
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        save.begin(tag, engine.settings.checkpoint.tag_validation)
        shares = save.share_out(capture.outline, capture.shareable)
        in_background = engine.settings.dsbackend.async_checkpoint
        if in_background and _is_on_disk(engine):  # It is there because a snapshot of it would not fit.
            capture.warn("State is offloaded to disk, so this checkpoint is streamed now and not in the background.")
            in_background = False
        copy = None
        if in_background:
            copy, obstacle = save.keep_previous(self._previous)
            if obstacle:
                capture.warn(
                    "This checkpoint is written now and not in the background, because the one before it cannot be "
                    f"kept by hard links meanwhile: {obstacle}"
                )
                in_background = False

        def collect() -> tuple[dict[str, Packed], Values]:
            buckets = capture.buckets()
            values = save.snapshot(buckets, self._snapshot) if in_background else save.values(buckets)
            return capture.records(shares), values

        write = partial(save.write, capture.part, *save.locally(collect), lists_all=engine.mesh.data.rank == 0)
        if in_background:
            background.start(write, str(save.folder))
        else:
            write()
        self._previous = [save.folder, copy] if copy else [save.folder]
        return True

    def load(
        self,
        load_dir: PathLike,
        tag: object,
        load_module_strict: bool,
        load_optimizer_states: bool,
        load_lr_scheduler_states: bool,
        load_module_only: bool,
        custom_load_fn: Callable[..., Any] | None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        engine = self._engine
        peers = self._meet("load_checkpoint")
        pointers = [folder.LATEST, folder.LATEST_UNIVERSAL]
        if engine.settings.checkpoint.load_universal:
            pointers.reverse()

        peers.agree(lambda: _check_path(load_dir, "load_dir"))
        found = loading.find_tag(peers, Path(load_dir), None if tag is None else str(tag), pointers)
        if found is None:
            if peers.rank == 0:
                logger.warning(
                    f"Nothing was loaded: {Path(load_dir, pointers[0])} does not exist, and no tag was given."
                )
            return None, None
        wanted = Wanted(
            is_strict=load_module_strict and not custom_load_fn,
            progress=not load_module_only,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            custom_load_fn=custom_load_fn,
        )
        restore = Restore(engine, wanted)
        checkpoint = loading.open_together(peers, Path(load_dir), found, restore.trust, restore.hints())
        peers.agree(lambda: restore.match(checkpoint), restore.check_all_used)
        # What is checked stays in memory until it is used, if there is room to spare.
        cache_bytes = 0 if _is_on_disk(engine) else host_headroom() // 4 // ranks_on_this_node()
        peers.agree(lambda: restore.check(cache_bytes))
        engine.runtime.weights_will_change()
        peers.agree(restore.apply)
        self._previous = [Path(load_dir, found).absolute()]
        return str(checkpoint.path), restore.client_state

    def save_16bit_model(self, save_dir: PathLike, save_filename: str, exclude_frozen_parameters: bool) -> bool:
        engine = self._engine
        peers = self._meet("save_16bit_model")
        peers.agree(lambda: _check_save_dir(save_dir))  # Gathering would give a lone caller a less helpful error.
        path = Path(save_dir, save_filename)
        state_dict = engine._consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        peers.agree(lambda: _write_state_dict(state_dict, path) if peers.rank == 0 else None)
        return True

    def close(self) -> None:
        self._snapshot.release()
        background.wait()

    def _meet(self, operation: str) -> Peers:
        background.wait()
        self._engine.runtime.check_open()
        return Peers(self._engine.mesh.world.host, operation)


def _is_on_disk(engine: Any) -> bool:
    shards = engine.sharded_optimizer.shards if engine.sharded_optimizer else []
    places = [bucket.weights.target for bucket in engine.runtime.buckets] + [shard.target for shard in shards]
    return any(place.tier is Tier.DISK for place in places)


def _share_of_state(engine: Any) -> int:
    """About how many bytes this rank writes. Replicas share whole pieces out, so one may get a little more."""
    nbytes = 0
    for bucket in engine.runtime.buckets:
        replicas = bucket.sharding.replicas.size if bucket.sharding.replicas else 1
        nbytes += bucket.weights.numel * bucket.dtype.itemsize // replicas
        if shard := engine.sharded_optimizer and engine.sharded_optimizer.shard_of(bucket):
            state = shard.nbytes - shard.numel * shard.gradient.shard_dtype.itemsize
            nbytes += state if bucket.sharding.splits_state else state // replicas
    return nbytes + min(nbytes, 2 * MAX_PIECE_BYTES)


def _check_save_dir(path: PathLike) -> None:
    _check_path(path, "save_dir")
    if not str(path).strip():
        raise CheckpointError(f'save_dir is {path!r}, which names no folder. For the working directory, give ".".')


def _check_path(path: PathLike, name: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"{name} must be the path of a directory, but it is {path!r}.")
    if "://" in str(path):
        raise CheckpointError(
            f"{name} is {path}, but checkpoints need a file system that can rename and rewrite files. Use a local or "
            "network folder, and copy finished checkpoints to and from object storage."
        )


def _write_state_dict(state_dict: dict[str, Any], path: Path) -> None:
    files.make_folder(path.parent)
    with files.replacing(path) as temporary:
        if path.suffix != ".safetensors":
            with temporary.open("wb") as stream:
                torch.save(state_dict, stream)
            return
        tensors, seen = {}, set()
        for name, value in state_dict.items():
            if isinstance(value, torch.Tensor):  # The format has no ties, so each further name gets a copy.
                tensors[name] = value.contiguous().clone() if value.data_ptr() in seen else value.contiguous()
                seen.add(value.data_ptr())
        safetensors.torch.save_file(tensors, temporary, {"format": "pt"})
