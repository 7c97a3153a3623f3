import functools

import pytest
import torch
from torch import optim

from dsbackend.errors import UsageError
from dsbackend.optim.muon import Muon
from dsbackend.optim.optimizers import DeepSpeedCPUAdagrad, DeepSpeedCPUAdam, FusedAdam, FusedLamb, FusedLion
from dsbackend.optim.rules import is_elementwise, rule_for
from tests.support.ranks import DEVICE

SIZE = 37


def weights():
    return torch.nn.Parameter(torch.linspace(-1, 1, SIZE, device=DEVICE))


def gradients():
    return torch.randn(6, SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def train(optimizer, param, grads):
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return param.detach()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"weight_decay": 0.1}),
        pytest.param(
            optim.Adam,
            {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True},
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="Adam has the option since torch 2.7"),
        ),
        (optim.AdamW, {"betas": (0.8, 0.9), "fused": True}),
        (optim.SGD, {"weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
        (optim.Adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
        (FusedAdam, {"adam_w_mode": False, "weight_decay": 0.1}),
        (DeepSpeedCPUAdam, {"bias_correction": False, "weight_decay": 0.1}),
        (FusedLion, {"weight_decay": 0.1}),
        (DeepSpeedCPUAdagrad, {}),
    ],
)
def test_a_rule_does_what_the_optimizers_own_step_does(kind, options):
    param = weights()
    reference = kind([param], lr=0.05, **options)
    expected = train(reference, param, gradients())

    optimizer = kind([weights()], lr=0.05, **options)
    rule, (group,) = rule_for(optimizer), optimizer.param_groups
    flat, out = weights().detach(), torch.empty(SIZE, dtype=torch.bfloat16, device=DEVICE)
    state = {name: torch.full_like(flat, rule.initial_value(name, group)) for name in rule.state_names(group)}
    for step, grad in enumerate(gradients(), start=1):
        rule.bind(
            group, step, flat, grad * 4, state, grad_scale=torch.tensor(0.25, device=DEVICE), out=out, seed=step
        )()
        group["lr"] *= 0.9

    torch.testing.assert_close(flat, expected)
    torch.testing.assert_close(state, {name: reference.state[param][name] for name in state})
    assert torch.equal(out, flat.bfloat16())


@pytest.mark.parametrize(
    "kind",
    [
        functools.partial(optim.Adam, amsgrad=True),
        *(optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
    ],
)
def test_elementwise_optimizers_without_a_kernel_give_the_same_result_on_a_slice(kind):
    whole, piece = weights(), torch.nn.Parameter(weights().detach()[5:11].clone())
    optimizer = kind([whole])
    assert rule_for(optimizer) is None
    assert is_elementwise(optimizer)
    expected = train(optimizer, whole, gradients())[5:11]
    torch.testing.assert_close(train(kind([piece]), piece, gradients()[:, 5:11]), expected)


class OwnDefaults(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.5)


@pytest.mark.parametrize("kind", [optim.AdamW, OwnDefaults, FusedAdam])
def test_a_scheduler_or_a_subclass_that_keeps_the_step_keeps_the_rule(kind):
    optimizer = kind([weights()])
    optim.lr_scheduler.StepLR(optimizer, 1)
    assert rule_for(optimizer) is not None
    assert is_elementwise(optimizer)


def overridden(base):
    class Overridden(base):
        def step(self, closure=None):
            return super().step(closure)

    return Overridden([weights()])


def patched(after_scheduler=False):
    optimizer = optim.SGD([weights()])
    if after_scheduler:
        optim.lr_scheduler.StepLR(optimizer, 1)
    original = optimizer.step
    optimizer.step = functools.wraps(original)(lambda: original())
    return optimizer


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(overridden, optim.Adam),
        functools.partial(overridden, FusedAdam),
        patched,
        functools.partial(patched, after_scheduler=True),
        lambda: FusedLamb([weights()]),
        lambda: optim.Adafactor([weights()]),
        lambda: Muon([{"params": [weights()], "use_muon": False}]),
    ],
)
def test_a_step_that_is_not_known_for_certain_gets_whole_tensors(build):
    assert rule_for(build()) is None
    assert not is_elementwise(build())


def test_a_patch_of_torchs_own_class_is_noticed(monkeypatch):
    optimizer, original = optim.SGD([weights()]), optim.SGD.step
    monkeypatch.setattr(optim.SGD, "step", functools.wraps(original)(lambda self: original(self)))
    assert rule_for(optimizer) is None
    assert not is_elementwise(optimizer)


def test_momentum_that_appears_after_the_state_was_allocated_is_an_error():
    optimizer = optim.SGD([weights()])
    (group,) = optimizer.param_groups
    group["momentum"] = 0.9
    with pytest.raises(UsageError, match=r"momentum is now 0\.9"):
        rule_for(optimizer).bind(group, 1, weights().detach(), gradients()[0], {})
