"""The load that the ranks of a job do together: finding the save that all of them hold, and reading from it."""

from pathlib import Path
from typing import Any

import torch

from dsbackend.checkpoint import sources
from dsbackend.checkpoint.deepspeed_format.hints import Hints
from dsbackend.checkpoint.format import boxes, dtypes, folder, manifest, previous
from dsbackend.checkpoint.format.contents import Array, Checkpoint, File
from dsbackend.checkpoint.format.reader import Reader, check_member, locate
from dsbackend.checkpoint.format.tensors import Staging, as_numpy
from dsbackend.distributed.control import Peers
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box


def find_tag(peers: Peers, directory: Path, tag: str | None, pointers: list[str]) -> str | None:
    """The first rank's tag. After a crash some nodes' `latest` may be older, but no tag in one is incomplete."""
    chosen = peers.agree(
        lambda: folder.read_latest(directory, *pointers) if tag is None else tag,
        lambda tags: [next((tag for tag in tags if tag is not None), None)] * len(tags),
    )
    return peers.agree(lambda: previous.resolve(directory, chosen, is_asked_for=tag is not None), lambda tags: tags)


def open_together(peers: Peers, directory: Path, tag: str, trust: bool, hints: Hints) -> Checkpoint:
    """Open the save that some rank sees committed, and that all hold at least as staged."""
    path = directory / tag
    found: dict[str, Checkpoint] = {}

    def look() -> dict[str, Any]:
        staged = folder.staged_saves(path)
        if sources.holds_checkpoint(path) or not staged:
            checkpoint = sources.open_tag(directory, tag, trust, hints)
            found[checkpoint.save_id] = checkpoint
        return {"path": str(path), "committed": list(found), "staged": staged}

    save_id = peers.agree(look, _choose_save)

    def read_staged() -> None:
        if save_id not in found:
            found[save_id] = manifest.read(folder.staged_path(path, save_id))

    peers.agree(read_staged)
    return found[save_id]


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


class Loader:
    """First `check` everything that will be read, so that a bad file is found before any state has changed."""

    def __init__(self, checkpoint: Checkpoint, data_rank: int, data_size: int) -> None:
        self._reader, self._staging = Reader(check_members=False), Staging()
        # DeepSpeed's checksums cover whole storages, and every rank reads from most. So each checks a share of them.
        self._own_members = [] if checkpoint.format == manifest.FORMAT else checkpoint.files()[data_rank::data_size]

    def check(self, wanted: list[tuple[Array, Box, str]], cache_bytes: int) -> None:
        """Up to `cache_bytes` of what is checked stay in host memory, and only the rest is read again."""
        pieces = {
            id(piece): (array, piece, what) for array, box, what in wanted for piece, _ in locate(array, box, what)
        }
        self._reader.check_files(piece.source for _, piece, _ in pieces.values() if isinstance(piece.source, File))
        for file in self._own_members:
            check_member(file)
        self._reader.check_pieces([entry for entry in pieces.values() if entry[1].checksum], cache_bytes)

    def close(self) -> None:
        self._reader.close()

    def read_into(self, target: torch.Tensor, array: Array, box: Box, what: str) -> None:
        target = target.detach()
        if target.is_cpu and target.dtype == getattr(torch, array.dtype):
            self._reader.read(array, what, box, as_numpy(target))
            return
        for part in boxes.cut(box, dtypes.itemsize(array.dtype)):
            staged = self._staging.take(part.sizes, getattr(torch, array.dtype), pinned=target.is_cuda)
            self._reader.read(array, what, part, as_numpy(staged))
            target[part.slices(box)].copy_(staged)
