"""bias_dropout_add while it drops. Its other behaviour is tested with the other layers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dsbackend_kernels import bias_dropout_add


@pytest.mark.parametrize("p", [0.25, 1.0])
def test_forward_and_backward_drop_the_same_elements(p, device):
    x, bias = (torch.rand(shape, device=device).add(1).requires_grad_() for shape in [(40, 150), (150,)])
    residual = torch.zeros_like(x, requires_grad=True)
    y, grad = bias_dropout_add(x, bias, residual, p), torch.randn_like(x)
    gain = (y != 0) / (1 - p) if p < 1 else torch.zeros_like(y)

    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.025)  # Four standard deviations.
    torch.testing.assert_close(y, (x + bias) * gain)
    expected = (grad * gain, (grad * gain).sum(0), grad)
    torch.testing.assert_close(torch.autograd.grad(y, (x, bias, residual), grad), expected)


def test_masks_differ_between_rows_columns_and_calls_but_recomputation_repeats_them(device):
    x = torch.ones(64, 256, device=device, requires_grad=True)
    first, second = (checkpoint(bias_dropout_add, x, None, 0 * x.detach(), 0.5, use_reentrant=True) for _ in range(2))
    assert (len(first.unique(dim=0)), len(first.T.unique(dim=0))) == x.shape
    assert not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first)
