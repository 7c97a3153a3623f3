"""Optimizer updates in one pass over memory: scale the gradient, update, and write the low-precision weights.

The host never waits for a kernel. One that finds `grad_scale` not finite skips the step by itself.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.backends import implementation
from dsbackend_kernels.checks import check_flat, check_float, check_same_or_apart
from dsbackend_kernels.noise import noise_key
from dsbackend_kernels.optimizers import reference
from dsbackend_kernels.optimizers.moments import BLOCK, QuantizedMoment


def adam_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor | QuantizedMoment,
    exp_avg_sq: Tensor | QuantizedMoment,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
    decoupled: bool = True,
    bias_correction: bool = True,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
    keep_edits: bool = False,
) -> None:
    """The update of torch.optim.AdamW, or of Adam.

    Args:
        param: The weights or their master copy, updated in place. All tensors are contiguous and of one size.
        grad: The gradient.
        exp_avg: The first moment.
        exp_avg_sq: The second moment. Both may be quantized, if the size is a multiple of 16.
        lr: The learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        eps: Added to the denominator.
        weight_decay: The weight decay.
        step: The number of this step, counted from 1.
        decoupled: If False, weight decay is added to the gradient, as in Adam.
        bias_correction: Whether to correct the moments for starting at zero.
        grad_scale: One fp32 element that multiplies the gradient. If it is not finite, nothing changes.
        out: Also receives the new weights, rounded to nearest. It may be the memory of `grad`.
        seed: Drives the stochastic rounding of 16-bit weights and state. Give a new one at each step.
        keep_edits: Whether to start from `out` wherever that is not `param` rounded.
    """
    correction1, correction2 = _corrections(beta1, beta2, step) if bias_correction else (1.0, 1.0)
    shrink, l2 = (1 - lr * weight_decay, 0.0) if decoupled else (1.0, weight_decay)
    common = (param, grad, out, grad_scale, noise_key(seed, step), keep_edits)
    step_size, root_scale = lr / correction1, 1 / math.sqrt(correction2)
    numbers = (step_size, beta1, beta2, eps, root_scale, shrink, l2)
    if not isinstance(exp_avg, QuantizedMoment) and not isinstance(exp_avg_sq, QuantizedMoment):
        backend = _checked_backend(param, grad, out, grad_scale, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        backend.adam_step(*common, exp_avg, None, exp_avg_sq, None, *numbers)
    else:
        moments = (*_checked_moment("exp_avg", exp_avg, param), *_checked_moment("exp_avg_sq", exp_avg_sq, param))
        _checked_backend(param, grad, out, grad_scale).adam_step(*common, *moments, *numbers)


def lion_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
    keep_edits: bool = False,
) -> None:
    """Lion's update, with decoupled weight decay. As in the paper, the sign of zero is zero.

    Args:
        param: The weights or their master copy, updated in place. All tensors are contiguous and of one size.
        grad: The gradient.
        exp_avg: The momentum.
        lr: The learning rate.
        beta1: The momentum's weight in the update's direction.
        beta2: The decay of the momentum.
        weight_decay: The weight decay.
        grad_scale: One fp32 element that multiplies the gradient. If it is not finite, nothing changes.
        out: Also receives the new weights, rounded to nearest. It may be the memory of `grad`.
        seed: Drives the stochastic rounding of 16-bit weights and state. Give a new one at each step.
        keep_edits: Whether to start from `out` wherever that is not `param` rounded.
    """
    backend = _checked_backend(param, grad, out, grad_scale, exp_avg=exp_avg)
    backend.lion_step(
        param, grad, out, grad_scale, noise_key(seed), keep_edits, exp_avg, lr, beta1, beta2, 1 - lr * weight_decay
    )


def adagrad_step(
    param: Tensor,
    grad: Tensor,
    sum: Tensor,
    *,
    lr: float,
    eps: float,
    weight_decay: float,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
    keep_edits: bool = False,
) -> None:
    """The update of torch.optim.Adagrad. The caller folds `lr_decay` into `lr`.

    Args:
        param: The weights or their master copy, updated in place. All tensors are contiguous and of one size.
        grad: The gradient.
        sum: The sum of the squared gradients.
        lr: The learning rate.
        eps: Added to the denominator.
        weight_decay: The weight decay.
        grad_scale: One fp32 element that multiplies the gradient. If it is not finite, nothing changes.
        out: Also receives the new weights, rounded to nearest. It may be the memory of `grad`.
        seed: Drives the stochastic rounding of 16-bit weights and state. Give a new one at each step.
        keep_edits: Whether to start from `out` wherever that is not `param` rounded.
    """
    backend = _checked_backend(param, grad, out, grad_scale, sum=sum)
    backend.adagrad_step(param, grad, out, grad_scale, noise_key(seed), keep_edits, sum, lr, eps, weight_decay)


def sgd_step(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    *,
    lr: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    weight_decay: float,
    step: int,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
    keep_edits: bool = False,
) -> None:
    """The update of torch.optim.SGD.

    Args:
        param: The weights or their master copy, updated in place. All tensors are contiguous and of one size.
        grad: The gradient.
        momentum_buffer: The velocity, which `step` 1 sets to the gradient. It may be None if `momentum` is 0.
        lr: The learning rate.
        momentum: The decay of the velocity.
        dampening: The share of the gradient that the velocity leaves out.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The weight decay.
        step: The number of this step, counted from 1.
        grad_scale: One fp32 element that multiplies the gradient. If it is not finite, nothing changes.
        out: Also receives the new weights, rounded to nearest. It may be the memory of `grad`.
        seed: Drives the stochastic rounding of 16-bit weights and state. Give a new one at each step.
        keep_edits: Whether to start from `out` wherever that is not `param` rounded.
    """
    if momentum == 0:
        momentum_buffer = None
    elif momentum_buffer is None:
        raise ValueError(f"momentum is {momentum}, so sgd_step needs a momentum_buffer.")
    state = {} if momentum_buffer is None else {"momentum_buffer": momentum_buffer}
    backend = _checked_backend(param, grad, out, grad_scale, **state)
    common = (param, grad, out, grad_scale, noise_key(seed, step), keep_edits)
    backend.sgd_step(*common, momentum_buffer, lr, momentum, dampening, weight_decay, bool(nesterov), bool(step == 1))


def take_in_edits(param: Tensor, weights: Tensor) -> None:
    """Set `param` to `weights` wherever it does not round to them, because somebody has written to those weights."""
    options: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "weight_decay": 0, "step": 1}
    sgd_step(param, weights, None, lr=0, out=weights, keep_edits=True, **options)


def lamb_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    max_coeff: float = 10.0,
    min_coeff: float = 0.01,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
) -> Tensor:
    """The update of DeepSpeed's FusedLamb, for one full parameter.

    The trust ratio needs two norms of the full tensor, so this kernel reads the weights and the state twice.

    Args:
        param: The weights or their master copy, updated in place. All tensors are contiguous and of one size.
        grad: The gradient.
        exp_avg: The first moment.
        exp_avg_sq: The second moment.
        lr: The learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        eps: Added to the denominator.
        weight_decay: The weight decay.
        step: The number of this step, counted from 1.
        bias_correction: Whether to correct the moments for starting at zero.
        eps_inside_sqrt: Whether `eps` is added before the square root.
        max_coeff: The largest trust ratio.
        min_coeff: The smallest trust ratio.
        grad_scale: One fp32 element that multiplies the gradient. If it is not finite, nothing changes.
        out: Also receives the new weights, rounded to nearest. It may be the memory of `grad`.
        seed: Drives the stochastic rounding of 16-bit weights and state. Give a new one at each step.

    Returns:
        The trust ratio, as a tensor with no dimensions.
    """
    backend = _checked_backend(param, grad, out, grad_scale, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    correction1, correction2 = _corrections(beta1, beta2, step) if bias_correction else (1.0, 1.0)
    step_size = lr * math.sqrt(correction2) / correction1
    inner_eps, outer_eps = (eps, 0.0) if eps_inside_sqrt else (0.0, eps)
    ratio = torch.ones((), dtype=torch.float32, device=param.device)
    tensors = (param, grad, out, grad_scale, noise_key(seed, step), exp_avg, exp_avg_sq, ratio)
    backend.lamb_step(*tensors, step_size, beta1, beta2, inner_eps, outer_eps, weight_decay, min_coeff, max_coeff)
    return ratio


def _corrections(beta1: float, beta2: float, step: int) -> tuple[float, float]:
    if step < 1:
        raise ValueError(f"step is {step}, but it counts from 1.")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"The betas are ({beta1}, {beta2}); each must be at least 0 and less than 1.")
    return 1 - beta1**step, 1 - beta2**step


def _checked_moment(name: str, moment: Tensor | QuantizedMoment, param: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(moment, QuantizedMoment) or moment.is_signed != (name == "exp_avg"):
        raise TypeError("If one moment is quantized, both must be, and only exp_avg has a sign.")
    for tensor, size in ((moment.codes, 1), (moment.exponents, BLOCK)):
        fits = tensor.numel() * size == param.numel() and tensor.is_contiguous()
        if not fits or tensor.dtype is not torch.uint8 or tensor.device != param.device:
            raise ValueError(
                f"{name} needs a uint8 code for each element, and an exponent for each {BLOCK}, beside param."
            )
    return moment.codes, moment.exponents


def _checked_backend(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, **state: Tensor
) -> ModuleType:
    if out is None:
        has_double = check_flat(param=param, grad=grad, **state)
    else:
        has_double = check_flat(param=param, grad=grad, out=out, **state)
        check_same_or_apart(out, "grad", grad)
    if grad_scale is not None:
        check_float("grad_scale", grad_scale, param.device)
        if grad_scale.dtype is not torch.float32 or grad_scale.numel() != 1:
            raise ValueError(f"grad_scale must be one float32, not {grad_scale.numel()} of {grad_scale.dtype}.")
    return reference if has_double else implementation(__name__, param)
