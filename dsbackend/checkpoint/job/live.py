"""A running job's tensors as a checkpoint sees them. The engine fills these in; nothing here knows of stages."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dsbackend.sharding.layout import Box, Shape, TensorShard


class TensorInfo(NamedTuple):
    name: str  # In the whole model.
    aliases: list[str]
    shape: Shape  # Of the full tensor.
    dtype: torch.dtype
    kind: str
    group: int | None  # The optimizer's.
    slice: TensorShard | None
    # Among tensors with one `spread`, the ranks that have a copy of this rank's part are the same for each role.
    spread: Hashable
    is_resizable: bool = False  # A buffer that takes its shape from the data, as an observer's does.


class View(NamedTuple):
    box: Box  # In the full tensor.
    data: torch.Tensor  # Live, with the box's sizes.


@dataclass
class TensorState:
    info: TensorInfo
    # By role: the weights, the master if it is more precise, and the optimizer's elementwise state.
    arrays: dict[str, list[View]] = field(default_factory=dict)
    whole: dict[str, torch.Tensor] = field(default_factory=dict)  # The optimizer's tensors of other shapes.
    other: dict[str, Any] = field(default_factory=dict)  # Its numbers and objects. Only one rank gives them.


class SavedState(NamedTuple):
    """What a checkpoint has of the optimizer's state for one tensor."""

    elementwise: dict[str, torch.dtype]
    other: dict[str, Any]
