"""The steps by which the ranks of a job commit one save together, or leave nothing of it.

Note [Coordinators]: the ranks may share one file system, or each node may have its own disk. So each rank creates an
empty probe and looks whose probes it can see. Of the ranks that see the same folder, the first is its coordinator.
Each folder gets one copy of what is replicated, and its coordinator takes the steps that `format/folder.py` lists.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dsbackend.checkpoint.format import folder, latest, manifest, previous, pruning, storage
from dsbackend.checkpoint.format.contents import Checkpoint
from dsbackend.distributed.control import CollectiveCall, Decide
from dsbackend.errors import CheckpointError

T = TypeVar("T")


class Transaction:
    """Every rank calls `begin`, writes its shard, and calls `commit`."""

    def __init__(self, call: CollectiveCall, directory: Path, tag: str, save_id: str) -> None:
        self._call = call
        self._given_directory = directory
        self._directory = directory.absolute()  # User code may change the working directory during a background save.
        self._tag = tag
        self._is_claimed = False
        self._commit_number = 0
        self.save_id = save_id
        self.folder = self._directory / tag
        self.shard_path = folder.shard_path(self.folder, call.rank, save_id)
        self._probe_path = folder.probe_path(self.folder, call.rank, save_id)
        self.coordinator = 0

    def begin(self, paths_may_differ: bool) -> None:
        """With `paths_may_differ`, ranks on different disks may have their own names for the directory."""

        def check(reports: list[tuple[int, str, str]]) -> list[int]:
            if not paths_may_differ:
                _check_same_directory(reports)
            return [coordinator for coordinator, _, _ in reports]

        self.run(lambda: folder.claim(self.folder, self.save_id))
        self._is_claimed = True
        self.run(lambda: storage.touch(self._probe_path))
        names = str(self._given_directory), str(self._directory)
        self.coordinator = self.run(lambda: (self._find_coordinator(), *names), check)
        storage.delete([self._probe_path])
        self.run(self._on_coordinator(lambda: folder.discard_unfinished(self.folder, self.save_id)))

    def keep_previous(self, candidates: list[Path]) -> tuple[Path | None, str | None]:
        """Let the checkpoint before this one outlive its deletion.

        Returns the coordinator's copy of it, and what has kept any coordinator from making one.
        """

        def link() -> tuple[str | None, str | None]:
            try:
                copy = self._on_coordinator(lambda: previous.keep(candidates, self._directory, self._tag))()
            except OSError as error:
                return None, str(error)
            return str(copy) if copy else None, None

        def tell_all(reports: list[Any]) -> list[Any]:
            obstacle = next((obstacle for _, obstacle in reports if obstacle), None)
            return [(copy, obstacle) for copy, _ in reports]

        copy, obstacle = self.run(link, tell_all)
        return Path(copy) if copy else None, obstacle

    def commit(self, write_shard: Callable[[], Checkpoint], save_latest: bool, keep: int | None) -> None:
        """`write_shard` writes this rank's file, and returns a description of what is in it.

        With `keep`, that many checkpoints stay in the directory.
        """

        def commit() -> None:
            self._commit_number = folder.commit(self.folder, self.save_id)

        def publish() -> None:
            latest.publish(self._directory, self._tag if save_latest else None)
            folder.delete_replaced(self.folder, self.save_id, self._commit_number)
            previous.drop(self.folder)

        manifests = self.run(lambda: (self.coordinator, manifest.dumps(write_shard()).decode()), self._deal_manifests)
        self.run(self._on_coordinator(lambda: self._stage(manifests)))
        # From here on this save may be the one that counts, so a failure deletes nothing.
        self._call.run(lambda: self._explaining_revocation(self._on_coordinator(commit)))
        self._call.run(self._on_coordinator(publish))
        if keep:
            self._call.run(self._on_coordinator(lambda: pruning.prune(self._directory, self._tag, keep)))

    def run(self, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """Like `CollectiveCall.run`, but if it fails on any rank, the save's files are deleted."""
        try:
            return self._call.run(lambda: self._explaining_revocation(work), decide)
        except CheckpointError:
            folder.discard(self.folder, self.save_id)
            raise

    def _on_coordinator(self, work: Callable[[], T]) -> Callable[[], T | None]:
        return work if self.coordinator == self._call.rank else lambda: None

    def _explaining_revocation(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except (CheckpointError, OSError) as error:
            if isinstance(error, folder.RevokedError) or self._is_known_to_be_revoked():
                raise CheckpointError(
                    f"The files of this save were deleted from {self.folder} while it was under way. Another job that "
                    "saves to this tag does that, and its checkpoint stays. End one job, or give each its own folder."
                ) from error
            raise

    def _is_known_to_be_revoked(self) -> bool:
        with suppress(CheckpointError, OSError):  # Storage that is down must not hide the first error.
            return self._is_claimed and folder.is_revoked(self.folder, self.save_id)
        return False

    def _find_coordinator(self) -> int:
        if folder.probe_path(self.folder, 0, self.save_id).exists():
            return 0
        ranks = folder.ranks_in(self.folder, self.save_id)
        if self._call.rank not in ranks or folder.is_revoked(self.folder, self.save_id):
            raise CheckpointError(f"{self._probe_path} was deleted during the save.")
        return min(ranks)

    @manifest.without_collections()
    def _deal_manifests(self, reports: list[tuple[int, str]]) -> list[Any]:
        """For each coordinator, the manifests to join. Its own ranks' come first, so that it lists nearby copies."""
        full = manifest.dumps(self._join(text for _, text in reports)).decode()
        nearby = defaultdict(list)
        for coordinator, text in reports:
            nearby[coordinator].append(text)
        dealt = {coordinator: [*texts, full] for coordinator, texts in nearby.items()} | {0: [full]}
        return [dealt.get(rank) for rank in range(len(reports))]

    def _join(self, texts: Iterable[str]) -> Checkpoint:
        return manifest.combine([manifest.loads(text.encode(), self.folder / manifest.NAME) for text in texts])

    @manifest.without_collections()
    def _stage(self, manifests: list[str]) -> None:
        text = manifests[-1].encode()
        if len(manifests) > 1:
            full = manifest.loads(text, self.folder / manifest.NAME)
            nearby = self._join(manifests)
            text = manifest.dumps(replace(full, tensors={name: nearby.tensors[name] for name in full.tensors}))
        folder.stage(self.folder, self.save_id, text)


def _check_same_directory(reports: list[tuple[int, str, str]]) -> None:
    """Ranks that do not see rank 0's folder must be on other disks, and so have the same name for theirs.

    Nodes may have different working directories, so either the given or the absolute names may agree.
    """
    _, first_given, first = reports[0]
    for rank, (coordinator, given, absolute) in enumerate(reports):
        if coordinator and given != first_given and absolute != first:
            raise CheckpointError(
                f"Rank 0 saves to {first}, but rank {rank} to {absolute}, so neither folder would "
                "hold a whole checkpoint. Give every rank the same folder. For node-local disks whose paths "
                'differ, set "checkpoint": {"use_node_local_storage": true}.'
            )
