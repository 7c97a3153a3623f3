"""The kernels trace into one graph, and give the same results compiled."""

import pytest
import torch

from dsbackend_kernels import use_backend
from tests.kernels.cases import CASES, assert_as_accurate_as_torch
from tests.support.ranks import DEVICE

QUICK = ["rms_norm-offset-residual", "swiglu", "rotary", "cross_entropy", "linear_cross_entropy"]


def assert_compiles(name, device, **options):
    torch.compiler.reset()
    case = CASES[name]
    compiled = torch.compile(case.kernel, fullgraph=True, **options)
    for rows in (5, 7) if options.get("dynamic") else (5,):
        assert_as_accurate_as_torch(case, case.inputs(rows, 20, torch.float32, device), compiled)


@pytest.mark.parametrize("name", QUICK)
def test_traced(name):
    assert_compiles(name, "cpu", backend="aot_eager")


@pytest.mark.gpu
@pytest.mark.not_on_standin("It cannot run torch.compile.")
@pytest.mark.parametrize("name", ["bias_dropout_add", "scaled_masked_softmax"])
def test_traced_on_triton(name):
    with use_backend("triton"):
        assert_compiles(name, DEVICE, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, "layer_norm", "bias_gelu-tanh", "linear_cross_entropy-capped"])
def test_inductor_with_dynamic_shapes(name):
    assert_compiles(name, DEVICE, dynamic=True)


def test_a_second_derivative_is_an_error_not_zero():
    logits = torch.randn(1, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(CASES["cross_entropy"].kernel(logits, torch.tensor([1])), logits, create_graph=True)
