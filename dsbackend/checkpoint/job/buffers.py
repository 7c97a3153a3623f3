"""Buffers that are not plain tensors of a fixed shape in the model's state dict."""

import torch
from torch import Tensor, nn

from dsbackend._torch_private import has_own_state_dict_loader, non_persistent_buffer_names, own_buffers


def persistent_buffers(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By name, the module that owns each and its name there."""
    return {
        f"{path}.{key}".removeprefix("."): (owner, key)
        for path, owner in module.named_modules()
        for key, buffer in own_buffers(owner).items()
        if buffer is not None and key not in non_persistent_buffer_names(owner)
    }


def is_resizable(owner: nn.Module, buffer: Tensor) -> bool:
    """Whether a saved buffer may have another shape: this one is still empty, or its module sees to loading itself."""
    return not buffer.numel() or has_own_state_dict_loader(owner)


def set_buffer(owner: nn.Module, key: str, value: Tensor) -> None:
    """In place where that can be done, because others may hold the tensor."""
    buffer = own_buffers(owner)[key]
    assert buffer is not None
    if buffer.layout is value.layout is torch.strided and not buffer.is_quantized:
        if buffer.shape != value.shape:
            buffer.data = buffer.new_empty(value.shape)
        buffer.copy_(value)
    elif buffer.layout is not value.layout:  # Merged weights hold a sparse buffer as a dense one.
        dense = value.to_dense().to(buffer.device, buffer.dtype)
        own_buffers(owner)[key] = dense if buffer.layout is torch.strided else dense.to_sparse(layout=buffer.layout)
    elif buffer.is_quantized and not value.is_quantized:
        buffer.copy_(value)
    else:
        own_buffers(owner)[key] = value.to(buffer.device, buffer.dtype, copy=True)
