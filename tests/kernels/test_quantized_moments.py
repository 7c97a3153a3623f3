"""Adam with 8-bit moments, against the format's definition and against torch's AdamW."""

import pytest
import torch

import dsbackend_kernels as kernels
from dsbackend_kernels.optimizers.moments import QuantizedMoment

SIZE = 1072  # Past one Triton block.
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-30, "weight_decay": 0.1}


def holding(values, is_signed):
    moment = QuantizedMoment.of(values.new_zeros(QuantizedMoment.nbytes(len(values)), dtype=torch.uint8), is_signed)
    moment.copy_(values)
    return moment


def of_many_sizes(size=SIZE):
    """Neighbours differ by a factor of up to 2,000, and blocks by far more."""
    blocks = 10 ** torch.empty(size // 16, 1).uniform_(-12, 6)
    return (blocks * 2000 ** torch.rand(size // 16, 16) * torch.randn(size // 16, 16).sign()).flatten()


@pytest.mark.parametrize("is_signed", [True, False])
def test_values_keep_three_bits_of_mantissa_and_quantize_to_themselves(is_signed):
    values = of_many_sizes() if is_signed else of_many_sizes() ** 2
    values[::7] = 0
    values[32:48] = 0
    moment = holding(values, is_signed)
    torch.testing.assert_close(moment.dequantize().float(), values, rtol=2**-4, atol=0)
    assert torch.equal(holding(moment.dequantize(), is_signed).dequantize(), moment.dequantize())
    assert torch.equal(moment.dequantize(slice(21, 50)), moment.dequantize()[21:50])


def test_an_element_that_is_too_small_beside_its_neighbours_gets_a_smaller_update():
    values = torch.tensor([1.0, 1e-6] * 8)
    assert holding(values, True).dequantize()[1] == 0
    assert holding(values**2, False).dequantize()[1] >= 1e-12


def test_a_step_is_adamw_from_the_stored_moments(device):
    grad = of_many_sizes().to(device)
    first, second = holding(grad * 0.3, True), holding(grad**2 * 2, False)
    param = torch.randn(SIZE, device=device)
    plain = param.double().cpu()
    plain.grad = grad.double().cpu()
    optimizer = torch.optim.AdamW([plain], lr=0.01, eps=1e-30, weight_decay=0.1)
    state = optimizer.state[plain]
    state.update(exp_avg=first.dequantize().double().cpu(), exp_avg_sq=second.dequantize().double().cpu())
    state["step"] = torch.tensor(99.0)
    optimizer.step()
    kernels.adam_step(param, grad, first, second, step=100, **ADAM)
    torch.testing.assert_close(param.cpu(), plain.float())
    torch.testing.assert_close(first.dequantize().double().cpu(), state["exp_avg"], rtol=2**-3, atol=0)
    torch.testing.assert_close(second.dequantize().double().cpu(), state["exp_avg_sq"], rtol=2**-3, atol=0)


def test_a_decay_far_below_the_last_digit_is_right_on_average(device):
    ones = torch.ones(16 * SIZE, device=device)
    first, second = holding(-ones, True), holding(ones, False)
    kernels.adam_step(ones.clone(), ones * 0, first, second, step=1, **ADAM | {"beta1": 0.99})
    assert first.dequantize().float().mean().item() == pytest.approx(-0.99, abs=6e-4)
    assert second.dequantize().float().mean().item() == pytest.approx(0.999, abs=2e-4)


def test_a_skipped_step_changes_nothing(device):
    values = torch.rand(SIZE, device=device)
    param, first, second = values.clone(), holding(values, True), holding(values, False)
    before = first.dequantize(), second.dequantize()
    kernels.adam_step(param, values * 100, first, second, step=1, grad_scale=values.new_tensor(torch.nan), **ADAM)
    torch.testing.assert_close((param, first.dequantize(), second.dequantize()), (values, *before), rtol=0, atol=0)


def test_moments_of_another_size_are_refused():
    param, values = torch.ones(32), torch.ones(16)
    with pytest.raises(ValueError, match="exp_avg needs a uint8 code for each element"):
        kernels.adam_step(param, param, holding(values, True), holding(values, False), step=1, **ADAM)
