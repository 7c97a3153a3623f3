"""Noticing a write to weights whose earlier values are not on the device to compare with."""

import torch
from torch import Tensor

_PIECE = 1 << 22  # In words of 8 bytes. It bounds the temporary tensor.


def checksum(flat: Tensor) -> Tensor:
    """Fletcher's sums of the bytes, on the tensor's device. The second changes when values only trade places."""
    sums = []
    for piece in flat.view(torch.int64).split(_PIECE):
        running = piece.cumsum(0)
        sums += [running[-1:].sum(), running.sum()]
    return torch.stack(sums)
