"""The optimizer updates against torch.optim, or the published formula, in fp64."""

import math

import pytest
import torch

import dsbackend_kernels as kernels
from dsbackend_kernels.optimizers import take_in_edits

SIZE = 1061  # Past one Triton block, and a multiple of no vector's width.
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}
SGD = {"lr": 0.01, "momentum": 0.9, "dampening": 0.0, "nesterov": False, "weight_decay": 0.1}

# Name: the number of state tensors, and a call that takes (param, grad, *state, step=, ...).
STEPS = {
    "adam": (2, lambda *tensors, **options: kernels.adam_step(*tensors, **ADAM | options)),
    "lamb": (2, lambda *tensors, **options: kernels.lamb_step(*tensors, **ADAM | options)),
    "sgd": (1, lambda *tensors, **options: kernels.sgd_step(*tensors, **SGD | options)),
    "lion": (
        1,
        lambda *tensors, step, **options: kernels.lion_step(
            *tensors, lr=0.01, beta1=0.9, beta2=0.99, weight_decay=0.1, **options
        ),
    ),
    "adagrad": (
        1,
        lambda *tensors, step, **options: kernels.adagrad_step(
            *tensors, lr=0.01, eps=1e-10, **{"weight_decay": 0.1} | options
        ),
    ),
}


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.mean = 0

    def step(self):
        (param,) = self.param_groups[0]["params"]
        param -= 0.01 * ((0.9 * self.mean + 0.1 * param.grad).sign() + 0.1 * param)
        self.mean = 0.99 * self.mean + 0.01 * param.grad


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, eps=1e-8, inside=False, low=0.01, high=10):
        super().__init__(params, {})
        self.eps, self.inside, self.low, self.high = eps, inside, low, high
        self.mean = self.square = self.count = 0

    def step(self):
        (param,) = self.param_groups[0]["params"]
        self.count += 1
        self.mean = 0.9 * self.mean + 0.1 * param.grad
        self.square = 0.999 * self.square + 0.001 * param.grad**2
        root = (self.square + self.eps).sqrt() if self.inside else self.square.sqrt() + self.eps
        update = self.mean / root + 0.1 * param
        ratio = (param.norm() / update.norm()).clamp(self.low, self.high)
        param -= 0.01 * math.sqrt(1 - 0.999**self.count) / (1 - 0.9**self.count) * ratio * update


ORACLES = {
    "adamw": ("adam", {}, lambda p: torch.optim.AdamW(p, lr=0.01, weight_decay=0.1)),
    "adam-l2": ("adam", {"decoupled": False}, lambda p: torch.optim.Adam(p, lr=0.01, weight_decay=0.1)),
    "adam-uncorrected": (
        "adam",
        {"bias_correction": False, "beta1": 0, "weight_decay": 0},
        lambda p: torch.optim.RMSprop(p, lr=0.01, alpha=0.999),
    ),
    "adagrad": ("adagrad", {}, lambda p: torch.optim.Adagrad(p, lr=0.01, weight_decay=0.1)),
    "sgd": ("sgd", {"momentum": 0}, lambda p: torch.optim.SGD(p, lr=0.01, weight_decay=0.1)),
    "sgd-damped": ("sgd", {"dampening": 0.3}, lambda p: torch.optim.SGD(p, **SGD | {"dampening": 0.3})),
    "sgd-nesterov": ("sgd", {"nesterov": True}, lambda p: torch.optim.SGD(p, **SGD | {"nesterov": True})),
    "lion": ("lion", {}, Lion),
    "lamb": ("lamb", {}, Lamb),
    "lamb-eps-inside": ("lamb", {"eps_inside_sqrt": True, "eps": 1e-3}, lambda p: Lamb(p, eps=1e-3, inside=True)),
    "lamb-no-eps": ("lamb", {"eps": 0}, lambda p: Lamb(p, eps=0)),
    "lamb-capped": ("lamb", {"max_coeff": 0.05}, lambda p: Lamb(p, high=0.05)),
    "lamb-floored": ("lamb", {"min_coeff": 2}, lambda p: Lamb(p, low=2)),
}


def zero_state(name, param, dtype=torch.float32):
    return [torch.zeros_like(param, dtype=dtype) for _ in range(STEPS[name][0])]


@pytest.mark.parametrize("case", ORACLES)
def test_three_steps_match_the_oracle(case, device):
    name, options, make_oracle = ORACLES[case]
    param = torch.randn(SIZE, device=device)
    expected, state = param.double(), zero_state(name, param)
    oracle = make_oracle([expected])
    for step, dtype in enumerate([torch.float32, torch.bfloat16, torch.float16], start=1):
        grad = torch.randn_like(param).to(dtype)
        untouched, out = grad.clone(), torch.empty_like(grad)
        expected.grad = grad.double() * 0.25
        oracle.step()
        STEPS[name][1](param, grad, *state, step=step, grad_scale=param.new_tensor(0.25), out=out, **options)

        torch.testing.assert_close(param, expected.float(), rtol=1e-6, atol=2e-7)
        assert torch.equal(out, param.to(dtype))
        assert torch.equal(grad, untouched)


@pytest.mark.parametrize("name", STEPS)
def test_a_non_finite_scale_changes_nothing(name, device):
    for scale in (math.inf, math.nan):
        tensors = [torch.rand(37, device=device) for _ in range(3 + STEPS[name][0])]
        before = [tensor.clone() for tensor in tensors]
        STEPS[name][1](*tensors[1:], step=1, grad_scale=torch.tensor(scale, device=device), out=tensors[0])
        assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("size", [0, 1, 17])
def test_out_may_be_the_gradient_and_neighbours_are_untouched(name, size, device):
    param, memory = torch.randn(size, device=device), torch.randn(size + 2, device=device).bfloat16()
    expected, before, grad = param.clone(), memory.clone(), memory[1:-1]
    STEPS[name][1](expected, grad.clone(), *zero_state(name, param), step=1)
    STEPS[name][1](param, grad, *zero_state(name, param), step=1, out=grad)
    assert torch.equal(param, expected)
    assert torch.equal(memory, torch.cat([before[:1], param.bfloat16(), before[-1:]]))


@pytest.mark.parametrize(("dtype", "start"), [(torch.bfloat16, 1.0), (torch.float16, -1.0), (torch.float16, 2.0**-20)])
def test_stochastic_rounding_keeps_small_updates_and_is_the_same_everywhere(dtype, start, device):
    spacing = max(abs(start), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    options = {"lr": -math.copysign(spacing / 8, start), "momentum": 0, "weight_decay": 0, "step": 1}

    def update(seed):
        param = torch.full((4096,), start, dtype=dtype, device=device)
        out = torch.empty(4096, device=device)
        STEPS["sgd"][1](param, torch.ones_like(out), None, seed=seed, out=out, **options)
        assert torch.equal(out, param.float())
        return (out.abs() - abs(start)) / spacing

    moved = update(seed=5)
    assert set(moved.tolist()) == {0, 1}
    assert moved.mean().item() == pytest.approx(1 / 8, abs=0.02)  # Four standard deviations.
    assert not torch.equal(moved, update(seed=6))
    with kernels.use_backend("reference"):
        assert torch.equal(moved, update(seed=5))


def test_bfloat16_moments_decay_though_each_change_is_below_their_precision(device):
    param, mean, square = (torch.ones(1024, dtype=torch.bfloat16, device=device) for _ in range(3))
    for step in range(1, 11):
        STEPS["adam"][1](param, torch.zeros_like(param), mean, square, step=step)
    assert square.float().mean().item() == pytest.approx(0.999**10, abs=1e-3)  # Rounding to nearest stays at 1.
    assert mean.float().mean().item() == pytest.approx(0.9**10, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_nan_and_inf(dtype, device):
    all_ones_nan = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    grad = torch.tensor([all_ones_nan, math.inf, -math.inf], device=device)
    param, out = torch.zeros(3, dtype=dtype, device=device), torch.zeros(3, dtype=dtype, device=device)
    STEPS["sgd"][1](param, grad, None, momentum=0, step=1, out=out)
    for result in (param, out):
        torch.testing.assert_close(result.float(), -grad, equal_nan=True)


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"lamb", "lion"}))
def test_an_infinite_weight_stays_so_without_weight_decay(name, device):
    param = torch.tensor([-math.inf, 1.0], device=device)
    STEPS[name][1](param, torch.zeros_like(param), *zero_state(name, param), step=1, weight_decay=0)
    assert param.tolist() == [-math.inf, 1.0]


def edited(dtype, device):
    """A master, its weights with some of them overwritten, and the master that has taken those in."""
    master = torch.randn(SIZE, device=device)
    weights, expected = master.to(dtype), master.clone()
    weights[::7] = expected[::7] = 8.0
    return master, weights, expected


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"lamb"}))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keep_edits_starts_from_the_weights_that_were_written(name, dtype, device):
    master, weights, expected = edited(dtype, device)
    grad = torch.randn_like(master)
    STEPS[name][1](expected, grad, *zero_state(name, master), step=1)
    STEPS[name][1](master, grad, *zero_state(name, master), step=1, out=weights, keep_edits=True)
    assert torch.equal(master, expected)
    assert torch.equal(weights, expected.to(dtype))


def test_take_in_edits_changes_only_what_was_written(device):
    master, weights, expected = edited(torch.bfloat16, device)
    weights[1] = expected[1] = -math.inf
    take_in_edits(master, weights)
    assert torch.equal(master, expected)


def test_denormal_moments_count_when_eps_is_zero(device):
    param, grad = torch.zeros(5, device=device), torch.full((5,), 1e-18, device=device)
    STEPS["adam"][1](param, grad, *zero_state("adam", param), step=1, eps=0)
    torch.testing.assert_close(param, torch.full_like(param, -0.01))


def test_lamb_returns_its_trust_ratio_and_one_for_zero_weights(device):
    for value, expected in [(0.0, 1.0), (2.0, 2 / (0.1 / math.sqrt(0.001) + 0.2))]:
        param = torch.full((9,), value, device=device)
        ratio = STEPS["lamb"][1](param, torch.ones_like(param), *zero_state("lamb", param), step=1)
        assert ratio.item() == pytest.approx(expected)


@pytest.mark.parametrize("name", STEPS)
def test_float64_keeps_its_precision(name):
    param = torch.full((3,), 1 + 1e-12, dtype=torch.float64)
    plain = torch.ones(3, dtype=torch.float64)
    for weights in (param, plain):
        STEPS[name][1](weights, torch.ones_like(param), *zero_state(name, param, torch.float64), step=1)
    assert (param - plain).tolist() == pytest.approx([1e-12] * 3, rel=0.05, abs=0)


def freed():
    tensor = torch.ones(10)
    view = tensor[2:]
    tensor.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda _: {"grad": torch.ones(7)}, ValueError, "grad has 7 elements, but param has 8"),
        (lambda _: {"grad": torch.ones(8, dtype=torch.int32)}, TypeError, "grad is torch.int32"),
        (lambda _: {"grad": torch.ones(8).to_sparse()}, TypeError, "must be dense"),
        (lambda _: {"grad": [1.0] * 8}, TypeError, "grad must be a tensor"),
        (lambda _: {"grad": None}, TypeError, "grad must be a tensor"),
        (lambda _: {"exp_avg": None}, TypeError, "exp_avg must be a tensor"),
        (lambda _: {"exp_avg": torch.ones(16)[::2]}, ValueError, "exp_avg must be contiguous"),
        (lambda _: {"exp_avg": freed()}, ValueError, "storage was freed"),
        (lambda _: {"out": torch.ones(8, device="meta")}, ValueError, "out is on meta"),
        (lambda grad: {"out": grad.view(torch.bfloat16)[:8]}, ValueError, "out overlaps a part of grad"),
        (lambda _: {"grad_scale": 0.5}, TypeError, "grad_scale must be a tensor"),
        (lambda _: {"grad_scale": torch.ones(2)}, ValueError, "grad_scale must be one float32"),
        (lambda _: {"step": 0}, ValueError, "counts from 1"),
        (lambda _: {"beta1": 1.0}, ValueError, "less than 1"),
    ],
)
def test_bad_arguments_are_python_errors(change, error, message):
    tensors = {name: torch.ones(8) for name in ("param", "grad", "exp_avg", "exp_avg_sq")}
    with pytest.raises(error, match=message):
        kernels.adam_step(**tensors | ADAM | {"step": 1} | change(tensors["grad"]))
    assert torch.equal(tensors["param"], torch.ones(8))
