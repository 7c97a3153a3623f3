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

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, torch.dtype})
_library = torch.library.Library("dsbackend", "FRAGMENT")
# torch 2.6 has only the weaker tag, which keeps the order of the strides.
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)


def define(schema: str, function: Callable[..., None]) -> Callable[..., None]:
    name = _library.define(f"{schema} -> ()", tags=[_KEEP_STRIDES])
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, lambda *args: None, "Meta")
    return bypassing_dispatcher(getattr(torch.ops.dsbackend, name).default, function)


def bypassing_dispatcher(operator: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls an operator's function itself while the dispatcher has nothing to show anybody and nothing to convert."""
    floats = [at for at, argument in enumerate(operator._schema.arguments) if str(argument.type) == "float"]

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_observed():
            return operator(*args)
        types = list(map(type, args))
        is_plain = _PLAIN_TYPES.issuperset(types) and all(types[at] is float for at in floats)
        return function(*args) if is_plain else operator(*args)

    return call


def _is_observed() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or torch.jit.is_tracing())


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
