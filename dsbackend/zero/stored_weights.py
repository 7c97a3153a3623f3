"""Parameters on the meta device whose values are in files. Each rank reads only the range that it keeps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.layout import Box, Shape, TensorShard, boxes_of_range
from dsbackend.sharding.spec import spec_of

_STORED = "_ds_stored"


class Source(Protocol):
    """A full tensor that is not in memory."""

    @property
    def shape(self) -> Shape: ...

    def read_into(self, out: Tensor, box: Box) -> None: ...


@dataclass(frozen=True)
class Stored:
    source: Source
    shard: TensorShard  # What this rank's parameter is of the source.

    @torch.no_grad()
    def read_into(self, flat: Tensor, start: int = 0) -> None:
        """Fill `flat` with the flattened parameter's elements from `start` on."""
        boxes = list(boxes_of_range(self.shard.local_shape, start, start + flat.numel()))
        for box, values in zip(boxes, flat.split([box.numel for box in boxes]), strict=True):
            for in_local, in_full in self.shard.locate(box):
                self.source.read_into(values.view(box.sizes)[in_local.slices(box)], in_full)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return self


def set_source(param: Tensor, source: Source) -> None:
    vars(param)[_STORED] = Stored(source, TensorShard.full(source.shape))


def is_stored(param: Tensor) -> bool:
    return _STORED in vars(param)


def locate_stored(params: Iterable[Tensor], mesh: Mesh, optimizer: Optimizer | None = None) -> None:
    """Call it once the transforms have cut the parameters."""
    for param in filter(is_stored, params):
        if optimizer:
            optimizer.state.pop(param, None)  # Adagrad's constructor has made it, on the meta device.
        if shard := mesh.shard_of(spec_of(param)):
            vars(param)[_STORED] = replace(vars(param)[_STORED], shard=shard)


def take_stored(param: Tensor, device: torch.device) -> Stored:
    """Move the parameter from the meta device. It is left empty, for the caller to give it its `data`."""
    stored = vars(param).pop(_STORED)
    assert stored.shard.local_shape == param.shape, "a transform has reshaped a parameter without a sharding spec"
    replace_tensor(param, torch.empty(0, dtype=param.dtype, device=device))
    return stored


def replace_tensor(tensor: Tensor, values: Tensor) -> None:
    """Assign to `tensor.data`, which torch itself refuses between the meta device and another."""
    new = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)
