"""What a program writes to its weights stays, in every precision and wherever the state lies."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend.utils import safe_get_full_fp32_param
from tests.support.jobs import Block, Job, TinyModel, cross_entropy, distance, train, whole_weights, with_plain_torch
from tests.support.ranks import run_on_gpu, run_on_ranks

pytestmark = pytest.mark.gpu

HOST, DISK = {"device": "cpu"}, {"device": "nvme"}
SETUPS = {
    "stage 0": (0, {}),
    "stage 2": (2, {}),
    "stage 3": (3, {}),
    "stage 3, cached": (3, {"stage3_max_reuse_distance": 10**9}),
    "stage 3, persistent": (3, {"stage3_param_persistence_threshold": 30}),
    "host optimizer": (2, {"offload_optimizer": HOST}),
    "host weights": (3, {"offload_param": HOST}),
    "host both": (3, {"offload_optimizer": HOST, "offload_param": HOST}),
    "disk both": (3, {"offload_optimizer": DISK, "offload_param": DISK}),
}


def clamp(weight):
    weight.data.clamp_(-0.05, 0.05)


def replace_data(weight):
    weight.data = weight.data.clamp(-0.05, 0.05)


def swap_columns(weight):
    """It leaves every sum of the values as it was."""
    weight.data.copy_(weight.data.flip(-1))


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        self.write(self.up.weight)
        self.write(self.down.bias)
        return super().forward(x)


def writing_in_forward(write):
    model = TinyModel()
    model.blocks[1] = Writing(write)
    return model


def writing_between_steps(write, model, step, slot):
    weights = list(getattr(model, "module", model).blocks[1].parameters())
    with dsbackend.zero.GatheredParameters(weights, modifier_rank=0):
        for weight in weights if step == 2 else ():
            write(weight)
    return cross_entropy(model, step, slot)


def with_folder(zero, folder):
    return {key: {**value, "nvme_path": str(folder)} if value is DISK else value for key, value in zero.items()}


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=0.003, eps=0.01)


def run(job, stage):
    """Both ranks take the same batch, so that one process makes the same writes as each of them."""
    return train(job.start(stage), replace(job, loss=partial(on_first_batch, job.loss)))


def on_first_batch(loss, model, step, slot):
    return loss(model, step, 0)


def check(job, stage, unedited):
    got = run_on_gpu(run, job, stage)[0]
    want, without = (with_plain_torch(each, 1, torch.bfloat16) for each in (job, unedited))
    assert distance(got, want) < 0.05 * distance(without, want)  # Both runs round to bf16, in different orders.


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("write", [clamp, replace_data])
def test_a_write_within_forward_stays(write, setup, tmp_path):
    stage, zero = SETUPS[setup]
    job = Job(partial(writing_in_forward, write), zero=with_folder(zero, tmp_path), extra={"bf16": {"enabled": True}})
    check(job, stage, replace(job, model=partial(writing_in_forward, id)))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_write_between_steps_stays(setup, tmp_path):
    stage, zero = SETUPS[setup]
    job = Job(zero=with_folder(zero, tmp_path), extra={"bf16": {"enabled": True}})
    check(replace(job, loss=partial(writing_between_steps, swap_columns)), stage, job)


def test_a_write_stays_under_an_optimizer_without_a_kernel():
    job = Job(optimizer=rmsprop, extra={"bf16": {"enabled": True}})
    check(replace(job, loss=partial(writing_between_steps, clamp)), 2, job)


def write_then_save(stage, folder):
    job = Job(extra={"bf16": {"enabled": True}})
    engine = job.start(stage)
    train(engine, job, steps=[0])
    untouched, weight = safe_get_full_fp32_param(engine.head.weight), engine.blocks[0].up.weight
    with dsbackend.zero.GatheredParameters(weight, modifier_rank=0):
        weight.data[0] = 0.5
    engine.save_checkpoint(folder)
    other = job.start(stage)
    other.load_checkpoint(folder)
    assert safe_get_full_fp32_param(other.blocks[0].up.weight)[0].eq(0.5).all()
    assert torch.equal(safe_get_full_fp32_param(other.head.weight), untouched)
    assert not torch.equal(untouched, untouched.bfloat16().float())  # The other masters have kept their digits.


@pytest.mark.parametrize("stage", [1, 3])
def test_a_checkpoint_holds_a_write(stage, tmp_path):
    run_on_ranks(write_then_save, stage, tmp_path)


class Initialised(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 8), nn.Embedding(5, 8), nn.Linear(8, 8))
        row = self[1].weight.data[2]
        for param in self.parameters():
            if param.dim() > 1:
                nn.init.eye_(param)
        self.append(nn.Linear(8, 8, bias=False))
        row.fill_(3.0)  # Through a view that has outlived other gathers and a child's constructor.
        self[3].weight.data.copy_(self[0].weight * 2)
        self[0].bias.data = torch.ones(8)
        self[2].bias.data.zero_()


def initialise_under_init():
    with dsbackend.zero.Init(dtype=torch.float32):
        model = Initialised()
        model[0].bias.data.add_(0)  # This leaves it gathered until the context ends.
    assert not any(param.numel() for param in model.parameters())
    return whole_weights(model)


def test_what_a_constructor_writes_to_its_children_stays_under_init():
    torch.testing.assert_close(run_on_ranks(initialise_under_init)[0], Initialised().state_dict())


def scale_the_shards():
    engine, tokens = Job(zero={"stage3_max_reuse_distance": 10**9}).start(3), torch.arange(6)
    with torch.no_grad():
        engine(tokens.to(engine.device))
        for param in engine.parameters():
            param.ds_tensor.data.mul_(2)
        return engine(tokens.to(engine.device)).cpu()


def test_a_write_to_ds_tensor_reaches_weights_that_were_cached():
    model = TinyModel()
    for param in model.parameters():
        param.data.mul_(2)
    torch.testing.assert_close(run_on_ranks(scale_the_shards)[0], model(torch.arange(6)), rtol=1e-4, atol=1e-4)
