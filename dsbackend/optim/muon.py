"""Muon: momentum, made near-orthogonal by Newton-Schulz iteration, for matrices; Adam for everything else."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dsbackend.errors import ConfigError
from dsbackend.optim.kernel_rules import AdamRule, ParamGroup
from dsbackend.optim.optimizers import TensorwiseOptimizer

MUON_DEFAULTS: ParamGroup = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0, "ns_method": "gram"}
ADAM_DEFAULTS: ParamGroup = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}

# Each iteration maps a singular value s to a s + b s^3 + c s^5. These are Keller Jordan's published coefficients.
_A, _B, _C = 3.4445, -4.7750, 2.0315
# Five iterations, in rounds that each touch the full matrix once. More than three in a round are unstable in fp16.
_ROUNDS = {"standard": (1, 1, 1, 1, 1), "gram": (2, 3)}


class Muon(TensorwiseOptimizer):
    """Takes groups that say `"use_muon": True` or `False`; `split_groups` makes them from a model's parameters."""

    def __init__(self, param_groups: Iterable[ParamGroup], adam_w_mode: bool = True) -> None:
        super().__init__(param_groups, {})
        self.adam_w_mode = adam_w_mode

    def add_param_group(self, param_group: ParamGroup) -> None:
        if "use_muon" not in param_group:
            raise ConfigError('Each of Muon\'s parameter groups needs "use_muon": True for matrices, False for Adam.')
        for name, default in (MUON_DEFAULTS if param_group["use_muon"] else ADAM_DEFAULTS).items():
            param_group.setdefault(name, default)
        if param_group.get("ns_method", "gram") not in _ROUNDS:
            raise ConfigError(f"ns_method is {param_group['ns_method']!r}, but it must be 'gram' or 'standard'.")
        if not 0 <= param_group.get("momentum", 0) < 1:
            raise ConfigError(f"momentum is {param_group['momentum']!r}, but it must be at least 0 and below 1.")
        super().add_param_group(param_group)

    def _update(self, group: ParamGroup, param: Tensor, grad: Tensor) -> None:
        if not group["use_muon"]:
            self._apply_rule(AdamRule(decoupled=self.adam_w_mode), group, param, grad)
            return
        if param.ndim < 2:
            raise ConfigError(
                f"A parameter of shape {tuple(param.shape)} is in a group with use_muon, which is for matrices. "
                'Move it to a group with "use_muon": False.'
            )
        momentum = self._state(param, "momentum_buffer").lerp_(grad, 1 - group["momentum"])
        nesterov = grad.lerp(momentum, group["momentum"])
        # A convolution's filters are the rows of one matrix; other leading dimensions (experts) are a batch.
        matrix = nesterov.flatten(1) if nesterov.ndim == 4 else nesterov
        rows, columns = matrix.shape[-2:]
        direction = orthogonalize(matrix, group["ns_method"]).reshape(param.shape)
        lr = float(group["lr"])
        param.mul_(1 - lr * group["weight_decay"]).add_(direction, alpha=-lr * math.sqrt(max(1, rows / columns)))


def orthogonalize(matrix: Tensor, method: str = "gram") -> Tensor:
    """Move the singular values of `matrix` (or of a batch of them) close to 1, and keep its singular vectors."""
    rows, columns = matrix.shape[-2:]
    if rows > columns:
        return orthogonalize(matrix.mT, method).mT
    dtype = _iteration_dtype(matrix.device, method)
    # A gradient may be outside fp16's range until it is normalized.
    wide = matrix.to(torch.float32 if dtype == torch.float16 else dtype)
    wide = (wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)).to(dtype)
    # A square matrix is no larger than its Gram matrix, so long rounds would save nothing.
    for num_iterations in _ROUNDS["standard" if rows == columns else method]:
        wide = _iterate(wide, num_iterations)
    return wide


def _iteration_dtype(device: torch.device, method: str) -> torch.dtype:
    if method == "standard":
        return torch.bfloat16
    # Long rounds need more mantissa than bf16 has, and few CPUs multiply fp16 quickly.
    return torch.float32 if device.type == "cpu" else torch.float16


def _iterate(wide: Tensor, num_iterations: int) -> Tensor:
    """Each iteration multiplies X by a polynomial of X X^T, so several compose on that small square matrix alone."""
    gram = wide @ wide.mT
    term = _B * gram + _C * gram @ gram
    if num_iterations == 1:
        return _A * wide + term @ wide
    product = term.clone()
    product.diagonal(dim1=-2, dim2=-1).add_(_A)
    for _ in range(num_iterations - 1):
        for _side in ("left", "right"):  # Polynomials of one matrix commute.
            gram = _A * gram + term @ gram
        term = _B * gram + _C * gram @ gram
        product = _A * product + term @ product
    return product @ wide


def split_groups(
    groups: list[ParamGroup], names: Mapping[Tensor, str], muon: ParamGroup, adam: ParamGroup
) -> list[ParamGroup]:
    """Split each group into its Muon half and its Adam half. A group's own settings win over `muon` and `adam`."""
    halves = []
    for index, group in enumerate(groups):
        prefix = group.get("name") or (f"group{index}" if len(groups) > 1 else "")
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        trainable = [param for param in given if param.requires_grad]
        for use_muon, label, settings in ((True, "muon", muon), (False, "adam", adam)):
            params = [param for param in trainable if group.get("use_muon", _suits_muon(param, names)) == use_muon]
            if params:
                name = f"{prefix}-{label}-params".removeprefix("-")
                halves.append({**settings, **group, "params": params, "use_muon": use_muon, "name": name})
    return halves


def _suits_muon(param: Tensor, names: Mapping[Tensor, str]) -> bool:
    name = names.get(param, "").lower()
    return len(getattr(param, "ds_shape", param.shape)) >= 2 and "embed" not in name and "lm_head" not in name
