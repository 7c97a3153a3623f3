"""Index arithmetic past 2^31 elements: the last row of a huge tensor gives what it gives alone.

Memory that is never written costs nothing. The interpreter runs only the last program, so it touches little; the C++
fills one 4 GiB result at a time, and a GPU needs 17 GiB.
"""

import numpy as np
import pytest
import torch

import dsbackend_kernels as kernels
from tests.support.ranks import DEVICE

WIDTH = 4096
ROWS = 2**31 // WIDTH + 512


def _labels(x):
    return torch.full(x.shape[:1], WIDTH - 1, device=x.device)


def _rotary(x):
    q = x.view(len(x), 1, -1, 64).transpose(1, 2)
    angles = torch.linspace(-1, 1, 64, device=x.device).view(1, 1, 64)
    return kernels.rotary(q, q[:, :1].detach(), angles, angles)[0].transpose(1, 2).view(x.shape)


LAYERS = {
    "norm": lambda x: kernels.layer_norm(x, None, None, 1e-5),
    "activation": lambda x: kernels.bias_gelu(x, None),
    "rotary": _rotary,
    "cross_entropy": lambda x: kernels.cross_entropy(x, _labels(x), reduction="none"),
    "dropout": lambda x: kernels.bias_dropout_add(x, None, x.detach(), 0.0),
    "softmax": lambda x: kernels.scaled_causal_softmax(x.view(len(x), 1, 1, WIDTH)).view(x.shape),
}


pytestmark = pytest.mark.not_on_standin("It fills all fresh memory, and its interpreter would run every program.")


@pytest.fixture(params=[pytest.param("triton", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def device(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("cpp_kernels")
        yield "cpu"
        return
    if DEVICE == "cpu":
        _run_only_the_last_program(monkeypatch)
    with kernels.use_backend("triton"), np.errstate(all="ignore"):
        yield DEVICE


def _run_only_the_last_program(monkeypatch):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    create, set_dim, set_index = GridExecutor.__init__, InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx
    programs = []

    def create_with_one_program(self, function, names, grid, *rest):
        programs.append(grid[0])
        create(self, function, names, (1, *grid[1:]), *rest)

    monkeypatch.setattr("dsbackend_kernels.norms.gpu._BACKWARD_PROGRAMS", ROWS)  # Or it would loop over many rows.
    monkeypatch.setattr(GridExecutor, "__init__", create_with_one_program)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_dim", lambda self, _, y, z: set_dim(self, programs[-1], y, z))
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda self, _, y, z: set_index(self, programs[-1] - 1, y, z)
    )


def ending_with(last):
    huge = last.new_empty((ROWS, *last.shape[1:]))
    huge[-1:] = last
    return huge


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    if name in ("dropout", "softmax") and kernels.backend_name(device) != "triton":
        pytest.skip("there is no C++ for it")
    row = torch.randn(1, WIDTH, device=device).bfloat16().requires_grad_()
    expected = LAYERS[name](row)
    grad = torch.randn_like(expected)
    (expected_grad,) = torch.autograd.grad(expected, row, grad)

    x = ending_with(row.detach()).requires_grad_()
    y = LAYERS[name](x)
    torch.testing.assert_close(y[-1:], expected)
    if name != "softmax":  # The others do not need their result again.
        y.untyped_storage().resize_(0)
    torch.testing.assert_close(torch.autograd.grad(y, x, ending_with(grad))[0][-1:], expected_grad)


def test_flat_kernels(device, monkeypatch):
    memory = ending_with(torch.ones(1, WIDTH, dtype=torch.bfloat16, device=device)).view(-1)
    if device != "cpu":
        memory[:-WIDTH] = 0  # Fresh pages of the host are zero already.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # For the sums of programs that do not run.
    assert kernels.sum_of_squares([memory]) == WIDTH
    kernels.accumulate(memory, [memory], scale=4)
    options = {"lr": 0.25, "momentum": 0, "dampening": 0, "nesterov": False, "weight_decay": 0, "step": 1}
    kernels.sgd_step(memory, memory, None, **options)
    assert memory[-100:].tolist() == [3] * 100
