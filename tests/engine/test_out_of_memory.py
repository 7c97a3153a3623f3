"""Running out of memory says what holds it, and a program that retries with a smaller batch can go on."""

from itertools import count
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.jobs import Job, assert_same_run, train, with_plain_torch
from tests.support.ranks import DEVICE, run_on_ranks


def exhaust_memory(*_):
    torch.empty(2**50, dtype=torch.uint8, device=DEVICE)


def message_at_stage_1():
    engine = Job(model=lambda: nn.Linear(1024, 1024, bias=False), extra={"bf16": {"enabled": True}}).start(1)
    engine.module.register_forward_pre_hook(exhaust_memory)
    with pytest.raises(RuntimeError) as caught:
        engine(torch.zeros(1024, dtype=torch.bfloat16, device=DEVICE))
    (message,) = caught.value.args
    return message


@pytest.mark.gpu
def test_the_error_lists_the_state_and_the_settings_that_shrink_it():
    message = run_on_ranks(message_at_stage_1)[0]
    # 2^20 weights on two ranks: 2 bytes each for all of them, and 2 + 12 bytes for half.
    assert "takes 9.00 MiB" in message
    assert "weights 2.00 MiB, gradients 1.00 MiB and optimizer state 6.00 MiB" in message
    assert "ZeRO stage 3: 8.00 MiB, which leaves" in message
    assert "offload_optimizer" in message
    assert "stage 2" not in message


def fail_and_retry(stage, phase):
    engine = Job().start(stage)
    train(engine, Job(), steps=[0, 1])
    layer = engine.blocks[1].up
    handle = (layer.register_forward_pre_hook if phase == "forward" else layer.weight.register_hook)(exhaust_memory)
    with pytest.raises(RuntimeError, match="On this rank, model state takes"):
        engine.backward(Job.loss(engine, 7, 0))
    handle.remove()
    engine.zero_grad()
    return train(engine, Job(), steps=[2, 3])


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_training_goes_on_after_every_rank_has_run_out(stage, phase):
    want = with_plain_torch(Job(), 2)
    want.losses, want.norms = want.losses[2:], want.norms[2:]
    assert_same_run(run_on_ranks(fail_and_retry, stage, phase)[0], want)


def fail_in_a_gather():
    engine = Job().start(3)
    train(engine, Job(), steps=[0, 1])
    memory, calls = engine.runtime.memory, count()
    refill = memory.refill
    failing = mock.patch.object(memory, "refill", lambda flat: exhaust_memory() if next(calls) == 2 else refill(flat))
    with failing, pytest.raises(RuntimeError, match="On this rank, model state takes"):
        Job.loss(engine, 7, 0)
    return train(engine, Job(), steps=[2, 3])


@pytest.mark.gpu
def test_a_gather_that_runs_out_leaves_no_stale_weights():
    want = with_plain_torch(Job(), 2)
    want.losses, want.norms = want.losses[2:], want.norms[2:]
    assert_same_run(run_on_ranks(fail_in_a_gather)[0], want)
