"""The layers' kernels as torch operators, so that torch.compile and the profiler see them.

An operator writes into tensors that its caller has allocated and returns nothing, so tracing needs no shape rule.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.backends import backend_name, implementation

# The widest row that one Triton program holds in registers.
MAX_TRITON_ROW = 32768

_library = torch.library.Library("dsbackend", "FRAGMENT")
# torch 2.6 has only the weaker tag, which keeps the order of the strides.
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)


def define(schema: str, function: Callable[..., None]) -> Callable[..., None]:
    name = _library.define(f"{schema} -> ()", tags=[_KEEP_STRIDES])
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, lambda *args: None, "Meta")
    return getattr(torch.ops.dsbackend, name).default


def kernel(family: str, schema: str) -> Callable[..., None]:
    """An operator that calls the function of the same name in the backend for its first argument."""
    name = schema.partition("(")[0]

    def run(*args: Any) -> None:
        getattr(implementation(family, args[0]), name)(*args)

    return define(schema, run)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. torch's `once_differentiable` would let some second derivatives come out as zero."""

    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused kernels have no second derivative, so backward cannot take create_graph=True. "
                "Turn dsbackend.fused_kernels off for this model."
            )
        return backward(ctx, *grads)

    return checked


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel can take these. Empty, float64 and subclassed tensors (DTensor, say) take the reference."""
    for tensor in (first, *others):
        if tensor is not None and (type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.dtype is torch.float64):
            return False
    return first.numel() > 0


def backend_for(first: Tensor, *others: Tensor | None) -> str:
    return backend_name(first.device.type) if is_plain(first, *others) else "reference"


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would run a matrix product of this tensor in, or None if it would not cast."""
    if tensor.is_meta or tensor.dtype is torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return None
    return torch.get_autocast_dtype(tensor.device.type)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that the references compute in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
