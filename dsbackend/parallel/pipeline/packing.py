"""What passes between chunks, as one buffer of bytes and a description of it.

One buffer is one message whatever the dtypes, and being a copy it cannot change while it is in flight.
"""

import json
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend.errors import UsageError

_ALIGNMENT = 256  # Kernels may expect a tensor to start where an allocation would.


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.dtype, tensor.shape, tensor.requires_grad)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Description(NamedTuple):
    structure: Any  # Pairs of a kind and its contents, nested, with each tensor as its index in `specs`.
    specs: list[TensorSpec]

    def to_bytes(self) -> bytes:
        specs = [
            (str(dtype).removeprefix("torch."), shape, requires_grad) for dtype, shape, requires_grad in self.specs
        ]
        return json.dumps([self.structure, specs], separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> "Description":
        structure, specs = json.loads(text)
        return cls(structure, [TensorSpec(getattr(torch, dtype), *rest) for dtype, *rest in specs])


def flatten_value(value: Any) -> tuple[Description, list[Tensor]]:
    indices: dict[Tensor, int] = {}
    structure = _describe(value, indices)
    return Description(structure, [TensorSpec.of(tensor) for tensor in indices]), list(indices)


def unflatten_value(structure: Any, tensors: Sequence[Tensor]) -> Any:
    kind, contents = structure
    if kind == "tensor":
        return tensors[contents]
    if kind == "constant":
        return contents
    items = [unflatten_value(item, tensors) for item in contents]
    return dict(items) if kind == "dict" else tuple(items) if kind == "tuple" else items


def packed_size(specs: Sequence[TensorSpec]) -> int:
    return sum(_padded(spec.nbytes) for spec in specs)


@torch.no_grad()
def pack(tensors: Sequence[Tensor | None], specs: Sequence[TensorSpec], device: torch.device) -> Tensor:
    """A tensor that is None becomes zeros."""
    buffer = torch.empty(packed_size(specs), dtype=torch.uint8, device=device)
    for view, tensor in zip(unpack(buffer, specs), tensors, strict=True):
        if tensor is None:
            view.zero_()
        else:
            view.copy_(tensor.to_dense() if tensor.is_sparse else tensor)
    return buffer


def unpack(buffer: Tensor, specs: Sequence[TensorSpec]) -> list[Tensor]:
    views = []
    offset = 0
    for spec in specs:
        # `data` has its own version counter, so that changing one in place does not spoil the others for autograd.
        views.append(buffer[offset : offset + spec.nbytes].view(spec.dtype).view(tuple(spec.shape)).data)
        offset += _padded(spec.nbytes)
    return views


def _describe(value: Any, indices: dict[Tensor, int]) -> Any:
    if isinstance(value, Tensor):
        return "tensor", indices.setdefault(value, len(indices))
    if value is None or isinstance(value, bool | int | float | str):
        return "constant", value
    if isinstance(value, tuple | list | dict):
        kind = "dict" if isinstance(value, dict) else "tuple" if isinstance(value, tuple) else "list"
        return kind, [_describe(item, indices) for item in (value.items() if isinstance(value, dict) else value)]
    raise UsageError(
        f"A layer at the end of a stage returned a {type(value).__name__}. Stages can pass on tensors, numbers, text "
        "and None, alone or in tuples, lists and dicts."
    )


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
