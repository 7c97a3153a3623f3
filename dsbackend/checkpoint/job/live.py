"""A running job's tensors as a checkpoint sees them. `ShardedStateDict` fills these in."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dsbackend.sharding.layout import Box, Shape, TensorShard


class TensorInfo(NamedTuple):
    name: str  # In the full model.
    aliases: list[str]
    shape: Shape  # Of the full tensor.
    dtype: torch.dtype
    kind: str
    group: int | None  # The optimizer's.
    tp_shard: TensorShard | None
    # Among tensors with one `replica_key`, the ranks that have a copy of this rank's part are the same for each role.
    replica_key: Hashable
    is_resizable: bool = False  # A buffer that takes its shape from the data, as an observer's does.


class View(NamedTuple):
    box: Box  # In the full tensor.
    data: torch.Tensor  # Live, with the box's sizes.


@dataclass
class TensorState:
    info: TensorInfo
    # By role: the weights, the master if it is more precise, and the optimizer's elementwise state.
    arrays: dict[str, list[View]] = field(default_factory=dict)
    unsharded: dict[str, torch.Tensor] = field(default_factory=dict)  # The optimizer's tensors of other shapes.
    other: dict[str, Any] = field(default_factory=dict)  # Its numbers and objects. Only one rank gives them.

    def views(self) -> Iterator[tuple[str, View]]:
        """All its tensors, each with its role."""
        for role, views in self.arrays.items():
            yield from ((role, view) for view in views)
        for role, tensor in self.unsharded.items():
            yield role, View(Box.full(tensor.shape), tensor)


class SavedState(NamedTuple):
    """What a checkpoint has of the optimizer's state for one tensor."""

    elementwise: dict[str, torch.dtype]
    other: dict[str, Any]
