"""Where a checkpoint's inputs are kept until backward: sharded over the tensor-parallel ranks, on the host, or both."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from dsbackend._torch_private import version_of
from dsbackend.device.memory import Memory, memory_for
from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.distributed.group import Group
from dsbackend.errors import UsageError
from dsbackend.offload.buffer import Buffer

_LABEL = "a checkpointed activation"


def stashing(inputs: Sequence[Any], group: Group | None, on_host: bool) -> AbstractContextManager[Any]:
    """Within it, autograd saves the activations among `inputs` sharded over `group`, on the host, or both."""
    chosen = {memory_key(value) for value in inputs if _is_activation(value)} if group or on_host else set()
    if not chosen:
        return nullcontext()

    def pack(tensor: Tensor) -> "Stashed | Tensor":
        return Stashed(tensor.detach(), group, on_host) if memory_key(tensor) in chosen else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def memory_key(tensor: Tensor) -> object:
    """What autograd saves may be an alias of the chosen tensor, as after a backward hook or in a compiled graph."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else id(tensor)


def _is_activation(value: Any) -> bool:
    """Masks and position tables need no gradient. All layers share them, so moving them would free nothing."""
    if not isinstance(value, Tensor) or isinstance(value, Parameter) or getattr(value, "no_checkpointing", False):
        return False
    return value.requires_grad and value.layout is torch.strided


class Stashed:
    """A saved input. It is restored with its strides, so that the recomputation picks the same kernels."""

    _latest: "weakref.ref[Stashed] | None" = None

    def __init__(self, tensor: Tensor, group: Group | None, on_host: bool) -> None:
        # Hooks turn off autograd's check for changes in place. This shares the tensor's version, but not its memory.
        self._version_probe = tensor.detach()
        self._version = version_of(tensor)
        self._version_probe.data = tensor.new_empty(0)
        self._order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        in_memory_order = tensor.permute(self._order)
        self._shape = in_memory_order.shape
        self._group = group
        flat = in_memory_order.reshape(-1)
        if group:
            size = -(-flat.numel() // group.size)
            part = flat[group.rank * size : (group.rank + 1) * size]
            flat = functional.pad(part, (0, size - part.numel()))  # A copy, which lets the full tensor be freed.
        self._buffer = Buffer.around(flat, _memory_of(tensor.device))
        if on_host:
            self.move_to_host()
        self._previous = Stashed._latest
        Stashed._latest = weakref.ref(self)

    def move_to_host(self, pinned: bool = True) -> None:
        memory = self._buffer.memory
        if not memory.host_is_device:
            flat = self._buffer.to_device()
            on_host = memory.on_host(flat.numel(), flat.dtype, pinned=pinned)
            self._buffer = Buffer(memory, flat.numel(), flat.dtype, OffloadTarget(Tier.HOST), on_host)
            self._buffer.store(flat)

    def restore(self) -> Tensor:
        if (
            not self._group and version_of(self._version_probe) != self._version
        ):  # A partition is a copy, and so is safe.
            raise UsageError(
                "An input of a checkpoint was changed in place, so it cannot be used to recompute. "
                "Write `x = x + checkpoint(f, x)`, and not `x += checkpoint(f, x)`."
            )
        flat = self._buffer.to_device()
        if self._previous and (needed_next := self._previous()):
            needed_next._buffer.prefetch_to_device()
        if self._group:
            part = flat
            flat = flat.new_empty(flat.numel() * self._group.size)
            self._group.all_gather(flat, part, _LABEL).wait()
        in_memory_order = flat[: self._shape.numel()].view(self._shape)
        return in_memory_order.permute([self._order.index(dim) for dim in range(len(self._order))])


def _unpack(saved: Stashed | Tensor) -> Tensor:
    return saved.restore() if isinstance(saved, Stashed) else saved


@cache
def _memory_of(device: torch.device) -> Memory:
    return memory_for(device)
