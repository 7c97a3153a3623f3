import pickle
from argparse import ArgumentParser

import pytest
import torch

from dsbackend.errors import ConfigError
from dsbackend.optim import schedulers
from dsbackend.optim.schedule_flags import add_tuning_arguments


def two_groups(kind=torch.optim.Adam):
    return kind([{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.02)])


def rates(scheduler, num_updates):
    """The first group's rate in each update."""
    seen = []
    for _ in range(num_updates):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step()
    return seen


def test_the_first_two_warmup_updates_run_at_the_minimum():
    scheduler = schedulers.WarmupDecayLR(two_groups(), 6, warmup_max_lr=1.0, warmup_num_steps=2, warmup_type="linear")
    assert rates(scheduler, 9) == pytest.approx([0, 0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0])


@pytest.mark.parametrize("name", ["WarmupDecayLR", "WarmupCosineLR"])
def test_the_trainers_zero_warmup_and_zero_total_are_accepted(name):
    scheduler = getattr(schedulers, name)(two_groups(), total_num_steps=0, warmup_num_steps=0)
    assert scheduler.warmup_num_steps == 2
    assert min(rates(scheduler, 5)) == 0


def test_a_resumed_schedule_continues():
    first = schedulers.OneCycle(two_groups(), 0.1, 1.0, cycle_first_step_size=4)
    rates(first, 3)
    second = schedulers.OneCycle(two_groups(), 0.1, 1.0, cycle_first_step_size=4)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert second.get_last_lr() == first.get_last_lr()
    assert rates(second, 8) == rates(first, 8)


def test_a_tensor_rate_is_filled_in_place():
    lr = torch.tensor(0.5)
    scheduler = schedulers.WarmupLR(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr), warmup_num_steps=2)
    assert lr == 0
    scheduler.step(5)
    assert scheduler.optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.5


def test_one_cycle_leaves_an_optimizer_without_betas_alone():
    scheduler = schedulers.OneCycle(two_groups(torch.optim.SGD), 0.1, 1.0)
    scheduler.step(batch_iteration=7)
    assert scheduler.last_batch_iteration == 7
    assert "betas" not in scheduler.optimizer.param_groups[0]


def test_one_cycle_takes_the_flags_default_stair_count_for_no_stairs():
    flags = add_tuning_arguments(ArgumentParser()).parse_args([])
    stairs = {name: getattr(flags, name) for name in ("cycle_first_stair_count", "cycle_second_stair_count")}
    scheduler = schedulers.OneCycle(two_groups(), 0.0, 1.0, cycle_first_step_size=4, **stairs)
    rates = []
    for _ in range(7):
        scheduler.step()
        rates.append(scheduler.get_last_lr()[0])
    assert rates == [0.25, 0.5, 0.75, 1.0, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"warmup_max_lr": [0.1, 0.2, 0.3]}, "warmup_max_lr has 3 values.*2 parameter groups"),
        ({"warmup_num_steps": 0.03}, "warmup_num_steps is 0.03.*whole number"),
        ({"warmup_num_steps": -5}, "warmup_num_steps is -5"),
        ({"warmup_min_lr": float("nan")}, "warmup_min_lr is nan"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, message):
    optimizer = two_groups()
    with pytest.raises(ConfigError, match=message):
        schedulers.WarmupLR(optimizer, **arguments)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.02]
