"""Jobs with offload, and the ranks' side of running them."""

from dataclasses import replace

import torch

from tests.support.jobs import Job, cross_entropy, train
from tests.support.ranks import DEVICE

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
JOB = Job(steps=3, accumulation=2, clipping=0.5)


def offloaded(job, state, weights=None, folder=None, **options):
    sections = {"offload_optimizer": {"device": state or "none", "nvme_path": folder and str(folder), **options}}
    if weights:
        sections["offload_param"] = {"device": weights, "nvme_path": folder and str(folder)}
    return replace(job, zero={**job.zero, **sections})


def overflowing_loss(model, step, slot):
    return cross_entropy(model, step, slot) * (1e6 if (step, slot) == (1, 1) else 1)


def rmsprop(model):
    """Elementwise, and without a kernel."""
    return torch.optim.RMSprop(model.parameters(), lr=0.01, eps=0.01, momentum=0.5)


def adafactor(model):
    """It needs whole tensors."""
    return torch.optim.Adafactor(model.parameters(), lr=0.01)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1)


def lion(model):
    from dsbackend.ops.lion import DeepSpeedCPULion

    return DeepSpeedCPULion(model.parameters(), lr=0.003)


def run(job, stage):
    engine = job.start(stage)
    result = train(engine, job)
    finish(engine)
    return result


def finish(engine):
    engine.runtime.memory.wait_for_copies()  # The stand-in then checks that their sources did not change.
    engine.destroy()


def assert_equal_runs(got, want, is_16_bit=False):
    """The same kernel gets the same numbers. Only the norm is summed in another order, and with it the clipping."""
    close = {"rtol": 1e-5, "atol": 1e-6}
    if DEVICE == "cuda" and is_16_bit:  # There the host's kernel is compared with Triton's, and a rounding may flip.
        close = {"rtol": 2**-7, "atol": 1e-4}
    torch.testing.assert_close(vars(got), vars(want), **close)
