"""What is particular to cross_entropy and linear_cross_entropy."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from dsbackend_kernels import backend_name, cross_entropy, linear_cross_entropy
from dsbackend_kernels.losses import linear
from tests.kernels.cases import CASES, assert_as_accurate_as_torch
from tests.support.ranks import run_on_gpu


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("dsbackend_kernels.losses.linear.chunk_rows", lambda weight: 4)
    monkeypatch.setattr("dsbackend_kernels.losses.linear._PRODUCT_PIECE", 24 * 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_many_chunks(dtype, device, small_chunks):
    case = CASES["linear_cross_entropy"]
    assert_as_accurate_as_torch(case, case.inputs(10, 30, dtype, device))


def test_a_hundred_chunks_cost_no_accuracy(small_chunks):
    case = CASES["linear_cross_entropy"]
    assert_as_accurate_as_torch(case, case.inputs(400, 30, torch.bfloat16, "cpu"))


def calls_of_mixed_addmm(release):
    left, right = (torch.randn(shape, device="cuda").bfloat16() for shape in ((6, 4), (4, 5)))
    total = torch.full((6, 5), torch.nan, device="cuda")
    with mock.patch.object(linear, "_TORCH_RELEASE", release), mock.patch("torch.addmm", wraps=torch.addmm) as addmm:
        for is_first in (True, False):
            linear._add_product(total, left, right, is_first)
    torch.testing.assert_close(total.cpu(), 2 * left.cpu().float() @ right.cpu().float(), rtol=0.01, atol=0.01)
    return sum("out_dtype" in call.kwargs for call in addmm.call_args_list)


@pytest.mark.gpu
@pytest.mark.parametrize("release", [(2, 6), (2, 9), linear._TORCH_RELEASE], ids=str)
def test_addmm_gets_mixed_dtypes_only_where_torch_takes_them(release):
    assert run_on_gpu(calls_of_mixed_addmm, release)[0] == (2 if release >= (2, 10) else 0)


def test_rows_of_several_blocks_with_a_large_offset(device):
    case = CASES["cross_entropy-smoothed"]
    logits, labels = case.inputs(3, 9001, torch.float32, device)
    assert_as_accurate_as_torch(case, [logits + torch.linspace(1e4, 1e4 + 9, 9001, device=device), labels])


def test_classes_masked_with_minus_infinity(device):
    logits = torch.randn(2, 4200, device=device)
    logits[:, :4150] = -torch.inf
    assert_as_accurate_as_torch(CASES["cross_entropy"], [logits, torch.tensor([4150, 4199], device=device)])


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_zero(name, device):
    *floats, labels = CASES[name].inputs(3, 9, torch.float32, device)
    loss, *grads = CASES[name].run(CASES[name].kernel, [*floats, labels.fill_(-100)], torch.float32)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("label", [7, -1, 2**40])
def test_a_label_out_of_range_is_never_read(label, device):
    logits, labels = torch.randn(2, 7, device=device), torch.tensor([0, label], device=device)
    if backend_name(logits.device.type) == "triton":
        assert cross_entropy(logits, labels).isnan()
    else:
        with pytest.raises(IndexError, match=f"{label} is out of bounds"):
            cross_entropy(logits, labels)


def test_the_logits_survive_and_backward_can_run_twice(device):
    hidden, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 8), (5, 8)])
    labels = torch.randint(5, (2, 3), device=device, dtype=torch.int32)
    logits = F.linear(hidden, weight)
    before = logits.clone()
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten().long(), reduction="sum") / 11
    (expected_grad,) = torch.autograd.grad(expected * 3, hidden, retain_graph=True)
    for loss in (
        cross_entropy(logits, labels, num_items_in_batch=11),
        linear_cross_entropy(hidden, weight.detach(), labels, num_items_in_batch=torch.tensor([11])),
    ):
        torch.testing.assert_close(loss, expected)
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(loss * 3, hidden, retain_graph=True)[0], expected_grad)
    assert torch.equal(logits, before)


def test_fp16_gradients_keep_what_only_the_loss_scale_can_hold():
    hidden, weight = torch.randn(4, 8).half(), torch.randn(50, 8).half().requires_grad_()
    labels, exact = torch.randint(50, (4,)), weight.detach().double().requires_grad_()
    (linear_cross_entropy(hidden, weight, labels, num_items_in_batch=2**24) * 2**24).backward()
    F.cross_entropy(F.linear(hidden.double(), exact), labels, reduction="sum").backward()
    assert (weight.grad - exact.grad).norm() < 0.005 * exact.grad.norm()


@pytest.mark.parametrize(
    "options",
    [{"reduction": "average"}, {"label_smoothing": 2}, {"softcap": 0}, {"reduction": "sum", "num_items_in_batch": 1}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cross_entropy(torch.ones(1, 2), torch.tensor([0]), **options)
