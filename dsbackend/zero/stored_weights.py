"""Parameters on the meta device whose values are in files. Each rank reads only the range that it keeps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.layout import Box, Shape, Span, TensorShard, boxes_of_range
from dsbackend.sharding.spec import spec_of

_STORED = "_ds_stored"


class Source(Protocol):
    """A full tensor that is not in memory."""

    @property
    def shape(self) -> Shape: ...

    def read_into(self, out: Tensor, box: Box) -> None: ...


@dataclass(frozen=True)
class _Stored:
    source: Source
    shard: TensorShard  # What this rank's parameter is of the source.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Stored":
        return self


def set_source(param: Tensor, source: Source) -> None:
    vars(param)[_STORED] = _Stored(source, TensorShard.full(source.shape))


def is_stored(param: Tensor) -> bool:
    return _STORED in vars(param)


def locate_stored(params: Iterable[Tensor], mesh: Mesh) -> None:
    """Call it once the transforms have cut the parameters."""
    for param in filter(is_stored, params):
        if shard := mesh.shard_of(spec_of(param)):
            vars(param)[_STORED] = replace(vars(param)[_STORED], shard=shard)


@torch.no_grad()
def read_stored(param: Tensor, out: Tensor, span: Span | None = None) -> None:
    """Fill `out`, which has the parameter's shape, or only its `span`. The parameter then leaves the meta device.

    It is left empty, for the caller to give it its `data`.
    """
    stored = vars(param).pop(_STORED)
    assert stored.shard.local_shape == out.shape, "a transform has reshaped a parameter without a sharding spec"
    start, stop = (0, out.numel()) if span is None else (span.start, span.stop)
    for box in boxes_of_range(out.shape, start, stop):
        for in_local, in_full in stored.shard.locate(box):
            stored.source.read_into(out[in_local.slices()], in_full)
    replace_tensor(param, out.new_empty(0))


def replace_tensor(tensor: Tensor, values: Tensor) -> None:
    """Assign to `tensor.data`, which torch itself refuses between the meta device and another."""
    new = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)
