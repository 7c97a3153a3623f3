"""`set_train_batch_size` starts a fresh accumulation window."""

from dataclasses import replace

import pytest
import torch

from dsbackend.errors import UsageError
from tests.support.jobs import Job, TinyModel, cross_entropy, sgd, train
from tests.support.ranks import run_on_ranks

RAMP = [1, 2, 2, 3, 1, 4]


def train_on_the_ramp(stage):
    job = Job(optimizer=sgd)
    engine = job.start(stage)
    for step, count in enumerate(RAMP):
        engine.set_train_batch_size(2 * count)
        run = train(engine, replace(job, accumulation=count), steps=[step])
        assert engine.global_steps == step + 1
    return run.weights


@pytest.mark.parametrize("stage", [0, 3])
def test_each_update_has_the_batch_size_that_was_set(stage):
    model = TinyModel()
    optimizer = sgd(model)
    for step, count in enumerate(RAMP):
        optimizer.zero_grad()
        (sum(cross_entropy(model, step, slot) for slot in range(2 * count)) / (2 * count)).backward()
        optimizer.step()
    for weights in run_on_ranks(train_on_the_ramp, stage):
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-4, atol=1e-5)


def change_within_a_window():
    engine = Job(accumulation=3).start(1)
    engine.backward(cross_entropy(engine, 0, 0))
    engine.step()
    engine.set_train_batch_size(3)
    with pytest.raises(UsageError, match="middle of gradient accumulation"):
        engine.set_train_batch_size(2)


def test_another_size_within_a_window_is_refused():
    run_on_ranks(change_within_a_window, world=1)
