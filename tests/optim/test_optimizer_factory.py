import logging

import pytest
import torch

from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.log import logger
from dsbackend.optim.factory import build_optimizer, build_scheduler, check_optimizer, check_scheduler
from dsbackend.optim.optimizers import FusedAdam, FusedLamb, FusedLion


def build(type, **params):
    return build_optimizer(type, params, [torch.nn.Parameter(torch.ones(2, 2))], {})


@pytest.mark.parametrize(
    ("type", "params", "kind"),
    [
        ("adam", {}, FusedAdam),
        ("ADAMW", {"fp32_optimizer_states": True}, FusedAdam),
        ("Adam", {"torch_adam": True, "amsgrad": True, "betas": [0, 0.9]}, torch.optim.AdamW),
        ("Adam", {"torch_adam": "true", "adam_w_mode": False}, torch.optim.Adam),
        ("lion", {}, FusedLion),
        ("Lamb", {"max_coeff": 0.3, "bias_correction": False}, FusedLamb),
        ("adagrad", {"lr_decay": 0.1}, torch.optim.Adagrad),
        ("SGD", {"momentum": 0.9}, torch.optim.SGD),
        ("Adafactor", {"eps": [None, 1e-3]}, torch.optim.Adafactor),
    ],
)
def test_names_give_deepspeeds_classes(type, params, kind):
    check_optimizer(type, params)
    assert build(type, **params).__class__ is kind


def test_only_adam_with_adam_w_mode_off_has_l2_decay():
    assert build("Adam").adam_w_mode
    assert build("AdamW", adam_w_mode=False).adam_w_mode
    assert not build("Adam", adam_w_mode=False).adam_w_mode
    assert build("AdamW").defaults["weight_decay"] == 0


def test_numbers_in_quotes_and_whole_floats_read_as_meant():
    optimizer = build("Adam", lr="3e-4", betas=["0.9", 0.95])
    assert (optimizer.defaults["lr"], optimizer.defaults["betas"]) == (3e-4, (0.9, 0.95))
    assert build_scheduler("WarmupLR", {"warmup_num_steps": 1e3}, optimizer).warmup_num_steps == 1000


def test_muon_splits_each_group_by_name_and_full_shape():
    names = {torch.nn.Parameter(torch.ones(2, 2)): name for name in ("Embed.weight", "lm_head.weight", "mlp.weight")}
    sharded, bias = torch.nn.Parameter(torch.empty(0)), torch.nn.Parameter(torch.ones(2))
    sharded.ds_shape = torch.Size([4, 4])
    groups = [{"params": [*names, sharded]}, {"params": [bias], "weight_decay": 0.0}]
    names |= {sharded: "sharded.weight", bias: "mlp.bias"}

    optimizer = build_optimizer("Muon", {"lr": 0.1, "adam_lr": 0.01, "weight_decay": 0.5}, groups, names)

    assert [
        ([names[param] for param in group["params"]], group["use_muon"], group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
    ] == [
        (["mlp.weight", "sharded.weight"], True, 0.1, 0.5),
        (["Embed.weight", "lm_head.weight"], False, 0.01, 0.5),
        (["mlp.bias"], False, 0.01, 0.0),
    ]


def test_an_unknown_muon_key_draws_a_warning_because_deepspeed_accepts_it(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    with caplog.at_level(logging.WARNING):
        check_optimizer("Muon", {"nesterov": True})
    assert "nesterov has no effect" in caplog.text


def test_misspellings_that_would_change_the_training_are_refused():
    with pytest.raises(ConfigError, match=r"momemtum.*Did you mean 'momentum'"):
        check_optimizer("Muon", {"momemtum": 0.9})
    with pytest.raises(ConfigError, match=r"warmup_type is 'Linear'.*Did you mean 'linear'"):
        check_scheduler("WarmupLR", {"warmup_type": "Linear"})


@pytest.mark.parametrize(
    ("type", "params", "error", "message"),
    [
        ("AdamX", {}, ConfigError, "optimizer.type is 'AdamX'.*Did you mean 'Adam"),
        ("sgd", {}, ConfigError, "Did you mean 'SGD'"),
        ("Optimizer", {}, ConfigError, "not an optimizer"),
        ("OneBitAdam", {}, UnsupportedError, "'OneBitAdam'.*Use Adam"),
        ("LBFGS", {}, UnsupportedError, "LBFGS"),
        ("Adam", {"weight_dacay": 0.1}, ConfigError, r"optimizer.params.weight_dacay \(set to 0.1\).*'weight_decay'"),
        ("Adam", {"weight_dacay": "auto"}, ConfigError, "weight_dacay.*'weight_decay'"),
        ("Adam", {"max_grad_norm": 1.0}, ConfigError, "max_grad_norm is 1.0.*gradient_clipping"),
        ("Adam", {"lr": "fast"}, ConfigError, "optimizer.params.lr is 'fast'.*a number"),
        ("Adam", {"lr": -1}, ConfigError, "optimizer.params, lr is -1"),
        ("Adam", {"betas": [0.9]}, ConfigError, "betas.*a list of 2 numbers"),
        ("Adam", {"betas": [0.9, 1]}, ConfigError, "betas"),
        ("Adam", {"amsgrad": True}, UnsupportedError, "amsgrad.*torch_adam"),
        ("SGD", {"nesterov": True}, ConfigError, "SGD refused optimizer.params.*momentum"),
        ("Muon", {"ns_method": "svd"}, ConfigError, "ns_method is 'svd'"),
        ("Muon", {"per_head_muon": True}, UnsupportedError, "per_head_muon"),
    ],
)
def test_a_bad_optimizer_section_is_explained(type, params, error, message):
    with pytest.raises(error, match=message):
        check_optimizer(type, params)


@pytest.mark.parametrize(
    ("type", "params", "message"),
    [
        ("WarmupCosine", {}, "scheduler.type is 'WarmupCosine'.*'WarmupCosineLR'"),
        ("WarmupDecayLR", {}, "scheduler.params.total_num_steps is missing"),
        ("WarmupLR", {"warmup_steps": 5}, "scheduler.params.warmup_steps.*'warmup_num_steps'"),
        ("WarmupDecayLR", {"total_num_steps": "auto", "warmup_num_steps": -1}, "warmup_num_steps is -1"),
        ("LinearLR", {"start_factor": 7}, "LinearLR refused scheduler.params"),
    ],
)
def test_a_bad_scheduler_section_is_explained(type, params, message):
    with pytest.raises(ConfigError, match=message):
        check_scheduler(type, params)


def test_auto_passes_a_check_but_not_a_build():
    check_optimizer("AdamW", {"lr": "auto"}, auto=["betas"])
    check_scheduler("WarmupDecayLR", {"warmup_max_lr": [0.1, 0.2]}, auto=["total_num_steps"])
    with pytest.raises(ConfigError, match=r'optimizer.params.lr is still "auto"'):
        build("AdamW", lr="auto")


def test_torchs_schedulers_are_found_by_name():
    scheduler = build_scheduler("MultiStepLR", {"milestones": [1, 2], "gamma": 0.5}, build("SGD", lr=1.0))
    scheduler.optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]
