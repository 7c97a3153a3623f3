"""The save that the ranks of a job do together: who writes what, and the commit.

Nothing here depends on how the storage is shared. Each rank looks which shards it can see; of those that see the same
folder, the first is its keeper. Every folder gets one copy of what is replicated, and a manifest from its keeper.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest as digest

from dsbackend.checkpoint import dtypes, files, folder, manifest
from dsbackend.checkpoint.contents import BUFFER, Checkpoint
from dsbackend.checkpoint.live import TensorState, View
from dsbackend.checkpoint.records import Packed
from dsbackend.checkpoint.shards import ShardWriter, Slot, slots_of
from dsbackend.checkpoint.tensors import Snapshot, Staging, copy_to_host
from dsbackend.distributed.control import Decide, Peers
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.sharding.layout import Box

T = TypeVar("T")
Values = Iterable[tuple[Slot, np.ndarray]]


class Share(NamedTuple):
    """This rank's place among the ranks that have the same thing and see the same folder."""

    position: int
    size: int
    first_rank: int


class Save:
    """Every rank calls `begin`, `share_out` and `write`, in that order."""

    def __init__(self, peers: Peers, directory: Path, save_latest: bool) -> None:
        self._peers, self._directory, self._save_latest = peers, directory, save_latest
        self.tag = self._id = ""
        self._keeper = 0
        self._slots: dict[Slot, list[Slot]] = defaultdict(list)  # Of each box that this rank holds, its own pieces.
        self._dtypes: dict[Slot, str] = {}

    @property
    def folder(self) -> Path:
        return self._directory / self.tag

    def begin(self, tag: str, tag_validation: str) -> None:
        def choose(tags: list[str]) -> list[Any]:
            if other := next((rank for rank, tag in enumerate(tags) if tag != tags[0]), None):
                problem = f"Rank 0 saves under the tag {tags[0]!r}, but rank {other} under {tags[other]!r}."
                if tag_validation == "fail":
                    raise CheckpointError(f"{problem} Give every rank the same tag.")
                if tag_validation == "warn":
                    logger.warning(f"{problem} All will use rank 0's.")
            folder.check_tag(tags[0])
            return [(tags[0], folder.new_save_id())] * len(tags)

        self.tag, self._id = self._peers.agree(lambda: tag, choose)
        self._together(self._create_shard)

    def share_out(self, outline: list[TensorState], others: dict[str, bytes]) -> dict[str, Share]:
        """Decide which pieces this rank writes, and find the ranks that have the same bytes for each of `others`.

        Ranks that hold the same boxes share their pieces out evenly. Buffers may differ between such ranks, so there
        the first writes all; the result has its share under BUFFER.
        """
        held: dict[Hashable, list[tuple[Slot, str]]] = defaultdict(list, {BUFFER: []})
        for state in outline:
            for role, view in _views(state):
                key: Hashable = BUFFER if state.info.kind == BUFFER else (role, state.info.spread)
                held[key].append((Slot(state.info.name, role, view.box), dtypes.dtype_name(view.data.dtype, role)))
        contents = {key: repr(boxes).encode() for key, boxes in held.items()} | others
        digests = [digest(repr(key).encode() + content) for key, content in contents.items()]
        self._keeper, rows = self._together(lambda: (self._find_keeper(), digests), _find_shares)
        is_keeper = self._keeper == self._peers.rank
        self._together(lambda: folder.discard_unfinished(self.folder, self._id) if is_keeper else None)
        shares = {key: Share(*row) for key, row in zip(contents, rows, strict=True)}

        for key, boxes in held.items():
            loads = [(0, position) for position in range(1 if key == BUFFER else shares[key].size)]
            for whole, dtype in boxes:
                for slot in slots_of(*whole, dtype):
                    load, position = loads[0]
                    heapq.heapreplace(loads, (load + slot.box.numel, position))
                    if position == shares[key].position:
                        self._slots[whole].append(slot)
                        self._dtypes[slot] = dtype
        return {key: shares[key] for key in (BUFFER, *others)}

    def values(self, buckets: Iterable[list[TensorState]]) -> Values:
        """This rank's pieces on the host, each valid until the next."""
        staging = Staging()
        return ((slot, staging.download(view)) for slot, view in self._own(buckets))

    def snapshot(self, buckets: Iterable[list[TensorState]], memory: Snapshot) -> Values:
        """Copies of this rank's pieces, so that training can go on while they are written."""
        rooms = memory.carve([(slot.box.sizes, dtype) for slot, dtype in self._dtypes.items()])
        room_of = dict(zip(self._dtypes, rooms, strict=True))
        return [(slot, copy_to_host(room_of[slot], view)) for slot, view in self._own(buckets)]

    def write(self, part: Checkpoint, records: dict[str, Packed], values: Values, lists_all: bool) -> None:
        """Write the shard and commit. `part` describes this rank's tensors, with arrays that have no pieces yet.

        A rank reports only the tensors that it writes, unless it `lists_all` to give the manifest the model's order.
        """
        plan = self._together(
            lambda: (self._keeper, self._write_shard(part, records, values, lists_all)), self._combine
        )
        self._together(lambda: self._stage(plan) if plan else None)
        # From here on this save may be the one that counts, so a failure deletes nothing.
        self._peers.agree(lambda: folder.commit(self.folder, self._id) if plan else None)
        self._peers.agree(lambda: self._publish() if plan else None)

    def locally(self, work: Callable[[], T]) -> T:
        """Do work whose result stays on this rank, but whose failure stops all."""
        results = []
        self._together(lambda: results.append(work()))
        return results[0]

    def _together(self, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """A step before the commit. If it fails on any rank, the save's files are deleted."""
        try:
            return self._peers.agree(work, decide)
        except CheckpointError:
            folder.discard(self.folder, self._id)
            raise

    def _shard_path(self, rank: int) -> Path:
        return folder.shard_path(self.folder, rank, self._id)

    def _create_shard(self) -> None:
        files.make_folder(self.folder)
        with files.writing(path := self._shard_path(self._peers.rank)):
            path.write_bytes(b"")

    def _find_keeper(self) -> int:
        if self._shard_path(0).exists():
            return 0
        return min(folder.ranks_in(self.folder, self._id), default=self._peers.rank)

    def _own(self, buckets: Iterable[list[TensorState]]) -> Iterator[tuple[Slot, torch.Tensor]]:
        for states in buckets:
            for state in states:
                for role, view in _views(state):
                    for slot in self._slots.get(Slot(state.info.name, role, view.box), ()):
                        yield slot, view.data.detach()[slot.box.slices(view.box)]

    def _write_shard(self, part: Checkpoint, records: dict[str, Packed], values: Values, lists_all: bool) -> str:
        """Returns a manifest of what this rank has written."""
        writer = ShardWriter(self._shard_path(self._peers.rank), self._id, self._dtypes, records)
        try:
            for slot, array in values:
                part.tensors[slot.name].arrays[slot.role].pieces.append(writer.write(slot, array))
        finally:
            writer.close()
        writer.finish()
        files.sync(self.folder)

        part = replace(part, save_id=self._id, records=writer.records)
        if not lists_all:
            written = {slot.name for slot in self._dtypes}
            tensors = {name: t for name, t in part.tensors.items() if name in written or t.scalars or t.record}
            groups = [
                replace(group, params=[name for name in group.params if name in tensors]) for group in part.groups
            ]
            part = replace(part, job={}, tensors=tensors, groups=[group for group in groups if group.params])
        return manifest.dumps(part).decode()

    @manifest.without_collections()
    def _combine(self, reports: list[tuple[int, str]]) -> list[Any]:
        """For each keeper, the manifests to join: its own ranks' first, so that it lists the copies within reach."""
        whole = manifest.dumps(self._join(text for _, text in reports)).decode()
        nearby = defaultdict(list)
        for keeper, text in reports:
            nearby[keeper].append(text)
        plans = {keeper: [*texts, whole] for keeper, texts in nearby.items()} | {0: [whole]}
        return [plans.get(rank) for rank in range(len(reports))]

    def _join(self, texts: Iterable[str]) -> Checkpoint:
        return manifest.combine([manifest.loads(text.encode(), self.folder / manifest.NAME) for text in texts])

    @manifest.without_collections()
    def _stage(self, plan: list[str]) -> None:
        text = plan[-1].encode()
        if len(plan) > 1:
            whole, local = manifest.loads(text, self.folder / manifest.NAME), self._join(plan)
            tensors = {name: local.tensors[name] for name in whole.tensors}
            text = manifest.dumps(replace(whole, tensors=tensors))
        folder.stage(self.folder, self._id, text)

    def _publish(self) -> None:
        folder.publish(self._directory, self.tag, self._id, self._save_latest)


def _views(state: TensorState) -> Iterator[tuple[str, View]]:
    for role, views in state.arrays.items():
        yield from ((role, view) for view in views)
    for role, tensor in state.whole.items():
        yield role, View(Box.whole(tensor.shape), tensor)


def _find_shares(reports: list[tuple[int, list[str]]]) -> list[Any]:
    sharers: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, (keeper, digests) in enumerate(reports):
        for key in digests:
            sharers[keeper, key][rank] = len(sharers[keeper, key])
    replies = []
    for rank, (keeper, digests) in enumerate(reports):
        sets = [sharers[keeper, key] for key in digests]
        replies.append((keeper, [Share(ranks[rank], len(ranks), next(iter(ranks))) for ranks in sets]))
    return replies
