"""When ranks die, stall or diverge, the others end with an error that names the rank and the operation."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from dsbackend.errors import CommunicationError
from tests.support.jobs import Job, batch, train, with_plain_torch
from tests.support.ranks import Ranks

TIMEOUT = 5


def lose_the_last_rank(stage, dies):
    engine = Job().start(stage)
    train(engine, Job())
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        return os._exit(1) if dies else None
    began = time.monotonic()
    with pytest.raises(CommunicationError) as caught:
        train(engine, Job())
    return str(caught.value), time.monotonic() - began


@pytest.mark.parametrize(("stage", "dies"), [(2, True), (3, True), (3, False)])
def test_a_lost_rank_is_named_by_the_others(stage, dies):
    with Ranks(3, timeout=TIMEOUT) as ranks:
        outcomes = {rank: value for rank, _, value in ranks.outcomes(lose_the_last_rank, stage, dies)}
    for message, seconds in (outcomes[0], outcomes[1]):
        assert "Rank 2 died or did not respond" in message
        assert "of the weights of" in message or "of the gradients of" in message or "backward" in message
        assert seconds < 2 * TIMEOUT + 4


def run_one_pass_more():
    engine = Job().start(3)
    with pytest.raises(CommunicationError) as caught, torch.set_grad_enabled(dist.get_rank() == 0):
        engine(batch(0, 0)[0])
    return str(caught.value)


def test_ranks_in_different_passes_are_told_so_at_once():
    with Ranks(2) as ranks:
        first, second = ranks.run(run_one_pass_more, deadline=30)
    assert "diverged: rank 0 is in the forward of TinyModel" in first
    assert "diverged: rank 1 is in the gradient-free forward of TinyModel" in second


def fail_once_on_one_rank():
    engine, tokens = Job().start(3), batch(0, 0)[0]
    train(engine, Job(), steps=[0])
    try:
        engine(tokens + 1000 * dist.get_rank())
    except IndexError:
        assert dist.get_rank() == 1
    return train(engine, Job(), steps=[1, 2, 3])


def test_a_forward_that_fails_on_one_rank_can_be_caught():
    with Ranks(2) as ranks:
        for run in ranks.run(fail_once_on_one_rank, deadline=30):
            torch.testing.assert_close(run.weights, with_plain_torch(Job(), 2).weights)
