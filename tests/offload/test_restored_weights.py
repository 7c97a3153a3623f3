"""Weights that are changed and then put back, while their master is on the host."""

import pytest
import torch

import dsbackend
from dsbackend_kernels import use_backend
from tests.support.jobs import Job, assert_same_run, train, with_plain_torch
from tests.support.offload_jobs import finish, offloaded
from tests.support.ranks import run_on_standin

JOB = Job(steps=2)
slow = pytest.mark.slow


def scale(engine, factor):
    with dsbackend.zero.GatheredParameters(engine.parameters()), torch.no_grad():
        for param in engine.parameters():
            param.mul_(factor)


def save_other_weights(engine, folder):
    """As a program does that swaps its averaged weights in for a save."""
    scale(engine, 2)
    engine.save_checkpoint(folder)
    scale(engine, 0.5)


def read_other_weights(engine, _folder):
    scale(engine, 2)
    dsbackend.utils.safe_get_full_fp32_param(engine.module.embedding.weight)
    scale(engine, 0.5)


def undo_by_loading(engine, folder):
    engine.save_checkpoint(folder)
    scale(engine, 2)
    engine.load_checkpoint(folder)


@use_backend("reference")
def train_around(detour, stage, folder):
    engine = offloaded(JOB, "cpu").start(stage)
    first = train(engine, JOB, steps=[0])
    detour(engine, folder)
    run = train(engine, JOB, steps=[1])
    finish(engine)
    run.losses, run.norms = first.losses + run.losses, first.norms + run.norms
    return run


@pytest.mark.parametrize(
    ("detour", "stage"),
    [
        (save_other_weights, 2),
        pytest.param(save_other_weights, 3, marks=slow),
        pytest.param(read_other_weights, 2, marks=slow),
        pytest.param(undo_by_loading, 2, marks=slow),
    ],
)
def test_training_goes_on_from_the_weights_that_were_put_back(detour, stage, tmp_path):
    for run in run_on_standin(train_around, detour, stage, tmp_path):
        assert_same_run(run, with_plain_torch(JOB, 2))
