"""Running one script of user code twice: under an engine, and in plain PyTorch as the oracle."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dsbackend
from tests.support.jobs import Job, TinyModel, cross_entropy, whole_weights
from tests.support.ranks import DEVICE, run_on_gpu, run_on_ranks

BF16 = {"extra": {"bf16": {"enabled": True}}}
FP16 = {"extra": {"fp16": {"enabled": True, "loss_scale": 64}}}
OFFLOADED = {"zero": {"offload_optimizer": {"device": "cpu"}}}
HOST_AND_GPU = [run_on_ranks, pytest.param(run_on_gpu, marks=[pytest.mark.gpu, pytest.mark.slow])]


class Plain:
    """One process, whose backward takes every rank's batch."""

    def __init__(self, job, stage):
        self.job, self.stage, self.count = job, stage, 0
        self.model = TinyModel().to(DEVICE)

    def start(self, optimizer):
        self.given = self.returned = optimizer
        return optimizer

    def backward(self):
        self.count += 1
        for rank in range(dist.get_world_size()):
            (cross_entropy(self.model, self.count, rank) / dist.get_world_size() / self.job.accumulation).backward()

    def step(self):
        if self.count % self.job.accumulation == 0:
            self.given.step()
            self.model.zero_grad()
            self.given.zero_grad()

    def train(self, count=2):
        for _ in range(count):
            self.backward()
            self.step()

    def resume(self, build, folder):
        """Go on from a checkpoint, in a new model whose optimizer `build` makes."""
        weights, state = self.model.state_dict(), self.given.state_dict()
        self.model = TinyModel(seed=1).to(DEVICE)
        self.model.load_state_dict(weights)
        self.start(build(self.model)).load_state_dict(state)


class Engine(Plain):
    def start(self, optimizer):
        self.given = optimizer
        config = self.job.config(self.stage)
        self.engine, self.returned, _, _ = dsbackend.initialize(model=self.model, optimizer=optimizer, config=config)
        return optimizer

    def backward(self):
        self.count += 1
        self.engine.backward(cross_entropy(self.engine, self.count, dist.get_rank()))

    def step(self):
        self.engine.step()

    def resume(self, build, folder):
        self.engine.save_checkpoint(folder)
        self.model = TinyModel(seed=1).to(DEVICE)
        self.start(build(self.model))
        self.engine.load_checkpoint(folder)


def compare(script, stage, *args, **settings):
    """Every rank calls it. `script` takes a `Plain` or an `Engine`, and `args`."""
    job = Job(**settings)
    plain, ours = Plain(job, stage), Engine(job, stage)
    script(plain, *args)
    script(ours, *args)
    want = {name: value.cpu() for name, value in plain.model.state_dict().items()}
    tolerance = 0.03 if ours.model.head.bias.itemsize == 2 else 1e-5
    assert_close(whole_weights(ours.model), want, rtol=tolerance / 2, atol=tolerance)
    ours.engine.destroy()


def adam(params, **options):
    """With a large eps, a gradient of the wrong size shows."""
    return torch.optim.AdamW(params, **{"lr": 0.03, "eps": 0.01, **options})
