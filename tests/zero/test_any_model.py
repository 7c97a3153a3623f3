"""Generated models and step sequences, in which ranks do different things, train as one process would."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.offload.offload_jobs import offloaded, run
from tests.support.jobs import (
    VOCABULARY,
    WIDTH,
    Block,
    Job,
    assert_same_run,
    batch,
    distance,
    sgd,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.ranks import DEVICE, run_on_ranks

NUM_BLOCKS = 4


@dataclass
class Boxed:
    value: torch.Tensor


class Opaque:
    """A container that the engine cannot look into."""

    def __init__(self, value):
        self.value = value


PACKINGS = {
    "tensor": (lambda x: x, lambda out: out),
    "nested": (lambda x: (None, {"a": [x]}), lambda out: out[1]["a"][0]),
    "dataclass": (Boxed, lambda out: out.value),
    "opaque": (Opaque, lambda out: out.value),
}


class Versatile(Block):
    def forward(self, x, packing="tensor"):
        hidden = self.up(self.norm(x)).tanh()
        output = x + 0.5 * self.down(hidden)
        self.side_value = self.down(hidden * hidden).square().mean()
        return PACKINGS[packing][0](output)


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Versatile() for _ in range(NUM_BLOCKS))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if choose.random() < 0.5:
            self.head.weight = self.embedding.weight
        if choose.random() < 0.3:
            self.blocks[3].up = self.blocks[1].up
        if choose.random() < 0.3:
            choose.choice(self.blocks).requires_grad_(False)
        for param in self.blocks.parameters():
            if choose.random() < 0.15:
                param.requires_grad_(False)

    def forward(self, tokens, program):
        x, extra = self.embedding(tokens), 0
        for move, index, other, packing in program:
            block = self.blocks[index]
            if move == "call":
                x = PACKINGS[packing][1](block(x, packing=packing))
            elif move == "in_place":
                x = block(x).mul_(0.9)
            elif move in ("reentrant", "non_reentrant"):
                both = nn.Sequential(block, self.blocks[other])
                x = checkpoint(both, x, use_reentrant=move == "reentrant") if torch.is_grad_enabled() else both(x)
            elif move == "borrow":
                x = x + 0.1 * functional.linear(functional.linear(x, block.up.weight).tanh(), block.down.weight)
            elif move == "inner_module":
                x = block.norm(x)
            elif move == "side_value":
                x = block(x)
                extra = extra + block.side_value
            elif move == "side_value_only":
                block(x)
                extra = extra + block.side_value
            elif move == "no_grad":
                with torch.no_grad():
                    shift = block(x)
                x = x + 0.1 * shift
        return {"outputs": [(self.head(x),)], "extra": Boxed(extra)}


MOVES = ["call"] * 4 + ["in_place", "reentrant", "non_reentrant", "borrow", "inner_module"]
MOVES += ["side_value", "side_value_only", "no_grad"]


def random_program(choose):
    indices = partial(choose.randrange, NUM_BLOCKS)
    return [
        (choose.choice(MOVES), indices(), indices(), choose.choice(list(PACKINGS))) for _ in range(choose.randrange(7))
    ]


def generated_loss(seed, world, model, step, slot):
    """Ranks agree on the passes that they run, and on nothing within them. Every third step repeats an earlier one."""
    agreed = random.Random(f"{seed} {step} {slot // world}")
    own = random.Random(f"{seed} {step % 3} {slot}")
    tokens, labels = batch(step, slot)
    if agreed.random() < 0.3:
        with agreed.choice([torch.no_grad, torch.inference_mode])():
            model(tokens, random_program(own))
    loss = 0
    for _ in range(agreed.choice([1, 1, 2])):
        result = model(tokens, random_program(own))
        loss = loss + functional.cross_entropy(result["outputs"][0][0].float(), labels) + result["extra"].value
    return loss


def generated_job(seed, world, **extra):
    choose = random.Random(seed)
    zero = {
        "stage3_max_reuse_distance": choose.choice([0, 0, 1500, 10**9]),
        "stage3_prefetch_bucket_size": choose.choice([0, 700, 10**9]),
    }
    model, loss = partial(Generated, seed), partial(generated_loss, seed, world)
    return Job(model, sgd, loss, steps=5, accumulation=choose.choice([1, 2]), clipping=1.0, zero=zero, extra=extra)


CASES = [(stage, seed) for stage in range(3) for seed in range(4)] + [(3, seed) for seed in range(24)]


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "seed"), CASES)
def test_generated_job_equals_plain_torch(stage, seed):
    world = 3 if seed % 4 == 3 and DEVICE == "cpu" else 2
    job = generated_job(seed, world)
    want = with_plain_torch(job, world)
    for got in run_on_ranks(with_dsbackend, job, stage, strict=seed % 2 == 0, world=world):
        assert_same_run(got, want)


PRECISIONS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "loss_scale": 64}},
}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_generated_job_in_any_precision_and_place(seed, tmp_path):
    choose, stage, dtype = random.Random(seed), seed % 4, list(PRECISIONS)[seed % 3]
    job = generated_job(100 + seed, 2, **PRECISIONS[dtype])
    state, weights = choose.choice(["cpu", "nvme"]), choose.choice([None, "cpu", "nvme"]) if stage == 3 else None
    got, other = run_on_ranks(run, offloaded(job, state, weights, tmp_path, ratio=choose.choice([0.5, 1])), stage)
    exact = with_plain_torch(job, 2)
    assert distance(got, other) == 0
    if dtype is torch.float32:
        assert_same_run(got, exact)
        return
    plain = with_plain_torch(job, 2, dtype, loss_scale=64 if dtype is torch.float16 else 1)
    # Only the order of the sums differs from that loop, which is less than all that 16 bits do to it.
    assert distance(got, plain) < distance(plain, exact)
    assert got.norms == pytest.approx(plain.norms, rel=torch.finfo(dtype).eps)
