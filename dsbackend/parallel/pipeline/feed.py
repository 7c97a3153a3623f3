"""A batch's micro-batches, from the user's iterator to the first and the last chunk."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import tree_leaves, tree_map_only
from dsbackend.device.current import is_accelerator
from dsbackend.errors import UsageError

_SAMPLE_NUMEL = 4096


class DataExhausted(UsageError, StopIteration):
    """The data iterator ran out. Every rank raises it, no weights have changed, and the engine can go on.

    It is a StopIteration because code written for DeepSpeed catches that at the end of an epoch.
    """


class Feed:
    """Reads micro-batches one at a time, as they are needed.

    A stage that stopped when its iterator ended would leave the others waiting. So the last micro-batch is repeated in
    place of the missing ones, all stages finish their programs, and then they discard the batch together.
    """

    def __init__(
        self, iterator: Iterator[Any] | None, batch_fn: Callable[[Any], Any] | None, device: torch.device
    ) -> None:
        self._iterator = iterator
        self._batch_fn = batch_fn
        self._device = device
        self._latest: Any = None
        self.num_read = self._num_taken = 0
        self.has_run_out = False

    def read(self) -> None:
        """Read the next micro-batch, if that has not been done."""
        if self.has_run_out or self.num_read > self._num_taken:
            return
        if self._iterator is not None and not hasattr(self._iterator, "__next__"):
            raise UsageError(
                f"The pipeline was given a {type(self._iterator).__name__} and needs an iterator, so that each batch "
                "goes on where the last one ended. Pass iter(data), or deepspeed.utils.RepeatingLoader(data)."
            )
        try:
            item = None if self._iterator is None else next(self._iterator)
            item = self._batch_fn(item) if self._batch_fn else item
        except StopIteration:
            self.has_run_out = True
            return
        if isinstance(item, Tensor | str | Mapping) or not hasattr(item, "__getitem__"):
            raise UsageError(
                f"A pipeline's micro-batch must be a pair (inputs, labels), and is a {type(item).__name__}. Change the "
                "data, or convert each item with engine.set_batch_fn."
            )
        self._latest = item
        self.num_read = self.num_read + 1

    def checksums(self) -> list[int | None] | None:
        """Of the inputs and of the labels that were read last."""
        is_pair = isinstance(self._latest, tuple | list) and len(self._latest) > 1 and not self.has_run_out
        return [_checksum(part) for part in self._latest[:2]] if is_pair else None

    def take(self, wants_inputs: bool, wants_labels: bool) -> tuple[Any, Any]:
        """Return copies on the device, because an iterator may reuse its tensors and a layer may change them."""
        self.read()
        self._num_taken += 1
        if wants_labels and len(self._latest) < 2:
            raise UsageError("A pipeline's micro-batch must be a pair (inputs, labels), and this one has no labels.")
        inputs = self._on_device(self._latest[0]) if wants_inputs else None
        return inputs, self._on_device(self._latest[1]) if wants_labels else None

    def _on_device(self, value: Any) -> Any:
        value = tuple(value) if isinstance(value, list) else value  # A DataLoader turns tuples into lists.
        return tree_map_only(Tensor, self._copy, value)

    def _copy(self, tensor: Tensor) -> Tensor:
        if is_accelerator(self._device) and tensor.is_cpu and tensor.layout is torch.strided:
            # Through pinned memory of our own, so that the host need not wait until the device has read it.
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor.detach()).to(self._device, non_blocking=True)
        return tensor.detach().to(self._device, copy=True)


def _checksum(value: Any) -> int | None:
    """It reads a bounded sample of each tensor. None if all are constant, as a filler for an unused part is."""
    samples = [
        leaf.detach().reshape(-1)[:: leaf.numel() // _SAMPLE_NUMEL | 1].cpu()
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested and leaf.numel()
    ]
    if not any((sample != sample[0]).any() or (len(sample) == 1 and sample.any()) for sample in samples):
        return None
    contents = (sample.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy() for sample in samples)
    return 1 + sum(zlib.crc32(content.data) for content in contents)
