"""The values in a shard's state buffers, which are either those values or the bytes of 8-bit moments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dsbackend.device.memory import as_real
from dsbackend.offload.buffer import Buffer
from dsbackend_kernels.optimizers.moments import QuantizedMoment


def is_quantized(buffer: Buffer | Tensor) -> bool:
    return buffer.dtype is torch.uint8


def state_numel(num_values: int, dtype: torch.dtype | None) -> int:
    return QuantizedMoment.nbytes(num_values) if dtype is torch.uint8 else num_values


def dtype_of_values(buffer: Buffer) -> torch.dtype:
    return torch.bfloat16 if is_quantized(buffer) else buffer.dtype


@contextmanager
def opened_values(buffers: Mapping[str, Buffer], name: str, write: bool = False) -> Iterator[Tensor]:
    """Like `Buffer.opened`. Quantized values are a copy, which is quantized again after a `write`."""
    with buffers[name].opened(write=write) as flat:
        values = _moment(name, flat).dequantize() if is_quantized(flat) else flat
        yield values
        if write and is_quantized(flat):
            _moment(name, flat).copy_(values)


def read_values(buffers: Mapping[str, Buffer], name: str, part: slice) -> Tensor:
    """A copy of one parameter's range."""
    with buffers[name].opened() as flat:
        return _moment(name, flat).dequantize(part) if is_quantized(flat) else flat[part].clone()


def for_kernel(name: str, flat: Tensor, part: slice) -> Tensor | QuantizedMoment:
    return _moment(name, flat)[part] if is_quantized(flat) else as_real(flat[part])


def _moment(name: str, flat: Tensor) -> QuantizedMoment:
    return QuantizedMoment.of(flat, is_signed=name == "exp_avg")
