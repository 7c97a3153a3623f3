"""Schedulers and Muon beside the real DeepSpeed's classes."""

from unittest import mock

import pytest
import torch

from dsbackend.optim import schedulers
from dsbackend.optim.muon import Muon
from tests.support.real_deepspeed import run_on_real_deepspeed

CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": [0.1, 0.3], "cycle_first_step_size": 7}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 9}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": [0.01, 0.02], "warmup_max_lr": 0.3}),
    ("WarmupLR", {"warmup_num_steps": 9, "warmup_type": "linear", "last_batch_iteration": 4}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"total_num_steps": 3, "warmup_num_steps": 5, "warmup_type": "cubic"}),
    ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 5}),
    ("WarmupCosineLR", {"total_num_steps": 5, "warmup_num_steps": 5, "warmup_min_ratio": 0.1, "warmup_type": "linear"}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 3}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ("OneCycle", CYCLE),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 0, "cycle_momentum": False}),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 11, "cycle_first_stair_count": 3}),
    ("OneCycle", {**CYCLE, "cycle_second_stair_count": 2, "last_batch_iteration": 2}),
    ("OneCycle", {**CYCLE, "decay_step_size": 3, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
]


def trace_schedules(module=None):
    if module is None:
        from deepspeed.runtime import lr_schedules as module

    traces = []
    for name, arguments in SCHEDULES:
        optimizer = torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.02)])
        scheduler, trace = getattr(module, name)(optimizer, **arguments), []
        for _ in range(30):
            trace += [value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])]
            scheduler.step()
        traces.append((trace, scheduler.state_dict()))
    return traces


def test_every_update_gets_deepspeeds_rates_and_betas():
    expected, _ = run_on_real_deepspeed(trace_schedules)
    for case, ours, theirs in zip(SCHEDULES, trace_schedules(schedulers), expected, strict=True):
        assert ours[0] == pytest.approx(theirs[0], rel=1e-12, abs=1e-15), case
        assert ours[1] == theirs[1], case


def deepspeeds_muon_updates(method, adam_w_mode):
    from deepspeed.runtime.zero.muon import muon_optimizer, original_muon

    # DeepSpeed's choice of dtype depends on the CPU.
    with mock.patch.object(original_muon, "ns_compute_dtype", {"gram": torch.float32, "standard": torch.bfloat16}.get):
        return muon_updates(method, adam_w_mode, muon_optimizer.MuonWithAuxAdam)


def muon_updates(method, adam_w_mode, kind):
    random = torch.Generator().manual_seed(0)
    shapes = [(8, 20), (20, 8), (12, 12), (3, 6, 10), (6, 3, 2, 2), (7,)]
    starts = [torch.randn(shape, generator=random) for shape in shapes]
    params = [torch.nn.Parameter(start.clone()) for start in starts]
    groups = [
        {"params": params[:-1], "use_muon": True, "weight_decay": 0.1, "ns_method": method},
        {"params": params[-1:], "use_muon": False, "weight_decay": 0.1, "lr": 0.01},
    ]
    optimizer = kind(groups, adam_w_mode=adam_w_mode)
    for _ in range(5):
        for param in params:
            param.grad = torch.randn(param.shape, generator=random)
        optimizer.step()
    return [param.detach() - start for param, start in zip(params, starts, strict=True)]


# With the standard method DeepSpeed rounds the scaled update to bf16 once more than we do.
@pytest.mark.parametrize(("method", "adam_w_mode", "tolerance"), [("gram", True, 1e-4), ("standard", False, 4e-3)])
def test_muon_moves_the_weights_as_deepspeeds_does(method, adam_w_mode, tolerance):
    expected, _ = run_on_real_deepspeed(deepspeeds_muon_updates, method, adam_w_mode)
    for ours, theirs in zip(muon_updates(method, adam_w_mode, Muon), expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
