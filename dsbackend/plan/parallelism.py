"""The degrees of a layout."""

from dataclasses import dataclass
from functools import cached_property

from dsbackend.errors import ConfigError
from dsbackend.sharding.dims import DATA, ParallelDims


@dataclass(frozen=True)
class Degrees:
    gpus: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    sequence: int = 1

    def __post_init__(self) -> None:
        if self.gpus % (self.tensor * self.pipeline * self.sequence):
            raise ConfigError(
                f"--tp {self.tensor} x --pp {self.pipeline} x --sp {self.sequence} does not divide --gpus {self.gpus}."
            )
        if (num_ranks := self.gpus // self.pipeline) % self.expert:
            raise ConfigError(f"--ep {self.expert} does not divide the {num_ranks} ranks that hold each layer.")

    @cached_property
    def dims(self) -> ParallelDims:
        return ParallelDims.of(self.gpus, pp=self.pipeline, ulysses=self.sequence, tp=self.tensor)

    @cached_property
    def data(self) -> int:
        """The ranks over which ZeRO shards. They include the sequence-parallel ones."""
        return self.dims.size(DATA)

    @cached_property
    def replicas(self) -> int:
        return self.dims.size("dp")
