"""Offloading the inputs of transformers' checkpointed layers, which are most of what a long sequence leaves saved."""

import weakref
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from dsbackend._torch_private import version_of
from dsbackend.activation_checkpointing.stash import Stashed, memory_key
from dsbackend.errors import ConfigError, UsageError
from dsbackend.patching.transformers import watch_checkpointed_inputs


@dataclass
class Stats:
    saved_tensors_seen: int = 0
    marked_tensors: int = 0
    skipped_marked_tensors: int = 0  # Too small, or on the host already.
    offloaded_tensors: int = 0


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class CheckpointHiddenStatesOffload:
    """Within this context, the inputs of checkpointed transformers layers wait for backward in host memory.

    Args:
        use_pin_memory: Whether that memory is page-locked.
        use_streams: Has nothing to tune, because the copies always overlap the computation.
        min_offload_bytes: Smaller tensors stay on the device.
        max_fwd_stash_count: Has nothing to tune, because a tensor is freed as soon as it has been copied.
        max_cpu_buffer_pool_count: Has nothing to tune, because torch pools page-locked memory.
        keep_last_count: So many of the latest inputs stay on the device, since backward needs them first.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        min_offload_bytes: int = 1024,
        max_fwd_stash_count: int = 2,
        max_cpu_buffer_pool_count: int = 64,
        keep_last_count: int = 1,
    ) -> None:
        if keep_last_count < 0:
            raise ConfigError(f"keep_last_count is {keep_last_count}. It should be 0 or more.")
        self.stats = Stats()
        self._pinned = use_pin_memory
        self._min_bytes = min_offload_bytes
        self._num_kept = keep_last_count
        self._marked: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()
        self._on_device: deque[weakref.ref[Stashed]] = deque()
        self._entered: ExitStack | None = None

    def __enter__(self) -> "CheckpointHiddenStatesOffload":
        if self._entered:
            raise UsageError("This context is not re-entrant. Make another to nest the two.")
        with ExitStack() as stack:
            stack.enter_context(watch_checkpointed_inputs(self.mark))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            self._entered = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._entered is not None
        self._entered.close()
        self._entered = None
        self._marked.clear()
        self._on_device.clear()

    def mark(self, tensor: Tensor) -> None:
        """Offload a tensor when autograd next saves it.

        Args:
            tensor: The input of a checkpoint. Those of transformers' layers are marked by themselves.
        """
        self.stats.marked_tensors += 1
        self._marked[memory_key(tensor)] = tensor

    def _pack(self, tensor: Tensor) -> Stashed | _Kept:
        self.stats.saved_tensors_seen += 1
        if self._marked and self._marked.pop(memory_key(tensor), None) is not None:
            if not (tensor.is_cpu or isinstance(tensor, Parameter) or tensor.nbytes < self._min_bytes):
                return self._stash(tensor)
            self.stats.skipped_marked_tensors += 1
        return _Kept(tensor.detach(), version_of(tensor))

    def _stash(self, tensor: Tensor) -> Stashed:
        stashed = Stashed(tensor.detach(), group=None, on_host=False)
        self._on_device.append(weakref.ref(stashed))
        if len(self._on_device) > self._num_kept and (oldest := self._on_device.popleft()()):
            oldest.move_to_host(self._pinned)
            self.stats.offloaded_tensors += 1
        return stashed


def _unpack(saved: Stashed | _Kept) -> Tensor:
    if isinstance(saved, Stashed):
        return saved.restore()
    if version_of(saved.tensor) != saved.version:  # Hooks turn off autograd's own check.
        raise UsageError(f"A tensor of shape {list(saved.tensor.shape)} that backward needs was changed in place.")
    return saved.tensor
