"""Argument checks. The C++ and Triton read raw memory, so every call passes through these first."""

import torch
from torch import Tensor

# float64 is accepted everywhere, and runs on the reference.
FLOAT_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


def check_float(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}; it must be float32, bfloat16, float16 or float64.")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} has the layout {tensor.layout}; it must be dense. Call .to_dense() first.")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}.")


def check_flat(**tensors: Tensor) -> bool:
    """Check that the tensors are contiguous floats of one size on one device. Returns whether one is float64."""
    device, numel, has_double = None, 0, False
    for name, tensor in tensors.items():
        check_float(name, tensor, device)
        if device is None:
            device, numel = tensor.device, tensor.numel()
        if tensor.numel() != numel:
            raise ValueError(f"{name} has {tensor.numel()} elements, but {next(iter(tensors))} has {numel}.")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but its strides are {tensor.stride()}.")
        has_double = has_double or tensor.dtype is torch.float64
    return has_double


def check_same_or_apart(out: Tensor, name: str, source: Tensor) -> None:
    """An elementwise kernel may overwrite the element that it has just read, but no other."""
    out_start, start = out.data_ptr(), source.data_ptr()
    if out_start == start and out.itemsize == source.itemsize:
        return
    if out_start < start + source.nbytes and start < out_start + out.nbytes and not out.is_meta:
        raise ValueError(f"out overlaps a part of {name}. It must be exactly the same memory, or separate from it.")


def check_rows(name: str, tensor: Tensor) -> None:
    check_float(name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension.")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    """For an optional float tensor."""
    if tensor is not None:
        check_float(name, tensor, device)
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}; it must be {tuple(shape)}.")


def check_alike(name: str, tensor: Tensor, model_name: str, model: Tensor) -> None:
    check_float(name, tensor)
    check_shape(name, tensor, model.shape, model.device)
    if tensor.dtype is not model.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {model_name} is {model.dtype}. Cast one to the other.")
