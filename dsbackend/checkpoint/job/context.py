"""What an engine keeps between one save or load and the next."""

from collections.abc import Callable
from pathlib import Path

from dsbackend._torch_private import is_in_function_transform
from dsbackend.checkpoint import background
from dsbackend.checkpoint.format.boxes import MAX_PIECE_BYTES
from dsbackend.checkpoint.job.rng import RngStates
from dsbackend.checkpoint.job.sharded_state import has_implied_weights
from dsbackend.checkpoint.job.staging import SnapshotMemory
from dsbackend.device.targets import Tier
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.runtime import Runtime


class CheckpointContext:
    """The engine calls `before_training` before each training forward and update, and `after_update` after each."""

    def __init__(self, runtime: Runtime, optimizer: ShardedOptimizer | None, saves_in_background: bool) -> None:
        self._runtime = runtime
        self._optimizer = optimizer
        self.rng = RngStates(runtime.mesh.device)
        self.snapshot = SnapshotMemory(runtime.memory)
        self.last_folders: list[Path] = []  # Where the last checkpoint that was saved or loaded may be, best first.
        self.last_shard: Path | None = None  # The last that this rank wrote.
        self.directories: set[Path] = set()  # Those that hold the tags which were saved with `keep_checkpoints`.
        self.deferred: list[Callable[[], None]] = []  # What a load leaves until user code has restored its own state.
        if saves_in_background and not self.is_offloaded_to_disk:
            self.snapshot.reserve(self._bytes_to_write())  # Otherwise the allocation would stall the first save.

    @property
    def is_offloaded_to_disk(self) -> bool:
        shards = self._optimizer.shards if self._optimizer else []
        targets = [bucket.weights.target for bucket in self._runtime.buckets] + [shard.target for shard in shards]
        return any(target.tier is Tier.DISK for target in targets)

    def before_training(self) -> None:
        if is_in_function_transform():
            return  # Under `torch.func` a generator's state is a wrapper with no storage. The update calls this too.
        self.rng.before_training()
        while self.deferred:
            self.deferred.pop(0)()

    def after_update(self) -> None:
        self.rng.after_update()

    def close(self) -> None:
        self.snapshot.release()
        background.wait()

    def _bytes_to_write(self) -> int:
        """An estimate for this rank. Replicas divide their data by whole pieces, so one may get a little more."""
        nbytes = 0
        for bucket in self._runtime.buckets:
            replicas = bucket.sharding.replicas.size if bucket.sharding.replicas else 1
            copies = bucket.sharding.num_copies
            shard = self._optimizer.shard_of(bucket) if self._optimizer else None
            if not (shard and has_implied_weights(shard)):
                nbytes += bucket.weights.numel * bucket.dtype.itemsize // (replicas * copies)
            if shard:
                state = shard.nbytes - shard.numel * shard.gradient.shard_dtype.itemsize
                nbytes += state // (copies if bucket.sharding.splits_state else replicas)
        return nbytes + min(nbytes, 2 * MAX_PIECE_BYTES)
