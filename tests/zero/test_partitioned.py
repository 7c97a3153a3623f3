"""At stage 3 a partitioned weight never passes for an empty tensor, and a view of one never outlives its memory."""

import copy
import io
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import dsbackend
from dsbackend._torch_private import CAN_GUARD_STORAGE
from dsbackend.errors import UnsupportedError, UsageError
from tests.support.jobs import (
    WIDTH,
    Block,
    Job,
    TinyModel,
    assert_same_run,
    batch,
    train,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.ranks import DEVICE, run_on_ranks

pytestmark = pytest.mark.gpu

USES = {
    "a norm": lambda block: block.up.weight.detach().norm(),
    "a write": lambda block: block.up.weight.data.clamp_(0, 1),
    "new data": lambda block: setattr(block.up.weight, "data", torch.ones(21, WIDTH)),
    "another's data": lambda block: setattr(block.up.weight, "data", block.down.weight.data),
    "an initializer": lambda block: nn.init.zeros_(block.up.weight),
    "a transpose": lambda block: block.up.weight.T,
    "a copy on the host": lambda block: block.up.weight.detach().cpu().float().clone().numpy(),
    "a list": lambda block: torch._foreach_norm(list(block.parameters())),
    "an average": lambda block: copy.deepcopy(block).up.weight.data.lerp_(block.up.weight.data, 0.5),
    "a saved state dict": lambda block: torch.save(block.state_dict(), io.BytesIO()),
    "a copied state dict": lambda block: torch.save(copy.deepcopy(block.state_dict()), io.BytesIO()),
    "safetensors": lambda block: safetensors.torch.save(block.up.state_dict()),
    "a load": lambda block: block.load_state_dict(Block().state_dict()),
}


def use_between_steps():
    engine = Job().start(3)
    for name, use in USES.items():
        with pytest.raises(UsageError, match=r"blocks\.1.*partitioned.*GatheredParameters"):
            use(engine.module.blocks[1])
            pytest.fail(f"{name} was let through")
    return train(engine, Job())


def test_a_use_between_passes_is_refused_and_does_no_harm():
    assert_same_run(run_on_ranks(use_between_steps)[0], with_plain_torch(Job(), 2))


def describe():
    model = Job().start(3).module
    weight, state = model.blocks[0].up.weight, model.state_dict()
    assert (weight.numel(), weight.data.numel(), weight.shape, weight.dtype) == (0, 0, (0,), torch.float32)
    assert weight.device.type == DEVICE and isinstance(weight, nn.Parameter) and repr(weight).startswith("Parameter")
    assert model.to(DEVICE).float().requires_grad_() is model
    with dsbackend.zero.GatheredParameters(weight):
        assert type(weight) is nn.Parameter
        return state["blocks.0.up.weight"].cpu()  # An alias follows its parameter.


def test_what_needs_no_values_stays_free():
    assert torch.equal(run_on_ranks(describe)[0], TinyModel().blocks[0].up.weight)


def edit_small_parameters(limit):
    zero = {"stage3_param_persistence_threshold": WIDTH, "stage3_model_persistence_threshold": limit}
    job = Job(loss=halving_a_bias, zero=zero)
    engine = job.start(3)
    whole = [name for name, param in engine.module.named_parameters() if param.numel()]
    assert all(param.ds_numel for param in engine.parameters())
    bias = engine.module.blocks[0].norm.bias
    with dsbackend.zero.GatheredParameters(bias, modifier_rank=1):
        bias.data += 1 - engine.global_rank  # Rank 1's values, which are the old ones, count.
    return whole, train(engine, job)


def halving_a_bias(model, step, slot):
    if slot == getattr(model, "global_rank", 0):
        getattr(model, "module", model).blocks[0].norm.bias.data.mul_(0.5)
    return Job.loss(model, step, slot)


@pytest.mark.parametrize(("limit", "count"), [(10**9, 9), (2 * WIDTH, 2)])
def test_small_parameters_stay_whole_and_can_be_written(limit, count):
    whole, run = run_on_ranks(edit_small_parameters, limit)[0]
    assert len(whole) == count
    assert_same_run(run, with_plain_torch(Job(loss=halving_a_bias), 2))


class KeepingAView(Block):
    def forward(self, x):
        self.kept = [self.down.bias.expand(*x.shape)]
        return super().forward(x)


class ReadingAView(TinyModel):
    def __init__(self):
        super().__init__()
        self.blocks[0] = KeepingAView()

    def forward(self, tokens):
        return super().forward(tokens) * self.blocks[0].kept[0].sum(-1, keepdim=True)


def test_a_view_that_outlives_its_block_keeps_its_values():
    job = Job(model=ReadingAView)
    assert_same_run(run_on_ranks(with_dsbackend, job, 3, strict=True)[0], with_plain_torch(job, 2))


def log_weights(keep):
    engine, seen = Job().start(3), []
    flats = [bucket.flat for bucket in engine.runtime.buckets]
    engine.blocks[1].up.register_forward_hook(lambda layer, *_: seen.append(keep(layer.weight.detach())))
    train(engine, Job(steps=2))
    assert sum(flat is not bucket.flat for flat, bucket in zip(flats, engine.runtime.buckets, strict=True)) == 1
    return torch.as_tensor(seen[0]).cpu().clone()


def as_array(weight):
    return weight.numpy() if weight.is_cpu else weight


@pytest.mark.parametrize("keep", [torch.t, as_array])
def test_a_logged_view_stays_readable_and_only_its_block_is_kept(keep):
    want = keep(TinyModel().blocks[1].up.weight.detach())
    assert torch.equal(run_on_ranks(log_weights, keep)[0], torch.as_tensor(want))


class Transposing(Block):
    keeps = False

    def forward(self, x):
        view = self.up.weight.t()  # Autograd saves it, so keeping it too does not raise the storage's use count.
        self.kept = view if self.keeps else None
        return x + self.down((x @ view).tanh())


def keep_a_view_unnoticed():
    def model():
        made = TinyModel()
        made.blocks = torch.nn.ModuleList(Transposing() for _ in range(3))  # The last stays gathered.
        return made

    engine = Job(model=model).start(3)
    engine.blocks[1].keeps = True
    loss = Job.loss(engine, 0, 0)
    with pytest.raises(RuntimeError, match=r"stage 3 has partitioned.*clone\(\)"):
        engine.blocks[1].kept.sum()
    engine.backward(loss)


@pytest.mark.skipif(not CAN_GUARD_STORAGE, reason="This torch cannot take an error off a storage again.")
def test_a_view_that_passes_for_autograds_raises_and_does_not_crash():
    run_on_ranks(keep_a_view_unnoticed)


def transform():
    with pytest.raises(UnsupportedError, match=r"stage 3, torch\.func.*blocks\.0"):
        torch.func.vmap(Job().start(3))(batch(0, 0)[0])


def test_a_function_transform_names_the_stage():
    run_on_ranks(transform)


def with_a_script(is_scripted):
    model = TinyModel()
    model.blocks[1] = torch.jit.script(model.blocks[1]) if is_scripted else model.blocks[1]
    return model


def test_a_scripted_block_trains():
    got = run_on_ranks(with_dsbackend, Job(model=partial(with_a_script, True)), 3)[0]
    assert_same_run(got, with_plain_torch(Job(), 2))
