"""Sums over gradients: the squared norm of many tensors, and the elementwise sum of a few."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dsbackend_kernels.backends import implementation
from dsbackend_kernels.checks import check_flat, check_float, check_same_or_apart
from dsbackend_kernels.reductions import reference

MAX_SOURCES = 8


def sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-dim fp32 tensor on their device (the CPU if there are none).

    An inf or NaN anywhere makes the result non-finite, so this is the overflow check too.
    """
    dense, device, has_double = [], None, False
    for tensor in tensors:
        check_float("each of tensors", tensor, device)
        device = tensor.device
        has_double = has_double or tensor.dtype is torch.float64
        dense.append(tensor.contiguous())
    total = torch.zeros((), dtype=torch.float32, device=device or "cpu")
    backend = reference if has_double else implementation(__name__, total)
    backend.sum_of_squares(dense, total)
    return total


def accumulate(out: Tensor, sources: Sequence[Tensor], *, scale: float = 1.0, add: bool = False) -> None:
    """Set `out` to `scale * sum(sources)`, plus its old value if `add`. The sum is taken in fp32, in list order.

    The 1 to 8 sources have one dtype. `out` may have another, and may be one of them.
    """
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise ValueError(f"accumulate takes 1 to {MAX_SOURCES} sources, not {len(sources)}. Sum them in groups.")
    for source in sources:
        has_double = check_flat(out=out, source=source)
        check_same_or_apart(out, "a source", source)
        if source.dtype is not sources[0].dtype:
            raise TypeError(f"The sources must have one dtype, but there are {sources[0].dtype} and {source.dtype}.")
    backend = reference if has_double else implementation(__name__, out)
    backend.accumulate(out, list(sources), scale, bool(add))
