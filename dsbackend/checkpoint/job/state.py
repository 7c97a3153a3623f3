"""What the engine hands to `saving.save` and `loading.load`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from dsbackend.checkpoint import background
from dsbackend.checkpoint.job.context import CheckpointContext
from dsbackend.checkpoint.job.sharded_state import ShardedStateDict
from dsbackend.config import Config
from dsbackend.distributed.control import CollectiveCall
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import CheckpointError
from dsbackend.log import logger
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.runtime import Runtime

T = TypeVar("T")


@dataclass(frozen=True)
class TrainState:
    """One rank's part of everything that a resume needs. A load changes the members in place."""

    config: Config
    module: nn.Module
    runtime: Runtime
    optimizer: ShardedOptimizer | None
    scheduler: Any  # User code may pass any object that has a `step`.
    accumulation: Accumulation
    train_batch_size: int
    counters: dict[str, int]  # `contents.COUNTERS`, and any more that this kind of engine keeps.
    context: CheckpointContext  # It has the random number generators.

    @property
    def mesh(self) -> Mesh:
        return self.runtime.mesh

    @property
    def layout(self) -> dict[str, int]:
        """As the manifest records it."""
        return {
            "world_size": self.mesh.world.size,
            "zero_stage": self.config.zero_optimization.stage,
            "tensor": self.mesh["tp"].size,
            "pipeline": self.mesh["pp"].size,
        }

    @property
    def num_micro_batches(self) -> int:
        """How many this rank has trained on. `micro_steps` may be fewer, since not all callers step after each."""
        samples_in_each = self.train_batch_size // self.accumulation.steps
        return self.counters["global_samples"] // samples_in_each + self.accumulation.position

    @property
    def user_optimizer(self) -> Optimizer:
        """The one that user code or the config made, which `optimizer` wraps."""
        assert self.optimizer is not None
        return self.optimizer.optimizer

    def sharded_state_dict(self) -> ShardedStateDict:
        return ShardedStateDict(self.module, self.runtime, self.optimizer)

    def begin_call(self, name: str) -> CollectiveCall:
        """Start one of the engine's methods that all ranks call, once any background save has ended."""
        background.wait()
        self.runtime.check_open()
        return CollectiveCall(self.mesh.world, name, CheckpointError)

    def warn(self, message: str) -> None:
        """Log on the first rank only."""
        if self.mesh.world.rank == 0:
            logger.warning(message)


def run_locally(run: Callable[[Callable[[], None]], object], work: Callable[[], T]) -> T:
    """Run a step of a `CollectiveCall` whose result stays on this rank, but whose failure stops all."""
    results = []
    run(lambda: results.append(work()))
    return results[0]
