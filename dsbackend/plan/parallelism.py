"""The part of a model that one rank holds under tensor, pipeline and expert parallelism."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import nn

from dsbackend.errors import ConfigError
from dsbackend.plan.tensor_parallel import Cut
from dsbackend.sharding.dims import DATA, ParallelDims
from dsbackend.sharding.spec import Owned, ShardingSpec, set_spec
from dsbackend.zero.experts import expert_axis
from dsbackend.zero.units import Block, find_blocks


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

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims.of(self.gpus, pp=self.pipeline, ulysses=self.sequence, tp=self.tensor)

    @property
    def data(self) -> int:
        """The ranks over which ZeRO shards. They include the sequence-parallel ones."""
        return self.dims.size(DATA)

    @property
    def replicas(self) -> int:
        return self.dims.size("dp")


def is_layer(block: Block) -> bool:
    """Whether it is one of the repeated blocks, and not the root, an embedding or a head."""
    return block.module is not None and any(True for _ in block.module.children())


def is_expert(name: str) -> bool:
    return "experts" in name.split(".")


def blocks_of_one_rank(
    model: nn.Module, degrees: Degrees, cuts: Mapping[nn.Parameter, Cut] | None = None
) -> list[Block]:
    """The blocks of the fullest pipeline stage, with new meta parameters of the shapes that a rank has."""
    cuts = cuts or {}
    names = {param: name for name, param in model.named_parameters()}
    if degrees.expert > 1 and not any(map(is_expert, names.values())):
        raise ConfigError(f"--ep is {degrees.expert}, but this model has no experts. Leave --ep out.")
    root, *others = [
        Block(block.name, block.module, [_local(p, names[p], cuts.get(p, Cut()), degrees) for p in block.params])
        for block in find_blocks(model)
    ]
    if degrees.pipeline > max(len(others), 1):
        raise ConfigError(f"--pp is {degrees.pipeline}, but this model has only {len(others)} layers to share out.")
    sizes = [_numel([block]) for block in others]
    ends = [sum(sizes) * stage / degrees.pipeline for stage in range(1, degrees.pipeline)]
    stages: list[list[Block]] = [[] for _ in range(degrees.pipeline)]
    for block, size, end in zip(others, sizes, accumulate(sizes), strict=True):
        stages[bisect(ends, end - size / 2)].append(block)
    return [root, *max(stages, key=_numel)]  # Tied embeddings lie in the root, and on the first and last stage.


def _local(param: nn.Parameter, name: str, cut: Cut, degrees: Degrees) -> nn.Parameter:
    """Only the number of elements matters, so it does not matter along which dimension the real cut is."""
    parts = degrees.expert if is_expert(name) and degrees.expert > 1 else cut.parts
    local = nn.Parameter(torch.empty(-(-param.numel() // parts), dtype=param.dtype, device="meta"), param.requires_grad)
    if is_expert(name) and degrees.expert > 1:
        set_spec(local, ShardingSpec(placements={expert_axis(degrees.expert): Owned()}))
    return local


def _numel(blocks: list[Block]) -> int:
    return sum(param.numel() for block in blocks for param in block.params)
