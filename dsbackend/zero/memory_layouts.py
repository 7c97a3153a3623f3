"""Parameters that cannot be plain views of a bucket: those in channels_last, and those that share memory.

A bucket holds each parameter once, in row-major order. So between updates these parameters get tensors of their own,
laid out as user code made them. The bucket takes their values in as it takes any replaced `data`, and `restore` then
lays them out again. See Note [Writes to weights].
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend._torch_private import storage_id
from dsbackend.errors import UnsupportedError
from dsbackend.zero.bucket import slot_of
from dsbackend.zero.weight_formats import is_plain

TIE_ADVICE = "To tie weights, assign the same Parameter to both modules. To copy one, use `clone()`."


class _Strides(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


@dataclass
class MemoryLayout:
    """How one or more parameters lie in one piece of memory."""

    strides: dict[Parameter, _Strides]
    numel: int

    @classmethod
    def of(cls, params: list[Parameter]) -> "MemoryLayout":
        itemsize = params[0].itemsize
        start = min(param.data_ptr() for param in params)
        stop = max(map(_end_of, params))
        # Frozen parameters come first, so that the values of trained ones overwrite theirs.
        strides = {
            param: _Strides(param.shape, param.stride(), (param.data_ptr() - start) // itemsize)
            for param in sorted(params, key=lambda param: param.requires_grad)
        }
        return cls(strides, (stop - start) // itemsize)

    @property
    def is_shared(self) -> bool:
        return len(self.strides) > 1

    def forget_if_untied(self) -> None:
        """User code may have given one of the parameters memory of its own."""
        if self.is_shared and not any(map(_is_view_of_bucket, self.strides)):
            is_offloaded = any(slot.bucket.weights.is_offloaded for slot in map(slot_of, self.strides) if slot)
            if not is_offloaded and len(set(map(storage_id, self.strides))) > 1:
                self.strides.clear()

    def check(self, dtype_of: Callable[[Parameter], torch.dtype]) -> None:
        """Refuse parameters that can no longer share memory, because they have been split or will be cast apart."""
        is_split = any(param.shape != strides.shape for param, strides in self.strides.items())
        if is_split or len(set(map(dtype_of, self.strides))) > 1:
            shapes = " and ".join(str(list(strides.shape)) for strides in self.strides.values())
            why = "tensor parallelism splits them" if is_split else "only some of them are kept in fp32"
            raise UnsupportedError(f"Parameters of shapes {shapes} share memory, but {why}. {TIE_ADVICE}")

    def views_of(self, memory: Tensor) -> Iterator[tuple[Parameter, Tensor]]:
        return ((param, memory.as_strided(*strides)) for param, strides in self.strides.items())

    def restore(self) -> None:
        """Lay the parameters out again if their buckets have taken them back. It needs no other rank."""
        if not any(map(_is_view_of_bucket, self.strides)):
            return
        with torch.inference_mode(False), torch.no_grad():
            for param, view in self.views_of(next(iter(self.strides)).new_empty(self.numel)):
                param.data = view.copy_(param)


def _is_view_of_bucket(param: Parameter) -> bool:
    slot = slot_of(param)
    if slot is None or slot.bucket.is_sharded or slot.bucket.weights.is_offloaded:
        return False
    return param.data_ptr() == slot.bucket.views[slot.position].data_ptr()


def find_layouts(params: Iterable[Parameter], device: torch.device) -> list[MemoryLayout]:
    """The layouts to keep. Call it before the parameters move.

    `model.to(device)` gives each parameter that it moves a copy of its own, so only those on `device` stay shared.
    """
    params = [param for param in params if is_plain(param) and param.numel() and not param.is_meta]
    shared = shared_layouts(param for param in params if param.device == device)
    in_shared = {param for layout in shared for param in layout.strides}
    return shared + [MemoryLayout.of([each]) for each in params if each not in in_shared and _is_channels_last(each)]


def shared_layouts(params: Iterable[Parameter]) -> list[MemoryLayout]:
    """The groups of parameters that have elements in common, and of which at least one is trained."""
    order = {param: index for index, param in enumerate(params)}
    by_dtype = defaultdict(list)
    for param in sorted(order, key=Tensor.data_ptr):
        by_dtype[param.dtype].append(param)
    groups: list[list[Parameter]] = []
    for run in by_dtype.values():
        stop = 0
        for param in run:
            if param.data_ptr() >= stop:
                groups.append([])
            groups[-1].append(param)
            stop = max(stop, _end_of(param))
    trained = [group for group in groups if len(group) > 1 and any(param.requires_grad for param in group)]
    trained.sort(key=lambda group: order[group[0]])  # Addresses lie in another order on each rank.
    return [layout for layout in map(MemoryLayout.of, trained) if _has_common_elements(layout)]


def sharing_a_start(params: Collection[Parameter]) -> list[list[Parameter]]:
    """A quick look for what `a.data = b.data` has tied. Each group has a parameter that is trained."""
    if len(set(map(Tensor.data_ptr, params))) == len(params):
        return []
    groups = defaultdict(list)
    for param in filter(Tensor.numel, params):
        groups[param.data_ptr()].append(param)
    return [group for group in groups.values() if len(group) > 1 and any(param.requires_grad for param in group)]


def _has_common_elements(layout: MemoryLayout) -> bool:
    """Columns that were cut from one matrix lie among each other, and yet have none."""
    is_taken = torch.zeros(layout.numel, dtype=torch.bool, device="cpu")
    for _, view in layout.views_of(is_taken):
        if view.any():
            return True
        view.fill_(True)
    return False


def _is_channels_last(param: Tensor) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return not param.is_contiguous() and any(param.is_contiguous(memory_format=each) for each in formats)


def _end_of(param: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
    return param.data_ptr() + (last + 1) * param.itemsize
