"""The values in a shard's state buffers, which are either those values or the bytes of 8-bit moments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dsbackend.device.memory import as_real
from dsbackend.offload.buffer import Buffer
from dsbackend.zero.policy import OptimizerDtypes
from dsbackend_kernels.optimizers.moments import QuantizedMoment


def state_storage(num_values: int, master_dtype: torch.dtype, dtypes: OptimizerDtypes) -> tuple[int, torch.dtype]:
    """The size and the dtype of the buffer for one kind of state. Complex state is never narrowed."""
    wide = torch.promote_types(master_dtype, torch.float32)
    if wide.is_complex:
        return num_values, wide
    if dtypes.quantizes_state:
        return QuantizedMoment.nbytes(num_values), torch.uint8
    return num_values, dtypes.state or wide


def is_quantized(buffer: Buffer | Tensor) -> bool:
    return buffer.dtype is torch.uint8


def dtype_of_values(buffer: Buffer) -> torch.dtype:
    return torch.bfloat16 if is_quantized(buffer) else buffer.dtype


@contextmanager
def opened_values(buffers: Mapping[str, Buffer], name: str, write: bool = False) -> Iterator[Tensor]:
    """Like `Buffer.opened`. Quantized values are a copy, which is quantized again after a `write`.

    That leaves other parameters' values as they were: each has blocks of its own, and a value keeps its code.
    """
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
