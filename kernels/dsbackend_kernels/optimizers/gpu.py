"""The optimizer updates in Triton. A non-finite `grad_scale` masks every store, so the host never reads it."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsbackend_kernels.launching import blocks, launch, load_float, program_index
from dsbackend_kernels.optimizers import moments

_BLOCK = 1024
_GROUP = tl.constexpr(moments.BLOCK)  # The elements that share an exponent.


@triton.jit
def _begin(grad_scale, size, BLOCK: tl.constexpr):
    """This program's offsets, which of them to touch, and the gradient's scale."""
    at = program_index() * BLOCK + tl.arange(0, BLOCK)
    scale = 1.0
    if grad_scale is not None:
        scale = tl.load(grad_scale)
        size = tl.where(tl.abs(scale) < float("inf"), size, 0)
    return at, at < size, scale


@triton.jit
def _read_param(param, out, at, mask, KEEP_EDITS: tl.constexpr):
    values = load_float(param + at, mask)
    if KEEP_EDITS:
        current = load_float(out + at, mask)
        values = tl.where(values.to(out.dtype.element_ty).to(tl.float32) == current, values, current)
    return values


@triton.jit
def _noise(at, key, SLOT: tl.constexpr):
    noise = (at + key).to(tl.uint32)
    noise = (noise ^ (noise >> 16)) * 0x21F0AAAD
    noise = (noise ^ (noise >> 15)) * 0x735A2D97
    return (noise ^ (noise >> 15)) >> (8 * SLOT)


@triton.jit
def _write_state(tensor, at, mask, values, key, SLOT: tl.constexpr):
    """Returns the values as stored. noise.py defines the rounding."""
    if tensor.dtype.element_ty != tl.float32:
        noise = _noise(at, key, SLOT)
        if tensor.dtype.element_ty == tl.bfloat16:
            bits = (values.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16 << 16
            rounded = bits.to(tl.float32, bitcast=True)
        else:
            lift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
            bits = ((values + lift).to(tl.uint32, bitcast=True) + (noise & 0x1FFF)) >> 13 << 13
            rounded = bits.to(tl.float32, bitcast=True) - lift
        values = tl.where(values == values, rounded, values)
    tl.store(tensor + at, values, mask=mask)
    return values


@triton.jit
def _read_moment(tensor, exponents, at, mask, NUM_CODES: tl.constexpr):
    """moments.py defines the codes."""
    if exponents is None:
        values = load_float(tensor + at, mask)
    else:
        codes = tl.load(tensor + at, mask=mask, other=0).to(tl.int32)
        base = (tl.load(exponents + at // _GROUP, mask=mask, other=0).to(tl.int32) + 1) * 8 - NUM_CODES
        magnitudes = codes & (NUM_CODES - 1)
        bits = tl.where(magnitudes == 0, 0, (magnitudes + base) << 20) | (codes - magnitudes) << 24
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _write_moment(
    tensor, exponents, at, mask, values, key, SLOT: tl.constexpr, NUM_CODES: tl.constexpr, BLOCK: tl.constexpr
):
    if exponents is None:
        _write_state(tensor, at, mask, values, key, SLOT)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.minimum(
            (((bits & 0x7FFFFFFF) + ((_noise(at, key, SLOT) & 0xFFFF) << 4)) >> 20).to(tl.int32), 0x7FF
        )
        groups = tl.reshape(rounded, (BLOCK // _GROUP, _GROUP))
        largest = tl.reshape(tl.broadcast_to(tl.max(groups, 1)[:, None] >> 3, (BLOCK // _GROUP, _GROUP)), (BLOCK,))
        codes = tl.where(rounded == 0, 0, tl.maximum(rounded - ((largest + 1) * 8 - NUM_CODES), NUM_CODES // 256))
        if NUM_CODES == 128:
            codes |= (bits >> 24 & 0x80).to(tl.int32)
        tl.store(tensor + at, codes.to(tl.uint8), mask=mask)
        tl.debug_barrier()  # Other threads read the exponent that one thread writes.
        tl.store(exponents + at // _GROUP, largest.to(tl.uint8), mask=mask & (at % _GROUP == 0))


@triton.jit
def _write_param(param, out, at, mask, values, key):
    stored = _write_state(param, at, mask, values, key, 0)
    if out is not None:
        tl.store(out + at, stored, mask=mask)


@triton.jit
def _add_scaled(base, values, factor):
    """A factor of zero adds nothing, even of an infinite value."""
    return tl.where(factor == 0, base, base + values * factor)


@triton.jit
def _blend(start, end, weight):
    return tl.where(weight < 0.5, start + (end - start) * weight, end - (end - start) * (1 - weight))


@triton.jit(do_not_specialize=["key"])
def _adam_step_kernel(
    param, grad, out, grad_scale, key, size, exp_avg, exp_avg_exponents, exp_avg_sq, exp_avg_sq_exponents,
    step_size, new1, old2, new2, eps, root_scale, shrink, l2, KEEP_EDITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, scale = _begin(grad_scale, size, BLOCK)
    weights = _read_param(param, out, at, mask, KEEP_EDITS)
    gradient = _add_scaled(load_float(grad + at, mask) * scale, weights, l2)
    mean = _blend(_read_moment(exp_avg, exp_avg_exponents, at, mask, 128), gradient, new1)
    square = _read_moment(exp_avg_sq, exp_avg_sq_exponents, at, mask, 256) * old2 + gradient * new2 * gradient
    _write_moment(exp_avg, exp_avg_exponents, at, mask, mean, key, 1, 128, BLOCK)
    _write_moment(exp_avg_sq, exp_avg_sq_exponents, at, mask, square, key, 2, 256, BLOCK)
    change = tl.div_rn(mean * step_size, tl.sqrt_rn(square) * root_scale + eps)
    _write_param(param, out, at, mask, weights * shrink - change, key)


@triton.jit(do_not_specialize=["key"])
def _lion_step_kernel(
    param, grad, out, grad_scale, key, size, exp_avg, lr, new1, new2, shrink,
    KEEP_EDITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, scale = _begin(grad_scale, size, BLOCK)
    weights = _read_param(param, out, at, mask, KEEP_EDITS)
    gradient = load_float(grad + at, mask) * scale
    mean = load_float(exp_avg + at, mask)
    direction = _blend(mean, gradient, new1)
    change = tl.where(direction > 0, lr, tl.where(direction < 0, -lr, 0.0))
    _write_state(exp_avg, at, mask, _blend(mean, gradient, new2), key, 1)
    _write_param(param, out, at, mask, weights * shrink - change, key)


@triton.jit(do_not_specialize=["key"])
def _adagrad_step_kernel(
    param, grad, out, grad_scale, key, size, square_sum, lr, eps, l2,
    KEEP_EDITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, scale = _begin(grad_scale, size, BLOCK)
    weights = _read_param(param, out, at, mask, KEEP_EDITS)
    gradient = _add_scaled(load_float(grad + at, mask) * scale, weights, l2)
    total = load_float(square_sum + at, mask) + gradient * gradient
    _write_state(square_sum, at, mask, total, key, 1)
    _write_param(param, out, at, mask, weights - tl.div_rn(gradient * lr, tl.sqrt_rn(total) + eps), key)


@triton.jit(do_not_specialize=["key"])
def _sgd_step_kernel(
    param, grad, out, grad_scale, key, size, buffer, lr, momentum, undamped, l2,
    NESTEROV: tl.constexpr, FIRST: tl.constexpr, KEEP_EDITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, scale = _begin(grad_scale, size, BLOCK)
    weights = _read_param(param, out, at, mask, KEEP_EDITS)
    direction = _add_scaled(load_float(grad + at, mask) * scale, weights, l2)
    if buffer is not None:
        velocity = direction if FIRST else load_float(buffer + at, mask) * momentum + direction * undamped
        _write_state(buffer, at, mask, velocity, key, 1)
        direction = direction + velocity * momentum if NESTEROV else velocity
    _write_param(param, out, at, mask, _add_scaled(weights, direction, -lr), key)


@triton.jit
def _lamb_direction(weights, mean, square, inner_eps, outer_eps, weight_decay):
    return tl.div_rn(mean, tl.sqrt_rn(square + inner_eps) + outer_eps) + weights * weight_decay


@triton.jit(do_not_specialize=["key"])
def _lamb_moments_kernel(
    param, grad, grad_scale, key, size, exp_avg, exp_avg_sq, squares,
    new1, old2, new2, inner_eps, outer_eps, weight_decay, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, scale = _begin(grad_scale, size, BLOCK)
    weights = load_float(param + at, mask)
    gradient = load_float(grad + at, mask) * scale
    mean = _blend(load_float(exp_avg + at, mask), gradient, new1)
    square = load_float(exp_avg_sq + at, mask) * old2 + gradient * new2 * gradient
    mean = _write_state(exp_avg, at, mask, mean, key, 1)
    square = _write_state(exp_avg_sq, at, mask, square, key, 2)
    direction = tl.where(mask, _lamb_direction(weights, mean, square, inner_eps, outer_eps, weight_decay), 0.0)
    tl.store(squares + 2 * program_index(), tl.sum(weights * weights))
    tl.store(squares + 2 * program_index() + 1, tl.sum(direction * direction))


@triton.jit(do_not_specialize=["key"])
def _lamb_step_kernel(
    param, out, grad_scale, key, size, exp_avg, exp_avg_sq, squares, ratio,
    step_size, inner_eps, outer_eps, weight_decay, min_ratio, max_ratio, BLOCK: tl.constexpr,
):  # fmt: skip
    at, mask, _ = _begin(grad_scale, size, BLOCK)
    weight_squares, direction_squares = tl.load(squares), tl.load(squares + 1)
    trust = tl.minimum(tl.maximum(tl.sqrt_rn(tl.div_rn(weight_squares, direction_squares)), min_ratio), max_ratio)
    trust = tl.where((weight_squares != 0) & (direction_squares != 0), trust, 1.0)
    tl.store(ratio, trust, mask=program_index() == 0)
    weights = load_float(param + at, mask)
    mean, square = load_float(exp_avg + at, mask), load_float(exp_avg_sq + at, mask)
    direction = _lamb_direction(weights, mean, square, inner_eps, outer_eps, weight_decay)
    _write_param(param, out, at, mask, weights - direction * (step_size * trust), key)


def _grid(param: Tensor) -> tuple[int]:
    return (blocks(param.numel(), _BLOCK),)


def _floats(*numbers: float) -> list[float]:
    """Triton compiles a kernel anew for an argument that arrives as an int."""
    return [float(number) for number in numbers]


def _options(keep_edits: bool, out: Tensor | None) -> dict[str, int]:
    return {"KEEP_EDITS": keep_edits and out is not None, "BLOCK": _BLOCK}


def adam_step(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int, keep_edits: bool,
    exp_avg: Tensor, exp_avg_exponents: Tensor | None, exp_avg_sq: Tensor, exp_avg_sq_exponents: Tensor | None,
    step_size: float, beta1: float, beta2: float, eps: float, root_scale: float, shrink: float, l2: float,
) -> None:  # fmt: skip
    state = (exp_avg, exp_avg_exponents, exp_avg_sq, exp_avg_sq_exponents)
    tensors = (param, grad, out, grad_scale, key, param.numel(), *state)
    numbers = _floats(step_size, 1 - beta1, beta2, 1 - beta2, eps, root_scale, shrink, l2)
    launch(_adam_step_kernel, _grid(param), *tensors, *numbers, **_options(keep_edits, out))


def lion_step(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int, keep_edits: bool,
    exp_avg: Tensor, lr: float, beta1: float, beta2: float, shrink: float,
) -> None:  # fmt: skip
    tensors = (param, grad, out, grad_scale, key, param.numel(), exp_avg)
    launch(
        _lion_step_kernel,
        _grid(param),
        *tensors,
        *_floats(lr, 1 - beta1, 1 - beta2, shrink),
        **_options(keep_edits, out),
    )


def adagrad_step(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int, keep_edits: bool,
    square_sum: Tensor, lr: float, eps: float, l2: float,
) -> None:  # fmt: skip
    tensors = (param, grad, out, grad_scale, key, param.numel(), square_sum)
    launch(_adagrad_step_kernel, _grid(param), *tensors, *_floats(lr, eps, l2), **_options(keep_edits, out))


def sgd_step(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int, keep_edits: bool,
    buffer: Tensor | None, lr: float, momentum: float, dampening: float, l2: float, nesterov: bool, first: bool,
) -> None:  # fmt: skip
    tensors = (param, grad, out, grad_scale, key, param.numel(), buffer)
    numbers = _floats(lr, momentum, 1 - dampening, l2)
    launch(
        _sgd_step_kernel, _grid(param), *tensors, *numbers, NESTEROV=nesterov, FIRST=first, **_options(keep_edits, out)
    )


def lamb_step(
    param: Tensor, grad: Tensor, out: Tensor | None, grad_scale: Tensor | None, key: int,
    exp_avg: Tensor, exp_avg_sq: Tensor, ratio: Tensor,
    step_size: float, beta1: float, beta2: float, inner_eps: float, outer_eps: float, weight_decay: float,
    min_ratio: float, max_ratio: float,
) -> None:  # fmt: skip
    grid = _grid(param)
    squares = ratio.new_empty(*grid, 2)
    state = (grad_scale, key, param.numel(), exp_avg, exp_avg_sq)
    numbers = _floats(1 - beta1, beta2, 1 - beta2, inner_eps, outer_eps, weight_decay)
    launch(_lamb_moments_kernel, grid, param, grad, *state, squares, *numbers, BLOCK=_BLOCK)
    numbers = _floats(step_size, inner_eps, outer_eps, weight_decay, min_ratio, max_ratio)
    launch(_lamb_step_kernel, grid, param, out, *state, squares.sum(0), ratio, *numbers, BLOCK=_BLOCK)
