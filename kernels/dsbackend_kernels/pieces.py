"""Ranges that let a reference implementation walk a large tensor without large temporaries."""

from collections.abc import Iterator

from torch import Tensor

_CPU_PIECE = 2**17  # The temporaries stay in the cache.
_DEVICE_PIECE = 2**24  # Large enough to hide the launches.


def pieces(tensor: Tensor) -> Iterator[slice]:
    size = _CPU_PIECE if tensor.is_cpu else _DEVICE_PIECE
    for start in range(0, tensor.numel(), size):
        yield slice(start, min(start + size, tensor.numel()))
