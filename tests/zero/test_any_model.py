"""Generated models and step sequences, in which ranks do different things, train as one process would."""

import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dsbackend
from tests.support.jobs import (
    VOCABULARY,
    WIDTH,
    Block,
    Job,
    assert_same_run,
    batch,
    distance,
    sgd,
    slots_of_this_rank,
    whole_weights,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.offload_jobs import offloaded, run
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


# Each habit is what a training loop does to one parameter, in the same words for the engine and for plain PyTorch.


def clamp_weight(model, optimizer, param):
    with dsbackend.zero.GatheredParameters(param):
        param.data.clamp_(-0.1, 0.1)


def replace_weight(model, optimizer, param):
    with dsbackend.zero.GatheredParameters(param, modifier_rank=1):
        param.data = param.data.flip(0)


def move_toward_first_block(model, optimizer, param):
    source, target = (list(model.blocks[index].norm.parameters()) for index in (0, 2))
    with dsbackend.zero.GatheredParameters(source + target), torch.no_grad():
        torch._foreach_lerp_(target, source, 0.5)


def unfreeze(model, optimizer, param):
    frozen = [each for each in model.parameters() if not each.requires_grad][:2]
    for each in frozen:
        each.requires_grad_(True)
    if frozen:
        optimizer.add_param_group({"params": frozen, "lr": 0.03})


def halve_rate(model, optimizer, param):
    optimizer.param_groups[0]["lr"] /= 2


def damp_state(model, optimizer, param):
    for name, value in optimizer.state[param].items():
        if name != "step":
            value.mul_(0.25)


def forget_state(model, optimizer, param):
    optimizer.state.pop(param, None)


def decay_from_a_step_hook(model, optimizer, param):
    optimizer.register_step_post_hook(lambda *_: param.data.mul_(0.9))


def initialize_again(model, optimizer, param):
    with dsbackend.zero.GatheredParameters(param, modifier_rank=0):
        nn.init.constant_(param, 0.05)


def clip(model, optimizer, param):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def mask_gradient(model, optimizer, param):
    param.grad[::2] = 0


def drop_gradient(model, optimizer, param):
    param.grad = None


def assign_gradient(model, optimizer, param):
    param.grad = torch.full(param.grad.shape, 0.01, device=DEVICE)


def zero_block(model, optimizer, param):
    model.blocks[1].zero_grad(set_to_none=False)


def discard_batch(model, optimizer, param):
    model.zero_grad()


BEFORE_FORWARD = [clamp_weight, replace_weight, move_toward_first_block, unfreeze, halve_rate, damp_state, forget_state]
BEFORE_FORWARD += [decay_from_a_step_hook, initialize_again]
BEFORE_STEP = [clamp_weight, clip, mask_gradient, drop_gradient, assign_gradient, zero_block, discard_batch]


def practise(habits, seed, model, optimizer):
    choose = random.Random(seed)
    for habit in choose.sample(habits, 2):
        is_clear = habits is BEFORE_FORWARD
        if params := [p for p in model.parameters() if p.requires_grad and (is_clear or p.grad is not None)]:
            habit(model, optimizer, choose.choice(params))


def trained_only(kind, model):
    params = [param for param in model.parameters() if param.requires_grad]
    return kind(params, lr=0.02, **({"momentum": 0.9} if kind is torch.optim.SGD else {"eps": 0.01}))


def train_beside_plain_torch(job, stage, seed):
    engine, twin = job.start(stage), job.model().to(DEVICE)
    optimizer, num_slots = job.optimizer(twin), 2 * job.accumulation
    for step in range(job.steps):
        practise(BEFORE_FORWARD, f"{seed} {step}", twin, optimizer)
        for param in filter(lambda param: param.requires_grad, twin.parameters()):
            param.grad = torch.zeros_like(param)  # As in DeepSpeed, an unused parameter has a gradient of zero.
        for first in range(0, num_slots, 2):
            (sum(job.loss(twin, step, slot) for slot in (first, first + 1)) / num_slots).backward()
            if step % 2 and first + 2 < num_slots:
                clip(twin, optimizer, None)
        practise(BEFORE_STEP, f"{seed} {step}", twin, optimizer)
        optimizer.step()

        practise(BEFORE_FORWARD, f"{seed} {step}", engine.module, engine.optimizer)
        for slot in slots_of_this_rank(job.accumulation):
            engine.backward(job.loss(engine, step, slot))
            if engine.is_gradient_accumulation_boundary():
                practise(BEFORE_STEP, f"{seed} {step}", engine.module, engine.optimizer)
            elif step % 2:
                clip(engine.module, engine.optimizer, None)
            engine.step()
        want = {name: value.cpu() for name, value in twin.state_dict().items()}
        torch.testing.assert_close(whole_weights(engine.module), want, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_generated_habits_take_effect(seed, tmp_path):
    choose, stage = random.Random(seed), [0, 1, 2, 3, 3, 3][seed % 6]
    job = generated_job(200 + seed, 2)
    kind = choose.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
    zero = job.zero | {"stage3_param_persistence_threshold": choose.choice([0, 30])}
    job = replace(job, optimizer=partial(trained_only, kind), clipping=0.0, zero=zero)
    if stage > 0 and choose.random() < 0.3:
        job = offloaded(job, "cpu", choose.choice([None, "cpu"]) if stage == 3 else None, tmp_path)
    run_on_ranks(train_beside_plain_torch, job, stage, seed)
