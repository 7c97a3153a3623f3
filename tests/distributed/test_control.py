"""Ranks agree on the host, and one rank's failure is raised on all."""

import pytest
import torch

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import CheckpointError, ConfigError, UsageError
from tests.support.ranks import run_on_ranks


def world():
    return Group.world(torch.device("cpu"))


def exchange(length):
    group = world()
    flags = control.all_reduce_flags(group, 1 << 100 * group.rank, 300, "a test")
    return flags, control.all_gather_json(group, {"é": "x" * length * group.rank}, "a test")


@pytest.mark.parametrize("length", [1, 3000])
def test_flags_and_values_of_any_length_reach_every_rank(length):
    expected = (1 | 1 << 100 | 1 << 200, [{"é": "x" * length * rank} for rank in range(3)])
    assert run_on_ranks(exchange, length, world=3) == [expected] * 3


def attempt(failing_rank, actions):
    group = world()
    try:
        with control.fail_together(group, actions[group.rank], ConfigError):
            if group.rank == failing_rank:
                raise KeyError("size")
    except Exception as error:
        return type(error), str(error)


def test_a_rank_that_fails_keeps_its_error_and_the_others_name_it():
    told = (ConfigError, "Rank 1 could not build: KeyError: 'size'")
    assert run_on_ranks(attempt, 1, ["build"] * 3, world=3) == [told, (KeyError, "'size'"), told]
    assert run_on_ranks(attempt, None, ["build"] * 3, world=3) == [None] * 3


def test_ranks_in_different_blocks_all_raise():
    first, second = run_on_ranks(attempt, None, ["build", "tie"])
    assert first == (UsageError, "The ranks have diverged: this one is about to build, and rank 1 to tie.")
    assert second == (UsageError, "The ranks have diverged: this one is about to tie, and rank 0 to build.")


def call_in_steps():
    call = control.CollectiveCall(world(), "save", CheckpointError)
    reply = call.run(lambda: str(call.rank) * 3000, lambda values: values[::-1])
    with pytest.raises(CheckpointError, match="save failed on rank 2: ZeroDivisionError"):
        call.run(lambda: 1 / (call.rank - 2))
    return reply


def test_each_rank_gets_the_reply_that_rank_0_decides_on():
    assert run_on_ranks(call_in_steps, world=3) == [digit * 3000 for digit in "210"]
