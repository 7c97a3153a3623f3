"""Training gives the results of one process of plain PyTorch, and of the real DeepSpeed."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch import nn

from tests.support.jobs import (
    Job,
    TinyModel,
    assert_same_run,
    distance,
    sgd,
    with_deepspeed,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.ranks import DEVICE, run_on_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

STAGES = [0, 1, 2, 3]
WORLDS = [1, 2, 3] if DEVICE == "cpu" else [1, 2]
# The limit lies among the norms, so steps with and without clipping both occur.
LONG = Job(steps=20, accumulation=2, clipping=5.0)


@cache
def long_plain_run(world):
    return with_plain_torch(LONG, world)


def check(job, stage, world=2, strict=True):
    want = with_plain_torch(job, world)
    for got in run_on_ranks(with_dsbackend, job, stage, strict, world=world):
        assert_same_run(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True], ids=["native", "strict"])
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("stage", STAGES)
def test_twenty_steps_equal_plain_torch(stage, world, strict):
    want = long_plain_run(world)
    assert min(want.norms) < LONG.clipping < max(want.norms)
    for got in run_on_ranks(with_dsbackend, LONG, stage, strict, world=world):
        assert_same_run(got, want)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_twenty_steps_equal_deepspeed(world):
    for stage in STAGES:
        theirs = run_on_real_deepspeed(with_deepspeed, LONG, stage, world=world)
        for got, want in zip(run_on_ranks(with_dsbackend, LONG, stage, world=world), theirs, strict=True):
            assert_same_run(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("section", "dtype", "scale"), [("bf16", torch.bfloat16, 1), ("fp16", torch.float16, 128)])
def test_sixteen_bits_stay_as_near_to_fp32_as_a_plain_mixed_precision_loop(stage, section, dtype, scale):
    job = replace(LONG, extra={section: {"enabled": True, **({"loss_scale": scale} if scale > 1 else {})}})
    exact, plain = long_plain_run(2), with_plain_torch(job, 2, dtype, scale)
    got, other = run_on_ranks(with_dsbackend, job, stage)
    # Both distances are sums of rounding errors, and those of two orders of summation differ by a few percent.
    assert distance(got, exact) <= 1.05 * distance(plain, exact)
    assert distance(got, other) == 0


class Awkward(TinyModel):
    """Frozen, unused, scalar, empty and float64 parameters, a frozen block, and a buffer."""

    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.blocks[1].up.weight.requires_grad_(False)
        self.blocks[2].unused = nn.Linear(3, 5)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.nothing = nn.Parameter(torch.empty(0))
        self.shift = nn.Parameter(torch.randn(19, dtype=torch.float64))
        self.register_buffer("offset", torch.randn(19))

    def forward(self, tokens):
        return super().forward(tokens) / self.temperature + self.shift.float() + self.offset


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
def test_frozen_unused_and_mixed_dtype_parameters(stage):
    check(Job(model=Awkward, accumulation=2, clipping=1.0), stage)


class SubclassedSgd(torch.optim.SGD):
    """Not elementwise, and not known to us: it normalizes each tensor's gradient."""

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.grad /= param.grad.norm() + 1e-3
        super().step()


def make(kind, model, **options):
    return kind(model.parameters(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "optimizer",
    [
        sgd,
        partial(make, torch.optim.Adam, lr=0.01, eps=0.01, amsgrad=True),
        partial(make, torch.optim.RMSprop, lr=0.003, eps=0.01, momentum=0.5),
        partial(make, torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.3, lr_decay=0.1),
        partial(make, torch.optim.Adafactor, lr=0.01),
        partial(make, SubclassedSgd, lr=0.05),
    ],
    ids=["sgd", "amsgrad", "rmsprop", "adagrad", "adafactor", "unknown"],
)
def test_a_clients_optimizer_gives_its_own_result(stage, optimizer):
    check(Job(optimizer=optimizer, clipping=1.0), stage, world=WORLDS[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("reuse", [0, 1500, 10**9])
@pytest.mark.parametrize("prefetch", [0, 700, 10**9])
def test_stage_3_budgets_change_no_result(reuse, prefetch):
    check(Job(accumulation=2, zero={"stage3_max_reuse_distance": reuse, "stage3_prefetch_bucket_size": prefetch}), 3)


def doubled(model, step, slot):
    return 2 * Job.loss(model, step, slot)


@pytest.mark.parametrize("stage", STAGES)
def test_the_sum_op_adds_the_ranks_gradients(stage):
    want = with_plain_torch(Job(optimizer=sgd, loss=doubled), 2)
    got, _ = run_on_ranks(with_dsbackend, Job(optimizer=sgd, extra={"gradient_allreduce_op": "sum"}), stage)
    torch.testing.assert_close(got.weights, want.weights, rtol=1e-4, atol=1e-5)
