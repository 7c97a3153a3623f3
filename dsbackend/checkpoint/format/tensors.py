"""Between torch's tensors and the NumPy arrays that files are read into and written from."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import BUFFER, WEIGHT, Array, SavedTensor
from dsbackend.log import logger
from dsbackend.sharding.layout import Box

_MAX_DENSIFIED_BYTES = 1 << 30


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A writable view of a host tensor, with any strides.

    `Tensor.numpy` refuses bfloat16, and forbids resizing the storage ever after, which is how ZeRO frees memory.
    """
    dtype = dtypes.numpy_dtype(dtypes.dtype_name(tensor.dtype, "A tensor"))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "typestr": f"<u{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def as_dense(buffers: dict[str, torch.Tensor]) -> dict[str, SavedTensor]:
    """safetensors holds only dense tensors, so sparse and quantized buffers become such, in memory."""
    converted = {}
    for name, buffer in buffers.items():
        dtype = "float32" if buffer.is_quantized else dtypes.name_of(buffer.dtype)
        is_huge = buffer.layout is not torch.strided and buffer.numel() * buffer.element_size() > _MAX_DENSIFIED_BYTES
        if is_huge or not dtypes.is_storable(dtype):
            cause = "it is too large to be made dense" if is_huge else f"safetensors has no {dtype}"
            logger.warning(f"The buffer {name!r} is left out, because {cause}.")
            continue
        dense = buffer.dequantize() if buffer.is_quantized else buffer.to_dense()
        array = Array(dtype, tuple(dense.shape))
        array.add(Box.full(array.shape), as_numpy(dense).tobytes(), 0)
        converted[name] = SavedTensor(array.shape, dtype, BUFFER, arrays={WEIGHT: array})
    return converted


def fits_in_shards(tensor: torch.Tensor) -> bool:
    """A sparse tensor does not, nor one of a dtype that safetensors lacks."""
    return tensor.layout is torch.strided and dtypes.is_storable(tensor.dtype)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy nested tensors out of the flat buffers that they are views of, which torch.save would write in full.

    Tied tensors get a copy each, as in DeepSpeed.
    """
    if isinstance(item, torch.Tensor):
        return item.detach().to(device, copy=True)
    if isinstance(item, dict):
        clone = copy.copy(item)  # Keeps the class, and a state dict's metadata.
        clone.update((key, clone_tensors_for_torch_save(value, device)) for key, value in item.items())
        return clone
    if isinstance(item, list | tuple):
        clones = [clone_tensors_for_torch_save(value, device) for value in item]
        return clones if isinstance(item, list) else tuple(clones)
    return item
