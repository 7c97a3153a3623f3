"""Norms and clipping for programs that do either themselves, with or without Megatron's `mpu`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend.device.current import device_in_use
from dsbackend.parallel.mpu import ModelParallelUnit
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.runtime import Runtime


def is_model_parallel_parameter(p: Tensor) -> bool:
    """Tell whether a parameter is split over the tensor-parallel ranks, by us or by Megatron's layers.

    Args:
        p: The parameter.

    Returns:
        Whether each rank holds another part of it.
    """
    return spec_of(p).is_tensor_parallel


def get_global_norm(norm_list: Iterable[float]) -> float:
    """Combine 2-norms.

    Args:
        norm_list: The norms of some parts.

    Returns:
        The norm of the whole.
    """
    return math.hypot(*norm_list)


@torch.no_grad()
def get_weight_norm(parameters: Tensor | Iterable[Tensor], norm_type: float = 2, mpu: Any = None) -> float:
    """Measure the weights. With an `mpu` or at stage 3, every rank calls it.

    Args:
        parameters: One parameter, or several.
        norm_type: The order of the norm, which may be infinity.
        mpu: Gives the model-parallel group. A parameter that all its ranks hold counts once.

    Returns:
        The norm of all of them as one vector, or -1 if it is not finite.
    """
    norms = []
    for param in _listed(parameters):
        with GatheredParameters(param):
            if _counts_here(mpu, is_model_parallel_parameter(param)):
                norms.append(_norm(param, norm_type))
    total = _total(norms, norm_type, mpu).item()
    return total if math.isfinite(total) else -1


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2, mpu: Any = None
) -> Tensor:
    """Scale the gradients down, in place, to a norm of at most `max_norm`. Every rank calls it.

    Args:
        parameters: One parameter, or several.
        max_norm: The limit.
        norm_type: The order of the norm, which may be infinity.
        mpu: Gives the model-parallel group. A parameter that all its ranks hold counts once.

    Returns:
        The norm before clipping. It is the mean over the data-parallel ranks, whose experts differ.
    """
    params = list(_listed(parameters))
    Runtime.before_clipping(params)
    grads = {param: param.grad for param in params if param.grad is not None}
    # Under ZeRO a `grad` is a placeholder, whose norm covers all tensor-parallel shards already.
    norms = [
        _norm(grad, norm_type)
        for param, grad in grads.items()
        if _counts_here(mpu, is_model_parallel_parameter(param) and type(grad) is Tensor)
    ]
    total = _total(norms, norm_type, mpu)
    if dist.is_initialized():
        group = (mpu or ModelParallelUnit()).get_data_parallel_group()
        dist.all_reduce(total.div_(dist.get_world_size(group)), group=group)
    torch.nn.utils.clip_grads_with_norm_(list(grads), max_norm, total)
    return total


@torch.no_grad()
def get_global_norm_of_tensors(input_tensors: Iterable[Tensor], norm_type: float = 2, mpu: Any = None) -> Tensor:
    """Measure some tensors. With an `mpu`, every rank calls it.

    Args:
        input_tensors: This rank's tensors.
        norm_type: The order of the norm, which may be infinity.
        mpu: Gives the model-parallel group, whose ranks' tensors all count.

    Returns:
        The norm of all of them as one vector, or -1 if it is not finite.
    """
    total = _total([_norm(tensor, norm_type) for tensor in input_tensors], norm_type, mpu)
    return total.nan_to_num(nan=-1, posinf=-1)


@torch.no_grad()
def clip_tensors_by_global_norm(
    input_tensors: Iterable[Tensor],
    max_norm: float = 1.0,
    global_norm: Tensor | float | None = None,
    mpu: Any = None,
    eps: float = 1e-6,
) -> Tensor | float:
    """Scale tensors down, in place, to a norm of at most `max_norm`. Ones that are not finite stay as they are.

    Args:
        input_tensors: This rank's tensors.
        max_norm: The limit.
        global_norm: Their norm, if it is known.
        mpu: As for `get_global_norm_of_tensors`.
        eps: Is added to the norm.

    Returns:
        The norm before clipping.
    """
    tensors = list(input_tensors)
    if global_norm is None:
        global_norm = get_global_norm_of_tensors(tensors, mpu=mpu)
    factor = max_norm / (float(global_norm) + eps)
    for tensor in tensors if 0 <= factor < 1 else ():
        tensor.mul_(factor)
    return global_norm


def _listed(parameters: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else parameters


def _counts_here(mpu: Any, is_split: bool) -> bool:
    return mpu is None or is_split or mpu.get_model_parallel_rank() == 0


def _norm(tensor: Tensor, norm_type: float) -> Tensor:
    return torch.linalg.vector_norm(tensor, float(norm_type), dtype=torch.promote_types(tensor.dtype, torch.float32))


def _total(norms: list[Tensor], norm_type: float, mpu: Any) -> Tensor:
    """The norm of these norms and of the other model-parallel ranks'."""
    zero = torch.zeros((), device=device_in_use())
    total = _norm(torch.stack([zero, *(norm.to(zero) for norm in norms)]), norm_type)
    if mpu is None:
        return total
    group = mpu.get_model_parallel_group()
    by_rank = total.new_empty(dist.get_world_size(group))
    dist.all_gather_into_tensor(by_rank, total.reshape(1), group)
    return _norm(by_rank, norm_type)
