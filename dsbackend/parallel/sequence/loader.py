"""The data loader for Ulysses: the ranks of a group take each of their batches in turn, each a part of its sequence."""

from collections import deque
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsbackend.device.current import select_device
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UsageError
from dsbackend.patching.transformers import next_tokens

_LABEL = "the sequence-parallel data loader"


class UlyssesSPDataLoaderAdapter:
    """Wraps a loader of dicts with `input_ids`, `position_ids` and `labels`, of shape (batch, sequence, ...).

    `labels` becomes `shift_labels`, since a part's last token is labelled by the next part's first. Entries that are
    not tensors are copied, and JSON must be able to hold them. The parts come on the host, as DeepSpeed's do.

    Args:
        dl: This rank's loader.
        sp_rank: This rank's number in `sp_group`.
        sp_group: The ranks that share each sequence.
        sp_world_size: The size of `sp_group`.
        device: Not read. The parts are exchanged on this rank's device.
    """

    def __init__(self, dl: Any, sp_rank: int, sp_group: ProcessGroup, sp_world_size: int, device: Any) -> None:
        self.dl = dl
        self._group = Group(sp_group, select_device())
        if (sp_rank, sp_world_size) != (self._group.rank, self._group.size):
            raise ConfigError(
                f"sp_rank is {sp_rank} and sp_world_size {sp_world_size}, but this is rank {self._group.rank} of the "
                f"{self._group.size} in sp_group."
            )
        self._start_epoch()
        self._parts: deque[dict[str, Any]] = deque()

    def __len__(self) -> int:
        return len(self.dl) * self._group.size

    def __iter__(self) -> "UlyssesSPDataLoaderAdapter":
        # The Trainer takes exactly an epoch's batches and never meets its end. The next epoch must not begin with it.
        if not self._parts and isinstance(self.dl, Sized) and self._num_taken >= len(self.dl):
            next(self._batches, None)  # Accelerate's loader counts an epoch, and so reshuffles, only at its end.
            self._start_epoch()
        return self

    def __next__(self) -> dict[str, Any]:
        if not self._parts:
            self._parts.extend(self._exchange(next(self._batches, None)))
            self._num_taken += 1
        if not self._parts:
            self._start_epoch()
            raise StopIteration
        return self._parts.popleft()

    def _start_epoch(self) -> None:
        self._batches = iter(self.dl)
        self._num_taken = 0

    def _exchange(self, batch: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        """This rank's part of each rank's batch. The ranks' batches may differ in size, and some may have run out."""
        group = self._group
        tensors = {}
        description = None
        if batch is not None:
            fault = _find_fault(batch, group.size)
            tensors = {} if fault else _with_shifted_labels(batch)
            description = {
                "fault": fault,
                "tensors": {key: [list(value.shape), str(value.dtype)] for key, value in tensors.items()},
                "others": {} if fault else {key: value for key, value in batch.items() if not torch.is_tensor(value)},
            }
        descriptions = control.all_gather_json(group, description, _LABEL)
        if fault := next((other["fault"] for other in descriptions if other and other["fault"]), None):
            raise UsageError(f"Sequence parallelism cannot split a batch: {fault}")

        parts, sends, receives = [], [], []
        chunks = {key: value.to(group.device).chunk(group.size, 1) for key, value in tensors.items()}
        for rank, other in enumerate(descriptions):
            if rank != group.rank:
                sends += [(of_key[rank].contiguous(), rank) for of_key in chunks.values()]
            if other is None:
                continue
            part = {key: of_key[rank] for key, of_key in chunks.items()}
            if rank != group.rank:
                part = {key: self._empty_part(*layout) for key, layout in other["tensors"].items()}
                receives += [(tensor, rank) for tensor in part.values()]
            parts.append((part, other["others"]))
        if sends or receives:
            group.send_and_receive(sends, receives, _LABEL).wait()
        return [{key: tensor.cpu().contiguous() for key, tensor in part.items()} | others for part, others in parts]

    def _empty_part(self, shape: list[int], dtype: str) -> Tensor:
        shape = [shape[0], shape[1] // self._group.size, *shape[2:]]
        return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=self._group.device)


def _find_fault(batch: Any, num_ranks: int) -> str | None:
    if not isinstance(batch, Mapping):
        return f"it is a {type(batch).__name__}, not a dict."
    for key in ("input_ids", "position_ids", "shift_labels" if "shift_labels" in batch else "labels"):
        if not torch.is_tensor(batch.get(key)) or batch[key].dim() < 2:
            return f"it needs a tensor {key!r} of shape (batch, sequence). Have the collator add it."
    length = batch["input_ids"].shape[1]
    if length % num_ranks:
        return (
            f"its length, {length}, is not a multiple of {num_ranks}. Pad it, as with pad_to_multiple_of={num_ranks}."
        )
    for key, value in batch.items():
        if torch.is_tensor(value) and value.shape[1:2] != (length,):
            return f"{key!r} has the shape {list(value.shape)}, but the sequence's length is {length}. Leave it out."
        if not torch.is_tensor(value) and not _is_plain(value):
            return f"{key!r} is a {type(value).__name__}, which cannot be sent to other ranks. Leave it out."
    return None


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(inner) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def _with_shifted_labels(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {key: value for key, value in batch.items() if torch.is_tensor(value)}
    if "labels" in tensors:
        tensors.setdefault("shift_labels", next_tokens(tensors.pop("labels")))
    return tensors
