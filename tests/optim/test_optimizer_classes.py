import copy
from collections import UserList

import numpy as np
import pytest
import torch

from dsbackend.config import load_config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.optim.factory import build_optimizer
from dsbackend.optim.muon import Muon, orthogonalize
from dsbackend.optim.optimizers import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLamb,
    FusedLion,
)
from tests.support.ranks import DEVICE


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def trained(kind, param=None, **options):
    param = torch.nn.Parameter(random(4, 3, 2, 2, seed=0)) if param is None else param
    optimizer = kind([param], lr=0.05, **options)
    for seed in range(1, 6):
        param.grad = random(*param.shape, seed=seed).to(param.dtype)
        optimizer.step()
    return param, optimizer


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "options", "theirs"),
    [
        (FusedAdam, {}, torch.optim.AdamW),
        (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam),
        (DeepSpeedCPUAdam, {}, torch.optim.AdamW),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam),
        (DeepSpeedCPUAdagrad, {"adamw_mode": False}, torch.optim.Adagrad),
    ],
)
def test_classes_match_torch_on_a_channels_last_parameter(ours, options, theirs):
    param = torch.nn.Parameter(random(4, 3, 2, 2, seed=0).to(memory_format=torch.channels_last))
    trained(ours, param, weight_decay=0.1, **options)
    torch.testing.assert_close(param, trained(theirs, weight_decay=0.1)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FusedLion, DeepSpeedCPULion])
def test_lion_follows_its_definition(kind):
    expected, momentum = random(4, 3, 2, 2, seed=0), 0
    for seed in range(1, 6):
        grad = random(4, 3, 2, 2, seed=seed)
        expected = expected - 0.05 * ((0.9 * momentum + 0.1 * grad).sign() + 0.1 * expected)
        momentum = 0.99 * momentum + 0.01 * grad
    torch.testing.assert_close(trained(kind, betas=(0.9, 0.99), weight_decay=0.1)[0], expected)


@pytest.mark.gpu
def test_lamb_follows_its_definition():
    expected, mean, square = random(4, 3, 2, 2, seed=0), 0, 0
    for step in range(1, 6):
        grad = random(4, 3, 2, 2, seed=step)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        direction = mean / (square.sqrt() + 1e-8) + 0.1 * expected
        ratio = (expected.norm() / direction.norm()).clamp(0.01, 0.3)
        expected = expected - 0.05 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * ratio * direction
    param, optimizer = trained(FusedLamb, weight_decay=0.1, max_coeff=0.3)
    torch.testing.assert_close(param, expected)
    assert optimizer.get_lamb_coeffs() == pytest.approx([ratio.item()], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["gram", "standard"])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (3, 8, 24)])
def test_orthogonalizing_flattens_the_spectrum_and_keeps_the_singular_vectors(method, shape):
    matrix = random(*shape, seed=0) * 1e6  # Beyond fp16's range.
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.mT @ orthogonalize(matrix, method).float() @ right.mT
    values = core.diagonal(dim1=-2, dim2=-1)
    # Five iterations leave the values in a band around 1, by design; bf16 has under three digits.
    assert values.min() > 0.6 and values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=0.05, rtol=0)


def test_muon_refuses_a_vector():
    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    with pytest.raises(ConfigError, match=r"shape \(3,\)"):
        Muon([{"params": [param], "use_muon": True}]).step()


def test_the_groups_of_another_optimizer_are_shared_and_not_copied():
    sgd = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))], lr=0.5, momentum=0.9)
    adam = DeepSpeedCPUAdam(sgd.param_groups, lr=0.5, weight_decay=0, adamw_mode=False)
    sgd.param_groups[0]["lr"] = 0.25
    (param,) = sgd.param_groups[0]["params"]
    param.grad = torch.ones(3)
    adam.step()
    torch.testing.assert_close(param.detach(), torch.full((3,), 0.75))


def test_fp32_state_of_bf16_weights_survives_a_reload():
    param, optimizer = trained(DeepSpeedCPUAdam, torch.nn.Parameter(random(9, seed=0).bfloat16()))
    reloaded = DeepSpeedCPUAdam([param])
    reloaded.load_state_dict(optimizer.state_dict())
    assert reloaded.state[param]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(reloaded.state[param], optimizer.state[param], rtol=0, atol=0)


def test_a_copy_keeps_its_options():
    assert not copy.deepcopy(trained(FusedAdam, adam_w_mode=False)[1]).adam_w_mode


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad_follows_set_grad_none(set_grad_none):
    param, optimizer = trained(FusedAdam, set_grad_none=set_grad_none)
    optimizer.zero_grad()
    assert param.grad is None if set_grad_none else not param.grad.any()


def test_amsgrad_is_refused_in_a_group_too():
    with pytest.raises(UnsupportedError, match="amsgrad"):
        DeepSpeedCPUAdam(torch.optim.Adam([torch.nn.Parameter(torch.ones(3))], amsgrad=True).param_groups)


@pytest.mark.parametrize("container", [UserList, np.array, torch.tensor])
@pytest.mark.parametrize("kind", [FusedAdam, DeepSpeedCPUAdam, FusedLion, FusedLamb])
def test_betas_may_be_any_sequence_and_are_kept_as_plain_numbers(kind, container):
    first, second = (torch.nn.Parameter(random(2, seed=seed)) for seed in range(2))
    groups = [{"params": [first]}, {"params": [second], "betas": container([0.25, 0.5])}]
    saved = kind(groups, betas=container([0.5, 0.75])).state_dict()["param_groups"]
    assert repr([group["betas"] for group in saved]) == "[[0.5, 0.75], [0.25, 0.5]]"


@pytest.mark.parametrize("container", [UserList, np.array])
def test_so_may_those_in_a_config_dict(container):
    section = load_config({"optimizer": {"type": "Adam", "params": {"betas": container([0.5, 0.75])}}}).optimizer
    optimizer = build_optimizer(section.type, section.params, [torch.nn.Parameter(random(2, seed=0))])
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)


@pytest.mark.parametrize("betas", ["00", {0.5, 0.75}, 0.9, np.zeros((2, 2)), UserList([0.9])], ids=repr)
def test_betas_that_are_no_pair_are_refused(betas):
    with pytest.raises(ConfigError, match="two numbers"):
        FusedAdam([torch.nn.Parameter(random(2, seed=0))], betas=betas)
