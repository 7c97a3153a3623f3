"""Noticing a write to weights whose earlier values are not on the device to compare with."""

import torch
from torch import Tensor

_PIECE = 1 << 22  # In words of 8 bytes. It bounds the temporary tensor.
_HOST_PIECE = 1 << 17  # A larger one would leave the CPU's cache, and get fresh pages from the system each time.


def checksum(values: Tensor) -> Tensor:
    """Fletcher's sums of the bytes, on the tensor's device. The second changes when values only trade places."""
    data = values.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    words, rest = data.tensor_split([len(data) // 8 * 8])
    sums = []
    for piece in (
        *words.view(torch.int64).split(_HOST_PIECE if data.is_cpu else _PIECE),
        *([rest] if len(rest) else []),
    ):
        running = piece.cumsum(0)
        sums += [running[-1:].sum(), running.sum()]
    return torch.stack(sums)
