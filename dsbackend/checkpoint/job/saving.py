"""The save that the ranks of a job do together: who writes what, and the commit.

Nothing here depends on how the storage is shared. Each rank looks which shards it can see; of those that see the same
folder, the first is its coordinator. Every folder gets one copy of what is replicated, and a manifest from that rank.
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

from dsbackend.checkpoint.format import dtypes, files, folder, manifest, previous
from dsbackend.checkpoint.format.contents import BUFFER, Checkpoint
from dsbackend.checkpoint.format.records import Packed
from dsbackend.checkpoint.format.shards import ShardWriter, Slot, slots_of
from dsbackend.checkpoint.format.tensors import Snapshot, Staging, copy_to_host
from dsbackend.checkpoint.job.live import TensorState, View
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

    def __init__(self, peers: Peers, directory: Path, save_latest: bool, paths_may_differ: bool) -> None:
        """With `paths_may_differ`, ranks on different disks may have their own names for the directory."""
        self._peers, self._save_latest, self._paths_may_differ = peers, save_latest, paths_may_differ
        self._directory = directory.absolute()  # The program may change its working directory meanwhile.
        self._names = str(directory), str(self._directory)  # Nodes may have different working directories.
        self.tag = self._id = ""
        self._coordinator = 0
        self._is_claimed = False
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
        self._together(lambda: folder.claim(self.folder, self._id))
        self._is_claimed = True
        self._together(self._create_shard)
        self._coordinator = self._together(lambda: (self._find_coordinator(), *self._names), self._check_names)
        is_coordinator = self._coordinator == self._peers.rank
        self._together(lambda: folder.discard_unfinished(self.folder, self._id) if is_coordinator else None)

    def keep_previous(self, candidates: list[Path]) -> tuple[Path | None, str | None]:
        """Let the checkpoint before this one outlive its deletion. Returns this folder's copy, and any obstacle."""

        def link() -> tuple[str | None, str | None]:
            try:
                copy = previous.keep(candidates, self._directory, self.tag) if is_coordinator else None
            except OSError as error:
                return None, str(error)
            return str(copy) if copy else None, None

        def spread(reports: list[Any]) -> list[Any]:
            obstacle = next((obstacle for _, obstacle in reports if obstacle), None)
            return [(copy, obstacle) for copy, _ in reports]

        is_coordinator = self._coordinator == self._peers.rank
        copy, obstacle = self._together(link, spread)
        return Path(copy) if copy else None, obstacle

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
        rows = self._together(lambda: (self._coordinator, digests), _find_shares)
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
            lambda: (self._coordinator, self._write_shard(part, records, values, lists_all)), self._combine
        )
        self._together(lambda: self._stage(plan) if plan else None)
        # From here on this save may be the one that counts, so a failure deletes nothing.
        self._peers.agree(lambda: self._attempt(lambda: folder.commit(self.folder, self._id) if plan else None))
        self._peers.agree(lambda: self._publish() if plan else None)

    def locally(self, work: Callable[[], T]) -> T:
        """Do work whose result stays on this rank, but whose failure stops all."""
        results = []
        self._together(lambda: results.append(work()))
        return results[0]

    def _together(self, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """A step before the commit. If it fails on any rank, the save's files are deleted."""
        try:
            return self._peers.agree(lambda: self._attempt(work), decide)
        except CheckpointError:
            folder.discard(self.folder, self._id)
            raise

    def _attempt(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except (CheckpointError, OSError) as error:
            if self._is_claimed and folder.is_revoked(self.folder, self._id):
                raise CheckpointError(
                    f"The files of this save were deleted from {self.folder} while it was under way. Another job that "
                    "saves to this tag does that, and its checkpoint stays. End one job, or give each its own folder."
                ) from error
            raise

    def _check_names(self, reports: list[tuple[int, str, str]]) -> list[int]:
        """Ranks that do not share rank 0's folder must be on other disks, and so have the same name for theirs."""
        _, first_given, first = reports[0]
        for rank, (coordinator, given, absolute) in enumerate(reports):
            if coordinator and given != first_given and absolute != first and not self._paths_may_differ:
                raise CheckpointError(
                    f"Rank 0 saves to {first}, but rank {rank} to {absolute}, so neither folder would "
                    "hold a whole checkpoint. Give every rank the same folder. For node-local disks whose paths "
                    'differ, set "checkpoint": {"use_node_local_storage": true}.'
                )
        return [coordinator for coordinator, _, _ in reports]

    def _shard_path(self, rank: int) -> Path:
        return folder.shard_path(self.folder, rank, self._id)

    def _create_shard(self) -> None:
        with files.writing(path := self._shard_path(self._peers.rank)):
            path.write_bytes(b"")

    def _find_coordinator(self) -> int:
        if self._shard_path(0).exists():
            return 0
        ranks = folder.ranks_in(self.folder, self._id)
        if self._peers.rank not in ranks or folder.is_revoked(self.folder, self._id):
            raise CheckpointError(f"{self._shard_path(self._peers.rank)} was deleted during the save.")
        return min(ranks)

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
        """For each coordinator, the manifests to join: its own ranks' first, so that it lists the nearby copies."""
        whole = manifest.dumps(self._join(text for _, text in reports)).decode()
        nearby = defaultdict(list)
        for coordinator, text in reports:
            nearby[coordinator].append(text)
        plans = {coordinator: [*texts, whole] for coordinator, texts in nearby.items()} | {0: [whole]}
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
        previous.drop(self.folder)


def _views(state: TensorState) -> Iterator[tuple[str, View]]:
    for role, views in state.arrays.items():
        yield from ((role, view) for view in views)
    for role, tensor in state.whole.items():
        yield role, View(Box.whole(tensor.shape), tensor)


def _find_shares(reports: list[tuple[int, list[str]]]) -> list[Any]:
    sharers: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, (coordinator, digests) in enumerate(reports):
        for key in digests:
            sharers[coordinator, key][rank] = len(sharers[coordinator, key])
    replies = []
    for rank, (coordinator, digests) in enumerate(reports):
        sets = [sharers[coordinator, key] for key in digests]
        replies.append([Share(ranks[rank], len(ranks), next(iter(ranks))) for ranks in sets])
    return replies
