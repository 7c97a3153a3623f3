"""The optimizer updates in plain torch. They work piece by piece, so that temporaries stay small."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dsbackend_kernels.noise import noise_bits, round_stochastically
from dsbackend_kernels.optimizers.moments import QuantizedMoment
from dsbackend_kernels.pieces import pieces


@dataclass
class _Piece:
    """One range of a step's tensors. It reads in at least fp32, and writes unless the step is skipped."""

    param: Tensor
    grad: Tensor
    out: Tensor | None
    grad_scale: Tensor | None
    key: int
    span: slice

    def read(self, tensor: Tensor | QuantizedMoment) -> Tensor:
        values = tensor.view(-1)[self.span] if isinstance(tensor, Tensor) else tensor[self.span].dequantize()
        return values.to(torch.promote_types(self.param.dtype, torch.float32))

    def read_param(self, keep_edits: bool) -> Tensor:
        values = self.read(self.param)
        if not keep_edits or self.out is None:
            return values
        current = self.out.view(-1)[self.span]
        return torch.where(values.to(current.dtype) == current, values, current)

    def read_grad(self) -> Tensor:
        grad = self.read(self.grad)
        return grad if self.grad_scale is None else grad * self.grad_scale

    def write_state(self, tensor: Tensor, values: Tensor, slot: int) -> Tensor:
        """Returns the values as stored. `slot` (0 to 2) picks which of the random bits round them."""
        if tensor.itemsize == 2:
            values = round_stochastically(values, tensor.dtype, self._bits >> (8 * slot))
        self._write(tensor.view(-1)[self.span], values)
        return values

    def write_moment(self, moment: Tensor | QuantizedMoment, values: Tensor, slot: int) -> None:
        if isinstance(moment, Tensor):
            self.write_state(moment, values, slot)
            return
        part = moment[self.span]
        codes, exponents = part.quantize(values, self._bits >> (8 * slot))
        self._write(part.codes, codes)
        self._write(part.exponents, exponents)

    def write_param(self, values: Tensor) -> None:
        stored = self.write_state(self.param, values, slot=0)
        if self.out is not None:
            self._write(self.out.view(-1)[self.span], stored)

    @functools.cached_property
    def _bits(self) -> Tensor:
        return noise_bits(self.key, self.span.start, self.span.stop, self.param.device)

    def _write(self, target: Tensor, values: Tensor) -> None:
        if self.grad_scale is not None and not target.is_cpu:
            values = torch.where(self.grad_scale.isfinite(), values.to(target.dtype), target)
        target.copy_(values)


def _pieces(param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int) -> Iterator[_Piece]:
    if grad_scale is not None and grad_scale.is_cpu and not grad_scale.isfinite():
        return
    for span in pieces(param):
        yield _Piece(param, grad, out, grad_scale, key, span)


def _add_scaled(base: Tensor, values: Tensor, factor: float) -> Tensor:
    """A factor of zero adds nothing, even of an infinite value."""
    return base.add(values, alpha=factor) if factor else base


@torch.no_grad()
def adam_step(
    param: Tensor,
    grad: Tensor,
    out: Tensor | None,
    grad_scale: Tensor | None,
    key: int,
    keep_edits: bool,
    exp_avg: Tensor,
    exp_avg_exponents: Tensor | None,
    exp_avg_sq: Tensor,
    exp_avg_sq_exponents: Tensor | None,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    root_scale: float,
    shrink: float,
    l2: float,
) -> None:
    first = exp_avg if exp_avg_exponents is None else QuantizedMoment(exp_avg, exp_avg_exponents, True)
    second = exp_avg_sq if exp_avg_sq_exponents is None else QuantizedMoment(exp_avg_sq, exp_avg_sq_exponents, False)
    for piece in _pieces(param, grad, out, grad_scale, key):
        weights, gradient = piece.read_param(keep_edits), piece.read_grad()
        gradient = _add_scaled(gradient, weights, l2)
        mean = piece.read(first).lerp(gradient, 1 - beta1)
        square = (piece.read(second) * beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = square.sqrt().mul_(root_scale).add_(eps)
        piece.write_moment(first, mean, slot=1)
        piece.write_moment(second, square, slot=2)
        piece.write_param((weights * shrink).addcdiv_(mean, denominator, value=-step_size))


@torch.no_grad()
def lion_step(
    param: Tensor,
    grad: Tensor,
    out: Tensor | None,
    grad_scale: Tensor | None,
    key: int,
    keep_edits: bool,
    exp_avg: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    shrink: float,
) -> None:
    for piece in _pieces(param, grad, out, grad_scale, key):
        gradient, mean = piece.read_grad(), piece.read(exp_avg)
        direction = mean.lerp(gradient, 1 - beta1).sign_()
        piece.write_state(exp_avg, mean.lerp(gradient, 1 - beta2), slot=1)
        piece.write_param((piece.read_param(keep_edits) * shrink).sub_(direction, alpha=lr))


@torch.no_grad()
def adagrad_step(
    param: Tensor,
    grad: Tensor,
    out: Tensor | None,
    grad_scale: Tensor | None,
    key: int,
    keep_edits: bool,
    square_sum: Tensor,
    lr: float,
    eps: float,
    l2: float,
) -> None:
    for piece in _pieces(param, grad, out, grad_scale, key):
        weights = piece.read_param(keep_edits)
        gradient = _add_scaled(piece.read_grad(), weights, l2)
        total = piece.read(square_sum).addcmul(gradient, gradient)
        piece.write_state(square_sum, total, slot=1)
        piece.write_param(weights.addcdiv(gradient, total.sqrt().add_(eps), value=-lr))


@torch.no_grad()
def sgd_step(
    param: Tensor,
    grad: Tensor,
    out: Tensor | None,
    grad_scale: Tensor | None,
    key: int,
    keep_edits: bool,
    buffer: Tensor | None,
    lr: float,
    momentum: float,
    dampening: float,
    l2: float,
    nesterov: bool,
    first: bool,
) -> None:
    for piece in _pieces(param, grad, out, grad_scale, key):
        weights = piece.read_param(keep_edits)
        direction = _add_scaled(piece.read_grad(), weights, l2)
        if buffer is not None:
            velocity = direction if first else (piece.read(buffer) * momentum).add_(direction, alpha=1 - dampening)
            piece.write_state(buffer, velocity, slot=1)
            direction = direction.add(velocity, alpha=momentum) if nesterov else velocity
        piece.write_param(_add_scaled(weights, direction, -lr))


@torch.no_grad()
def lamb_step(
    param: Tensor,
    grad: Tensor,
    out: Tensor | None,
    grad_scale: Tensor | None,
    key: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    ratio: Tensor,
    step_size: float,
    beta1: float,
    beta2: float,
    inner_eps: float,
    outer_eps: float,
    weight_decay: float,
    min_ratio: float,
    max_ratio: float,
) -> None:
    def direction(piece: _Piece) -> Tensor:
        denominator = (piece.read(exp_avg_sq) + inner_eps).sqrt_().add_(outer_eps)
        return (piece.read(exp_avg) / denominator).add_(piece.read(param), alpha=weight_decay)

    weight_squares = direction_squares = torch.zeros_like(ratio)
    for piece in _pieces(param, grad, out, grad_scale, key):
        gradient = piece.read_grad()
        square = (piece.read(exp_avg_sq) * beta2).addcmul_(gradient, gradient, value=1 - beta2)
        piece.write_state(exp_avg, piece.read(exp_avg).lerp(gradient, 1 - beta1), slot=1)
        piece.write_state(exp_avg_sq, square, slot=2)
        weight_squares = weight_squares + piece.read(param).square().sum()
        direction_squares = direction_squares + direction(piece).square().sum()

    trust = trust_ratio(weight_squares, direction_squares, grad_scale, min_ratio, max_ratio)
    ratio.copy_(trust)
    for piece in _pieces(param, grad, out, grad_scale, key):
        piece.write_param(piece.read(param) - (step_size * trust) * direction(piece))


def trust_ratio(
    weight_squares: Tensor, direction_squares: Tensor, grad_scale: Tensor | None, low: float, high: float
) -> Tensor:
    """Lamb's ratio of the two norms. It is 1 if either is zero, or if the step is skipped."""
    defined = (weight_squares != 0) & (direction_squares != 0)
    if grad_scale is not None:
        defined &= grad_scale.isfinite().view(())
    return torch.where(defined, (weight_squares / direction_squares).sqrt().clamp(low, high), 1.0)
