"""A tensor that the ranks of a group hold in parts, as Megatron-style pipelines send their activations."""

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend.errors import UsageError
from dsbackend.parallel.pipeline.partition import partition_uniform


class PartitionedTensor:
    """Keeps a copy of this rank's range of the flattened tensor.

    Args:
        tensor: The same values on all ranks of the group.
        group: Those ranks.
    """

    def __init__(self, tensor: Tensor, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.num_parts = dist.get_world_size(group)
        self.rank = dist.get_rank(group)
        self.orig_size = list(tensor.shape)
        self.orig_device = tensor.device
        self.partition = partition_uniform(tensor.numel(), self.num_parts)  # The bounds of the ranks' ranges.
        self.local_data = tensor.detach().flatten()[self.partition[self.rank] : self.partition[self.rank + 1]].clone()

    @classmethod
    def from_meta(
        cls, meta: Tensor, local_part: Tensor, group: dist.ProcessGroup | None, device: torch.device | str | None = None
    ) -> "PartitionedTensor":
        """Rebuild one from its `to_meta` and its `data`. `full` will be on `device`, by default that of the part."""
        num_dims, *numbers = meta.tolist()
        num_parts, rank, *bounds = numbers[num_dims:]
        made = cls(local_part.new_empty(0), group)
        if (rank, num_parts) != (made.rank, made.num_parts):
            raise UsageError(f"This is part {rank} of {num_parts}, but the rank is {made.rank} of {made.num_parts}.")
        made.orig_size, made.partition, made.local_data = numbers[:num_dims], bounds, local_part.detach()
        made.orig_device = torch.device(device or local_part.device)
        return made

    def to_meta(self) -> Tensor:
        """Describe the shape and the ranges in a tensor of integers, which can be sent."""
        numbers = [len(self.orig_size), *self.orig_size, self.num_parts, self.rank, *self.partition]
        return torch.tensor(numbers, device=self.orig_device)

    def full(self, device: torch.device | str | None = None) -> Tensor:
        """Gather the tensor. Every rank of the group calls it."""
        sizes = torch.tensor(self.partition, device="cpu").diff().tolist()
        padded = self.local_data.new_zeros(max(sizes))
        padded[: sizes[self.rank]] = self.local_data
        rows = padded.new_empty(self.num_parts, max(sizes))
        dist.all_gather_into_tensor(rows.view(-1), padded, self.group)
        flat = torch.cat([row[:size] for row, size in zip(rows, sizes, strict=True)])
        return flat.view(self.orig_size).to(device or self.orig_device)

    def data(self) -> Tensor:
        """Return this rank's range."""
        return self.local_data

    def local_size(self) -> torch.Size:
        """Return the shape of that range."""
        return self.local_data.shape

    def full_size(self) -> list[int]:
        """Return the tensor's shape."""
        return self.orig_size
