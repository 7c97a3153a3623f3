"""Every layer kernel with inputs for it and an oracle: the torch ops that it replaces, written out independently."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import dsbackend_kernels as kernels


@dataclass
class Case:
    kernel: Callable
    oracle: Callable
    make: Callable  # (rows, width) -> CPU tensors. The float ones are cast to the dtype under test.
    constants: tuple[int, ...] = ()  # Which float inputs take no gradient.

    def inputs(self, rows, width, dtype, device):
        tensors = self.make(rows, width)
        return [tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in tensors]

    def run(self, function, inputs, dtype=None):
        """The outputs, then the gradients of a fixed random projection of them."""
        inputs = [tensor.detach().to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs]
        floats = [x for index, x in enumerate(inputs) if x.is_floating_point() and index not in self.constants]
        for tensor in floats:
            tensor.requires_grad_()
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        generator = torch.Generator().manual_seed(1)
        # Exact in every dtype, and not contiguous.
        grads = [(torch.randint(1, 32, (*y.shape, 2), generator=generator) / 8 - 2).to(y)[..., 0] for y in outputs]
        return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, floats, grads))


def _shapes(*kinds):
    """Random inputs: a matrix for each "m", and a vector for each "v"."""
    return lambda rows, width: [torch.randn((rows, width) if kind == "m" else (width,)) for kind in kinds]


def _labels(rows, width):
    labels = torch.randint(width, (rows,))
    labels[1::3] = -100
    return labels


def _logits(rows, width):
    return [torch.randn(rows, width) * 3, _labels(rows, width)]


def _head(rows, width):
    return [torch.randn(rows, 24), torch.randn(width, 24) / 2, torch.randn(width), _labels(rows, width)]


def _heads(rows, width, batch=1):
    dim = width % 200 // 2 * 2 + 2
    q, k = torch.randn(2, rows, 3, dim).transpose(1, 2), torch.randn(2, 1, rows, dim)
    return [q, k, torch.randn(batch, rows, dim).cos(), torch.randn(batch, rows, dim).sin()]


def _scores(rows, width):
    mask = torch.rand(2, 1, rows, width) < 0.3
    mask[:, :, :1] = True
    return [torch.randn(2, 3, rows, width) * 3, mask]


def _rotated(q, k, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotate(q), rotate(k)


def _masked_softmax(x, mask):
    return (x * 0.5).masked_fill(mask, torch.finfo(x.dtype).min).softmax(-1) * ~mask


def _causal_softmax(x):
    queries, keys = (torch.arange(-size, 0, device=x.device) for size in x.shape[-2:])
    return _masked_softmax(x, keys > queries[:, None])


def _loss(logits, labels, softcap=None, **options):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy((logits / softcap).tanh() * softcap if softcap else logits, labels, **options)


def _loss_cases(name, **options):
    yield name, Case(partial(kernels.cross_entropy, **options), partial(_loss, **options), _logits)
    yield (
        f"linear_{name}",
        Case(
            lambda x, weight, bias, labels: kernels.linear_cross_entropy(x, weight, labels, bias=bias, **options),
            lambda x, weight, bias, labels: _loss(F.linear(x, weight, bias), labels, **options),
            _head,
        ),
    )


def _gelu_cases(approximate):
    gelu = partial(F.gelu, approximate=approximate)
    geglu, bias_gelu = (partial(kernel, approximate=approximate) for kernel in (kernels.geglu, kernels.bias_gelu))
    yield f"geglu-{approximate}", Case(geglu, lambda gate, up: gelu(gate) * up, _shapes("m", "m"))
    yield f"bias_gelu-{approximate}", Case(bias_gelu, lambda x, bias: gelu(x + bias), _shapes("m", "v"))


CASES = {
    "rms_norm": Case(
        lambda x, w: kernels.rms_norm(x, w, 1e-5), lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), _shapes("m", "v")
    ),
    "rms_norm-offset-residual": Case(
        lambda x, r, w: kernels.rms_norm(x, w, 1e-5, residual=r, offset=1),
        lambda x, r, w: (F.rms_norm(x + r, w.shape, w + 1, 1e-5), x + r),
        _shapes("m", "m", "v"),
    ),
    "layer_norm": Case(
        lambda x, w, b: kernels.layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        _shapes("m", "v", "v"),
    ),
    "layer_norm-bare-residual": Case(
        lambda x, r: kernels.layer_norm(x, None, None, 1e-5, residual=r),
        lambda x, r: (F.layer_norm(x + r, x.shape[-1:]), x + r),
        _shapes("m", "m"),
    ),
    "swiglu": Case(kernels.swiglu, lambda gate, up: F.silu(gate) * up, _shapes("m", "m")),
    **dict(_gelu_cases("none")),
    **dict(_gelu_cases("tanh")),
    "bias_dropout_add": Case(
        partial(kernels.bias_dropout_add, p=0.5, training=False), lambda x, b, r: x + b + r, _shapes("m", "v", "m")
    ),
    "rotary": Case(kernels.rotary, _rotated, _heads, constants=(2, 3)),
    "rotary-batched": Case(kernels.rotary, _rotated, partial(_heads, batch=2), constants=(2, 3)),
    "scaled_masked_softmax": Case(partial(kernels.scaled_masked_softmax, scale=0.5), _masked_softmax, _scores),
    "scaled_causal_softmax": Case(
        partial(kernels.scaled_causal_softmax, scale=0.5), _causal_softmax, lambda *size: _scores(*size)[:1]
    ),
    **dict(_loss_cases("cross_entropy")),
    **dict(_loss_cases("cross_entropy-smoothed", label_smoothing=0.1, reduction="sum")),
    **dict(_loss_cases("cross_entropy-capped", softcap=5.0, reduction="none")),
}


def assert_as_accurate_as_torch(case, inputs, function=None):
    """Each result's distance from fp64 is within twice torch's own in this dtype, plus one rounding."""
    dtype = inputs[0].dtype
    results = zip(
        case.run(function or case.kernel, inputs, dtype),
        case.run(case.oracle, inputs, dtype),
        case.run(case.oracle, inputs, torch.float64),
        strict=True,
    )
    for index, (ours, theirs, exact) in enumerate(results):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not exact.isfinite().all():  # The mean of no losses.
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            continue
        # An fp32 result is a few roundings from exact, and with so few elements torch may be lucky with all of them.
        floor = max(torch.finfo(ours.dtype).eps / 2, 3 * torch.finfo(torch.float32).eps) * exact.norm()
        error, allowed = (ours - exact).norm(), 2 * (theirs - exact).norm() + floor
        assert error <= allowed, f"result {index} is {error:.3g} from exact, and may be {allowed:.3g}"
