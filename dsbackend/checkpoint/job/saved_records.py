"""Finding, among the records that the ranks of the saving job wrote, those that are meant for this rank."""

from collections.abc import Set
from typing import Any

from dsbackend.checkpoint.format import records
from dsbackend.checkpoint.format.contents import Checkpoint, File
from dsbackend.checkpoint.job.state import TrainState


class SavedRecords:
    def __init__(self, checkpoint: Checkpoint, state: TrainState, trust: bool) -> None:
        self._checkpoint = checkpoint
        self._trust = trust
        saved = checkpoint.job.get("ranks", {})
        self._has_same_ranks = all(saved.get(key) == state.layout[key] for key in ("world_size", "tensor", "pipeline"))
        rank = state.mesh.world.rank
        self._preferred_ranks = [rank, state.mesh.data.global_ranks[0]] if self._has_same_ranks else []
        self.own = self.named(f"rank-{rank}") if self._has_same_ranks else {}

    def named(self, name: str) -> dict[str, Any]:
        return records.unpack(self._checkpoint, name, trust=self._trust)

    def of_kind(self, kind: str) -> dict[str, Any]:
        """This rank's record of a kind if there is one, else the first whose file this rank can see."""
        available = self._checkpoint.records
        for name in (self.own.get(kind), *(f"{kind}-{rank}" for rank in self._preferred_ranks)):
            if name in available:
                return self.named(name)
        for name in sorted((name for name in available if name.startswith(f"{kind}-")), key=lambda n: (len(n), n)):
            source = available[name].data.pieces[0].source
            if not isinstance(source, File) or source.path.is_file():
                return self.named(name)
        return self.named(f"{kind}-0")

    def job(self, extra_state_names: Set[str], buffer_names: Set[str]) -> dict[str, Any]:
        """The job record. On another layout this rank's layers were on other ranks, so their records are searched."""
        job = self.of_kind("job")
        extra_state = job.setdefault("extra_state", {})
        buffers = job.setdefault("buffers", {})
        for name in self._checkpoint.records:
            is_missing = extra_state_names - extra_state.keys() or buffer_names - buffers.keys()
            if name.startswith("job-") and is_missing and not self._has_same_ranks:
                other = self.named(name)
                extra_state.update(other["extra_state"] | extra_state)
                buffers.update(other.get("buffers", {}) | buffers)
        return job
