"""Optimizer updates in one pass over memory: scale the gradient, update, and write the low-precision weights.

All take contiguous tensors of one size, update `param` and the state in place, and share three options:

- `grad_scale`, a one-element fp32 tensor on the same device, multiplies the gradient. If it is not finite the call
  changes nothing, and the host never waits to find out.
- `out` also receives the new weights, rounded to nearest. It may be the same memory as `grad`.
- `seed` drives the stochastic rounding of a 16-bit `param` or state. Give a new one at every step.

All but Lamb also take `keep_edits`. With it `out` holds the model's weights on entry, and wherever one is not `param`
rounded, the update starts from that weight: somebody has written to it since the last step.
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


def adam_step(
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
    decoupled: bool = True,
    bias_correction: bool = True,
    grad_scale: Tensor | None = None,
    out: Tensor | None = None,
    seed: int = 0,
    keep_edits: bool = False,
) -> None:
    """torch.optim.AdamW's update, or Adam's if not `decoupled`. `step` counts from 1."""
    backend = _checked_backend(param, grad, out, grad_scale, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    correction1, correction2 = _corrections(beta1, beta2, step) if bias_correction else (1.0, 1.0)
    shrink, l2 = (1 - lr * weight_decay, 0.0) if decoupled else (1.0, weight_decay)
    common = (param, grad, out, grad_scale, noise_key(seed, step), keep_edits)
    step_size, root_scale = lr / correction1, 1 / math.sqrt(correction2)
    backend.adam_step(*common, exp_avg, exp_avg_sq, step_size, beta1, beta2, eps, root_scale, shrink, l2)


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
    """Lion, with decoupled weight decay. As in the paper, the sign of zero is zero."""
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
    """torch.optim.Adagrad's update. The caller folds `lr_decay` into `lr`."""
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
    """torch.optim.SGD's update. At `step` 1 the momentum buffer is set to the gradient, whatever it held."""
    if momentum == 0:
        momentum_buffer = None
    elif momentum_buffer is None:
        raise ValueError(f"momentum is {momentum}, so sgd_step needs a momentum_buffer.")
    state = {} if momentum_buffer is None else {"momentum_buffer": momentum_buffer}
    backend = _checked_backend(param, grad, out, grad_scale, **state)
    common = (param, grad, out, grad_scale, noise_key(seed, step), keep_edits)
    backend.sgd_step(*common, momentum_buffer, lr, momentum, dampening, weight_decay, bool(nesterov), bool(step == 1))


def take_in_edits(param: Tensor, weights: Tensor) -> None:
    """What `keep_edits` does, with no update: set `param` to `weights` wherever it does not round to them."""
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
    """The update of DeepSpeed's FusedLamb, for one whole parameter. Returns the trust ratio as a 0-dim tensor.

    The ratio needs two norms of the whole tensor, so this one reads the weights and the state twice.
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
