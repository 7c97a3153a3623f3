"""Which rank's file each part of a tensor goes into, when `split` lays a checkpoint out for a job.

The tool has no model, so it reads the blocks, experts and tensor-parallel cuts from the tensors' names. A wrong guess
costs nothing but locality: a job reads the boxes that it needs from whichever files hold them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from dsbackend.checkpoint.format import boxes
from dsbackend.checkpoint.format.contents import BUFFER, WEIGHT, Checkpoint, SavedTensor, block_of
from dsbackend.errors import CheckpointError
from dsbackend.sharding.dims import ParallelDims, divisors
from dsbackend.sharding.layout import Box, FlatLayout, Shape, boxes_of_range

# One file per rank: beyond this the number is a typing mistake.
MAX_WORLD_SIZE = 1 << 16

_EXPERT = re.compile(r"(.*experts)\.(\d+)\.")
_CUT_DIMS = (
    (0, re.compile(r"(?:^|\.)(?:[qkv]_proj|gate_proj|up_proj|fc1|w1|w3|lm_head|embed_tokens)\.(?:weight|bias)$")),
    (1, re.compile(r"(?:^|\.)(?:o_proj|out_proj|down_proj|fc2|w2)\.weight$")),
)

Placed = tuple[int, Box]


@dataclass(frozen=True)
class Layout:
    """The job that a checkpoint is laid out for, as the manifest records it."""

    world_size: int
    zero_stage: int
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            low, high = (0, 3) if name == "zero_stage" else (1, MAX_WORLD_SIZE)
            if type(value) is not int or not low <= value <= high:
                raise CheckpointError(f"{name} is {value!r}, but it must be a whole number from {low} to {high}.")
        if self.world_size % (self.tensor * self.pipeline * self.expert):
            raise CheckpointError(
                f"The world size {self.world_size} is not a multiple of tensor ({self.tensor}) x pipeline "
                f"({self.pipeline}) x expert ({self.expert}) parallelism. Change one of them."
            )

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims.of(self.world_size, pp=self.pipeline, tp=self.tensor)


class FileAssignment:
    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self._layout = layout
        self._dims = layout.dims
        self._tensors = checkpoint.tensors
        self._stages = _pipeline_stages(checkpoint.tensors, layout.pipeline)
        self._expert_ranks = _expert_ranks(checkpoint.tensors, layout.expert)
        self._local = {name: _local_boxes(name, t.shape, layout.tensor) for name, t in checkpoint.tensors.items()}
        self._turn = 0

        units = defaultdict(list)
        for name, tensor in checkpoint.tensors.items():
            if tensor.kind != BUFFER:
                units[block_of(name), self._stages[name], self._expert_ranks.get(name), tensor.kind].append(name)
        self._flat: dict[str, tuple[FlatLayout, int]] = {}
        for names in units.values():
            flat = FlatLayout([self._local[name][0].sizes for name in names], len(self._data_ranks(names[0])))
            self._flat |= {name: (flat, index) for index, name in enumerate(names)}

    def place(self, name: str, role: str) -> Iterator[Placed]:
        """Boxes that cover one array once, each with its rank."""
        tensor = self._tensors[name]
        data_ranks = self._data_ranks(name)
        is_unsharded = role in tensor.unsharded
        is_sharded = name in self._flat and not is_unsharded and self._layout.zero_stage >= (3 if role == WEIGHT else 1)
        for tensor_rank, local in enumerate(
            [Box.full(tensor.arrays[role].shape)] if is_unsharded else self._local[name]
        ):
            ranks = [self._dims.rank_at(pp=self._stages[name], dp_shard=rank, tp=tensor_rank) for rank in data_ranks]
            yield from self._shards(name, local, ranks) if is_sharded else self._in_turn(local, ranks)

    def _data_ranks(self, name: str) -> range:
        if name in self._expert_ranks:
            return range(self._expert_ranks[name], self._dims.size("dp"), self._layout.expert)
        return range(self._dims.size("dp"))

    def _shards(self, name: str, local: Box, ranks: list[int]) -> Iterator[Placed]:
        flat, index = self._flat[name]
        for holder in flat.holders(index):
            span = flat.span(index, holder)
            for box in boxes_of_range(local.sizes, span.start, span.stop):
                yield ranks[holder], Box(tuple(map(sum, zip(box.offsets, local.offsets, strict=True))), box.sizes)

    def _in_turn(self, local: Box, ranks: list[int]) -> Iterator[Placed]:
        for box in boxes.cut(local, 4):
            yield ranks[self._turn % len(ranks)], box
            self._turn += 1


def _pipeline_stages(tensors: dict[str, SavedTensor], num_stages: int) -> dict[str, int]:
    """Blocks are divided evenly. A tensor outside them goes with the block before it."""
    blocks = list(dict.fromkeys(block for name in tensors if (block := block_of(name))))
    if num_stages > max(len(blocks), 1):
        raise CheckpointError(f"The model has {len(blocks)} numbered blocks, too few for {num_stages} pipeline stages.")
    blocks.sort(key=lambda block: (block.rpartition(".")[0], int(block.rpartition(".")[2])))
    of_block = {block: index * num_stages // len(blocks) for index, block in enumerate(blocks)}
    stages = {}
    stage = 0
    for name in tensors:
        stages[name] = stage = of_block.get(block_of(name), stage)
    return stages


def _expert_ranks(tensors: dict[str, SavedTensor], degree: int) -> dict[str, int]:
    if degree == 1:
        return {}
    experts = {name: (match[1], int(match[2])) for name in tensors if (match := _EXPERT.match(name))}
    if not experts:
        raise CheckpointError("No tensor has a name like 'experts.0.weight', so there are no experts to share out.")
    counts: dict[str, int] = defaultdict(int)
    for layer, number in experts.values():
        counts[layer] = max(counts[layer], number + 1)
    for layer, count in counts.items():
        if count % degree:
            raise CheckpointError(
                f"{layer} has {count} experts, which {degree} does not divide. Choose from {divisors(count)}."
            )
    return {name: number * degree // counts[layer] for name, (layer, number) in experts.items()}


def _local_boxes(name: str, shape: Shape, degree: int) -> list[Box]:
    """What each tensor-parallel rank holds; one box if all hold the same."""
    full = Box.full(shape)
    for dim, pattern in _CUT_DIMS:
        if pattern.search(name) and len(shape) > dim and shape[dim] % degree == 0:
            size = shape[dim] // degree
            return [boxes.narrow(full, dim, rank * size, (rank + 1) * size) for rank in range(degree)]
    return [full]
