"""Parameters that share memory stay tied, and channels_last weights stay so."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend.errors import UnsupportedError
from dsbackend.zero.memory_layouts import shared_layouts
from tests.support.jobs import Job, TinyModel, cross_entropy, train, whole_weights
from tests.support.ranks import DEVICE, run_on_ranks

pytestmark = pytest.mark.gpu


def same_data(model):
    model.blocks[2].up.weight.data = model.blocks[0].up.weight.data


def transposed(model):
    model.blocks[1].down.weight = nn.Parameter(model.blocks[0].up.weight.t())


def one_row(model):
    model.blocks[1].norm.weight = nn.Parameter(model.embedding.weight[3])


def frozen_twin(model):
    model.blocks[0].up.weight = nn.Parameter(model.blocks[2].up.weight.data, requires_grad=False)


class Convolved(TinyModel):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 6, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)

    def forward(self, tokens):
        return self.conv(super().forward(tokens)[None, ..., None])[0, ..., 0]


def tied(tie):
    model = TinyModel().to(DEVICE)
    tie(model)
    return model


def adam(model):
    return torch.optim.Adam([param for param in model.parameters() if param.requires_grad], lr=0.01, eps=0.01)


def adadelta(model):
    return torch.optim.Adadelta([param for param in model.parameters() if param.requires_grad])


def halving_one_alias(model, step, slot):
    if step == 3:
        getattr(model, "module", model).blocks[0].up.weight.data.mul_(0.5)
    return cross_entropy(model, step, slot)


def plain_weights(job):
    """The shared oracle's master copies would untie the parameters."""
    model = job.model().to(DEVICE)
    optimizer = job.optimizer(model)
    # On a GPU, torch's default updates all parameters in one kernel, where those that share memory race.
    optimizer.param_groups[0]["foreach"] = False
    for step in range(job.steps):
        optimizer.zero_grad()
        (sum(loss(model, step, slot) for slot, loss in enumerate([job.loss, cross_entropy])) / 2).backward()
        optimizer.step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def train_and_resume(job, stage, folder):
    engine = job.start(stage)
    train(engine, job, steps=[0, 1])
    engine.save_checkpoint(folder)
    engine = job.start(stage)
    engine.load_checkpoint(folder)
    train(engine, job, steps=[2, 3])
    if isinstance(engine.module, Convolved) and stage < 3:
        assert not engine.conv.weight.is_contiguous()
        assert engine.conv.weight.is_contiguous(memory_format=torch.channels_last)
    return whole_weights(engine.module)


def check(job, stage, folder):
    got = run_on_ranks(train_and_resume, job, stage, folder)[0]
    torch.testing.assert_close(got, plain_weights(job), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("tie", [same_data, transposed, one_row, frozen_twin])
def test_shared_memory_stays_tied(tie, stage, tmp_path):
    check(Job(partial(tied, tie), adam), stage, tmp_path)


@pytest.mark.parametrize("optimizer", [adam, adadelta])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_write_to_one_reaches_the_other(stage, optimizer, tmp_path):
    check(Job(partial(tied, transposed), optimizer, halving_one_alias), stage, tmp_path)


@pytest.mark.parametrize("optimizer", [adam, adadelta])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_channels_last_trains_as_it_is(stage, optimizer, tmp_path):
    check(Job(Convolved, optimizer), stage, tmp_path)


def are_tied_after_training(job):
    weights = train(job.start(2), job).weights
    return torch.equal(weights["blocks.1.down.weight"], weights["blocks.0.up.weight"].t())


def test_shared_memory_stays_tied_in_16_bits_with_offload():
    job = Job(partial(tied, transposed), extra={"bf16": {"enabled": True}})
    assert all(run_on_ranks(are_tied_after_training, replace(job, zero={"offload_optimizer": {"device": "cpu"}})))


def test_neighbours_in_one_storage_are_not_tied():
    matrix = torch.zeros(4, 6)
    assert not shared_layouts(map(nn.Parameter, matrix.chunk(2, dim=0)))
    assert not shared_layouts(map(nn.Parameter, matrix.chunk(2, dim=1)))
    assert shared_layouts(map(nn.Parameter, (matrix[:, :4], matrix[:, 3:])))


class TiedInConstructor(TinyModel):
    def __init__(self, tie):
        super().__init__()
        tie(self)


def build_under_init(tie):
    with pytest.raises(UnsupportedError, match="share memory"), dsbackend.zero.Init(dtype=torch.float32):
        TiedInConstructor(tie)


@pytest.mark.parametrize("tie", [same_data, transposed])
def test_init_refuses_shared_memory(tie):
    run_on_ranks(build_under_init, tie)
