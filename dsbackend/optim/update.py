"""The interface of an update: a way to apply an optimizer to this rank's shards."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.optim import Optimizer

from dsbackend.device.node import share_of_cores
from dsbackend.device.targets import Tier
from dsbackend.errors import UsageError
from dsbackend.optim.nested import split_name
from dsbackend.optim.shard import OptimizerShard
from dsbackend.optim.state_edits import State
from dsbackend.sharding.layout import Span


def is_step(name: object) -> bool:
    return isinstance(name, str) and split_name(name)[1] == "step"


class Update(ABC):
    """The optimizer's groups keep the model's parameters and the hyperparameters, and its `state` shows the state."""

    makes_own_state: bool  # Whether state appears only as the optimizer makes it, or is allocated from the start.
    is_state_replicated = False  # Whether every rank holds all of the state, although the masters are sharded.

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.shards: list[OptimizerShard] = []
        self.is_offloaded = False

    @property
    def can_cancel_on_device(self) -> bool:
        """Whether `apply` does nothing for a factor of NaN, so that the host need not know of an overflow first."""
        return False

    @abstractmethod
    def add_shards(self, shards: Sequence[OptimizerShard]) -> None:
        """Update these too, from whatever state the optimizer has for them. Call it after any change to the groups."""

    def apply(self, factor: Tensor) -> Iterator[OptimizerShard]:
        """Update with the gradients times `factor`, and yield each shard once its `weights` give the new values."""
        if self.is_offloaded:
            self.reload()
        if on_disk := [shard for shard in self.shards if shard.target.tier is Tier.DISK]:
            on_disk[0].bucket.memory.trim()  # Backward's idle buffers make room for the state that streams through.
        runs_on_host = any(not s.bucket.memory.host_is_device and s.target.tier is not Tier.DEVICE for s in self.shards)
        with share_of_cores() if runs_on_host else nullcontext():
            yield from self._apply(factor)

    @abstractmethod
    def _apply(self, factor: Tensor) -> Iterator[OptimizerShard]: ...

    def count_step(self) -> None:  # noqa: B027
        """Record that the last `apply` was not cancelled."""

    def offload(self, pinned: bool, masters: bool, state: bool) -> None:
        """Move these to the host until `reload` or the next update. Call it also after offloading the weights."""
        self.is_offloaded = True
        for shard in self.shards:
            if masters:
                shard.offload_master(pinned)
            for buffer in shard.state.values() if state else ():
                buffer.offload(pinned)
        self.after_move()

    def reload(self) -> None:
        self.is_offloaded = False
        for shard in self.shards:
            shard.reload()
        self.after_move()

    @abstractmethod
    def after_move(self) -> None:
        """Follow the shards to their new offload targets."""

    def nbytes(self, shard: OptimizerShard) -> int:
        """The size of what moves with the shard: its master, reduced gradient and optimizer state."""
        return shard.nbytes

    def span(self, shard: OptimizerShard, position: int) -> Span:
        """The range of the flattened parameter for which this rank holds optimizer state."""
        return shard.span(position)

    def state_shape(self, shard: OptimizerShard, position: int) -> tuple[int, ...]:
        """The shape of that parameter's elementwise state on this rank. It is flat if the state is sharded."""
        is_unsharded = shard.bucket.sharding.num_shards == 1
        return shard.bucket.layout.shapes[position] if is_unsharded else (self.span(shard, position).numel,)

    @abstractmethod
    def opened_state(self, shard: OptimizerShard, write: bool = False) -> AbstractContextManager[list[State]]:
        """Each parameter's state under torch's names. To write, change the tensors in place, and replace scalars."""

    @abstractmethod
    def load(self, states: Mapping[Tensor, State]) -> None:
        """Replace the state, which is given by parameter. An elementwise tensor may be full or this rank's range."""

    def holder_of(self, name: str) -> Optimizer:
        """The optimizer that keeps the state of this name."""
        return self.optimizer

    def close(self) -> None:
        self.optimizer.state.clear()

    def _own_range(self, shard: OptimizerShard, position: int, name: str, value: Tensor) -> Tensor:
        """Cut a tensor of the parameter's full shape down to this rank's range. Others pass as they are."""
        span = self.span(shard, position)
        full_shape = shard.bucket.layout.shapes[position]
        if value.shape == full_shape:
            return value.reshape(-1)[span.start : span.stop].view(self.state_shape(shard, position))
        if span.numel and shard.bucket.is_sharded and not value.numel():
            raise UsageError(
                f"The optimizer's state {name!r} for a parameter of {shard.bucket.label} was set to an empty tensor. "
                "At ZeRO stage 3 the parameter is partitioned, so make the new value like the old one, as in "
                f"torch.zeros_like(state[{name!r}]), or with the shape {list(full_shape)}."
            )
        return value
