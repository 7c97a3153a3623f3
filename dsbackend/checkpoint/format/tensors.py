"""Between torch's tensors and the NumPy arrays that files are read into and written from."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dsbackend.checkpoint.format import dtypes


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


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy nested tensors out of the flat buffers that they are views of, which torch.save would write whole.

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
