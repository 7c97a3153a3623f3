"""Buffers that are not plain tensors of a fixed shape in the model's state dict."""

import torch
from torch import Tensor, nn

from dsbackend.checkpoint.format import dtypes


def persistent_buffers(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By name, the module that owns each and its name there."""
    return {
        f"{path}.{key}".removeprefix("."): (owner, key)
        for path, owner in module.named_modules()
        for key, buffer in owner._buffers.items()
        if buffer is not None and key not in owner._non_persistent_buffers_set
    }


def fits_in_shards(tensor: Tensor) -> bool:
    """A sparse tensor does not, nor one of a dtype that safetensors lacks."""
    return tensor.layout is torch.strided and str(tensor.dtype).removeprefix("torch.") in dtypes.SAFETENSORS_CODES


def is_resizable(owner: nn.Module, buffer: Tensor) -> bool:
    """Whether a saved buffer may have another shape: this one is still empty, or its module sees to loading itself."""
    loads_itself = not type(owner)._load_from_state_dict.__module__.startswith("torch.nn.")
    return not buffer.numel() or loads_itself


def set_buffer(owner: nn.Module, key: str, value: Tensor) -> None:
    """In place where that can be done, because others may hold the tensor."""
    buffer = owner._buffers[key]
    assert buffer is not None
    if buffer.layout is value.layout is torch.strided and not buffer.is_quantized:
        if buffer.shape != value.shape:
            buffer.data = buffer.new_empty(value.shape)
        buffer.copy_(value)
    else:
        owner._buffers[key] = value.to(buffer.device, buffer.dtype, copy=True)
