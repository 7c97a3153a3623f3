"""Quantized weights and gradients, against one process that rounds the same blocks with a few lines of torch."""

import logging
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import dsbackend
from dsbackend.device.targets import Tier
from dsbackend.distributed.group import listeners
from dsbackend.engine.summary import model_state_bytes
from dsbackend.log import logger
from tests.support import parallel_jobs, pipeline_jobs, ranks
from tests.support.gpu_standin import checker
from tests.support.jobs import (
    Job,
    Run,
    TinyModel,
    cross_entropy,
    distance,
    sgd,
    train,
    whole_weights,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.ranks import run_on_gpu, run_on_ranks, run_on_standin
from tests.support.strict import strict_transport

WEIGHTS = {"zero_quantized_weights": True}
FROZEN = {"zero_quantized_nontrainable_weights": True}
GRADIENTS = {"zero_quantized_gradients": True}
BF16 = {"bf16": {"enabled": True}}
slow = pytest.mark.slow


def rounded(tensor, bits):
    blocks = functional.pad(tensor.detach().double().flatten(), (0, -tensor.numel() % 128)).view(-1, 128)
    step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((blocks / step).nan_to_num().round() * step).flatten()[: tensor.numel()].view_as(tensor).to(tensor.dtype)


def on_rounded_weights(model, step, slot):
    """The gradient passes the rounding straight through."""
    params = {name: param + (rounded(param, 7) - param).detach() for name, param in model.named_parameters()}
    return cross_entropy(lambda tokens: torch.func.functional_call(model, params, tokens), step, slot)


def on_rounded_frozen_weights(model, step, slot):
    params = {name: rounded(param, 7) for name, param in model.named_parameters() if not param.requires_grad}
    return cross_entropy(lambda tokens: torch.func.functional_call(model, params, tokens), step, slot)


def partly_frozen(seed=0):
    model = TinyModel(seed)
    for block in model.blocks:
        block.up.requires_grad_(False)
    return model


def assert_same_losses_and_weights(got, want):
    """A sum in another order may tip one weight to the next level, which moves the loss by about 1e-4."""
    for own, whole in zip(got.losses, want.losses, strict=True):
        torch.testing.assert_close(own, {slot: whole[slot] for slot in own}, rtol=1e-4, atol=0)
    torch.testing.assert_close(got.weights, want.weights, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("zero", "world"),
    [
        ({}, 2),
        ({"stage3_max_reuse_distance": 10**9}, 2),
        pytest.param({}, 3, marks=slow),
        pytest.param({"zero_hpz_partition_size": 2}, 4, marks=slow),
    ],
)
def test_the_model_computes_with_rounded_weights_and_trains_the_exact_ones(zero, world):
    job = Job(optimizer=sgd, steps=3, accumulation=2, zero=WEIGHTS | zero)
    want = with_plain_torch(replace(job, loss=on_rounded_weights), world)
    assert want.losses[0][0] != pytest.approx(with_plain_torch(job, world).losses[0][0], rel=2e-4)
    for got in run_on_ranks(with_dsbackend, job, 3, strict=True, world=world):
        assert_same_losses_and_weights(got, want)


def test_only_the_frozen_weights_are_rounded_by_their_own_key():
    job = Job(model=partly_frozen, optimizer=sgd, steps=3, zero=FROZEN)
    want = with_plain_torch(replace(job, loss=on_rounded_frozen_weights), 2)
    assert_same_losses_and_weights(run_on_ranks(with_dsbackend, job, 3, strict=True)[0], want)


def first_gradients(job, stage):
    with strict_transport():
        engine = job.start(stage)
        engine.backward(job.loss(engine, 0, dist.get_rank()))
        grads = {name: dsbackend.utils.safe_get_full_grad(p).cpu() for name, p in engine.module.named_parameters()}
        engine.step()
    return grads


@pytest.mark.parametrize(
    ("stage", "world"), [(0, 2), (2, 2), (3, 2), *(pytest.param(*job, marks=slow) for job in [(1, 2), (0, 3), (3, 3)])]
)
def test_each_ranks_gradient_is_rounded_once(stage, world):
    terms = []
    for slot in range(world):
        model = TinyModel().to(ranks.DEVICE)
        cross_entropy(model, 0, slot).backward()
        terms.append({name: param.grad.cpu() for name, param in model.named_parameters()})
    found = run_on_ranks(first_gradients, Job(zero=GRADIENTS), stage, world=world)
    torch.testing.assert_close(found[0], found[-1], rtol=0, atol=0)
    for name, got in found[0].items():
        exact = [term[name] for term in terms]
        coarse = [rounded(term, 5) for term in exact]
        # The rank that sums a block takes its own term exactly. Stage 0 rounds the sum to send it back.
        means = [(sum(coarse) - coarse[owner] + exact[owner]) / world for owner in range(world)]
        candidates = torch.stack([rounded(mean, 5) if stage == 0 else mean for mean in means])
        assert (candidates - got).abs().amin(0).max() < 1e-6, name


def assert_near(got, want, start):
    """Five bits move a gradient by about 6%, and seven a weight by 1%. A lost or doubled term would show as 50%."""
    got, want, start = (Run(weights={name: each[name].cpu() for name in got}) for each in (got, want, start))
    assert 0.001 < distance(got, want) / distance(start, want) < 0.15


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor": 2},
        {"automatic": 2},
        {"sequence": 2},
        {"experts": 2},
        {"zero_init": True},
        {"zero": {"zero_hpz_partition_size": 2}},
        {"zero": {"mics_shard_size": 2}},
    ],
    ids=str,
)
def test_with_other_kinds_of_parallelism(options):
    zero = {"stage3_param_persistence_threshold": 0, **WEIGHTS, **GRADIENTS, **options.get("zero", {})}
    job = parallel_jobs.Job(stage=3, steps=1, **options | {"zero": zero})
    got = run_on_ranks(parallel_jobs.train, job, world=4)[0]
    want = parallel_jobs.expected(job, job.replicas(4))
    assert_near(got.weights, want.weights, parallel_jobs.Model(job).state_dict())


@slow
def test_in_a_pipeline():
    job = pipeline_jobs.Job(zero=3, steps=1, zero_keys=WEIGHTS | GRADIENTS)
    start = nn.Sequential(*pipeline_jobs.make_layers()).state_dict()
    found = [weights for _, weights, _ in run_on_ranks(pipeline_jobs.on_pipeline, job, world=4)]
    assert torch.equal(found[0]["0.weight"], found[-1]["8.weight"])  # They are tied.
    assert_near(found[0] | found[-1], pipeline_jobs.on_plain_torch(job, 2)[1], start)


def overflow_on_one_rank(stage, value):
    job = Job(zero=WEIGHTS | GRADIENTS, extra={"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}})
    engine = job.start(stage)
    before = whole_weights(engine.module)
    # The blocks' first and last tensors, so that one of them is summed by the other rank.
    for step, param in enumerate([engine.module.blocks[1].norm.weight, engine.module.blocks[1].down.bias]):
        spoil = param.register_hook(lambda grad: grad.index_fill(0, grad.new_zeros(1).long(), value))
        if dist.get_rank():
            spoil.remove()
        torch.testing.assert_close(train(engine, job, steps=[step]).weights, before, rtol=0, atol=0)
        spoil.remove()
    assert engine.skipped_steps == 2


@pytest.mark.parametrize(("stage", "value"), [(0, torch.nan), (2, torch.inf), (3, -torch.inf)])
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step(stage, value):
    run_on_ranks(overflow_on_one_rank, stage, value)


def count_bytes(zero, stage, has_adapters):
    """What this rank sends in a bf16 step, by the algorithms of NCCL: a ring, or direct sends for an all-to-all."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128)) for _ in range(3)))
    for block in model if has_adapters else ():
        block[0].weight.requires_grad_(False)
    job = Job(zero={"stage3_param_persistence_threshold": 128, **zero}, extra=BF16)
    engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=job.config(stage))[0]
    sent = Counter()

    def count(operation, nbytes, size, seconds):
        sent[operation] += nbytes * (size - 1) / size * (2 if operation == "all_reduce" else 1)

    listeners.append(count)
    try:
        engine.backward(engine(torch.ones(1, 128, dtype=torch.bfloat16, device=engine.device)).sum())
        engine.step()
    finally:
        listeners.pop()
    return sent.total()


@pytest.mark.parametrize(
    ("stage", "zero", "has_adapters"),
    [(3, {}, False), (3, {"stage3_max_reuse_distance": 10**9}, False), (3, {}, True), (0, {}, False)],
)
def test_a_step_sends_at_most_half_of_the_bytes(stage, zero, has_adapters):
    plain, quantized = (
        run_on_ranks(count_bytes, zero | keys, stage, has_adapters)[0] for keys in ({}, WEIGHTS | GRADIENTS)
    )
    assert 0.3 * plain < quantized <= 0.5 * plain


def write_in_forward(zero, is_frozen):
    """Only the elements that were written may change. The others must not take the rounded values."""
    job = Job(model=partly_frozen if is_frozen else TinyModel, zero=zero, extra=BF16)
    engine = job.start(3)
    want = whole_weights(engine.module)
    up = engine.module.blocks[1].up

    def write(*_):
        up.weight.data[0, 0] = up.weight.data[-1, -1] = 0
        with dsbackend.zero.GatheredParameters(up.bias, modifier_rank=0):  # As DoRA does, only to read.
            pass

    hook = up.register_forward_pre_hook(write)
    with torch.no_grad():
        cross_entropy(engine, 0, 0)
        hook.remove()
        written = cross_entropy(engine, 0, 0).item()
    want["blocks.1.up.weight"][0, 0] = want["blocks.1.up.weight"][-1, -1] = 0
    torch.testing.assert_close(whole_weights(engine.module), want, rtol=0, atol=0)

    with torch.no_grad():
        with dsbackend.zero.GatheredParameters(up.weight, modifier_rank=0):
            up.weight.mul_(3)
        assert cross_entropy(engine, 0, 0).item() != written
    want["blocks.1.up.weight"] = (want["blocks.1.up.weight"].bfloat16() * 3).float()
    torch.testing.assert_close(whole_weights(engine.module), want, rtol=0, atol=0)


def test_a_write_in_forward_reaches_the_shard_and_the_rounding_does_not(tmp_path):
    run_on_ranks(write_in_forward, WEIGHTS, False)
    on_disk = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    run_on_ranks(write_in_forward, WEIGHTS | on_disk, False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("zero", "is_frozen"),
    [(FROZEN, True), pytest.param(WEIGHTS | {"offload_param": {"device": "cpu"}}, False, marks=slow)],
)
def test_writes_on_a_gpu(zero, is_frozen):
    run_on_gpu(write_in_forward, zero, is_frozen)


def train_save_and_resume(job, folder):
    first = job.start(3)
    train(first, job, steps=[0])
    first.save_checkpoint(folder)
    saved = whole_weights(first.module)
    whole = train(first, job, steps=[1])
    others = replace(job, model=lambda: partly_frozen(seed=1))
    second = others.start(3)
    train(second, job, steps=[0])
    second.load_checkpoint(folder)
    torch.testing.assert_close(vars(train(second, job, steps=[1])), vars(whole), rtol=0, atol=0)
    plain = replace(others, zero={}).start(2)
    plain.load_checkpoint(folder)
    torch.testing.assert_close(whole_weights(plain.module), saved, rtol=0, atol=0)
    return whole


@pytest.mark.gpu
def test_all_keys_on_a_gpu_train_resume_and_save_exact_weights(tmp_path):
    job = Job(model=partly_frozen, optimizer=sgd, steps=2, zero=WEIGHTS | FROZEN | GRADIENTS, extra=BF16)
    got = run_on_gpu(train_save_and_resume, job, tmp_path)[0]
    start = Run(weights=partly_frozen().bfloat16().float().state_dict())
    assert torch.equal(got.weights["blocks.0.up.weight"], start.weights["blocks.0.up.weight"])
    want = with_plain_torch(replace(job, loss=on_rounded_weights), 2, torch.bfloat16)
    # Five bits move a gradient by about 6%, and bf16 alone moves these weights by up to 5%.
    assert distance(got, want) < 0.12 * distance(start, want)


def measure_a_step(zero):
    job = Job(model=partly_frozen, zero=zero, extra=BF16)
    engine = job.start(3)
    train(engine, job, steps=[0])
    checker.reset()
    engine.backward(job.loss(engine, 1, 0))
    on_device = model_state_bytes(engine.module, engine.runtime, None)[Tier.DEVICE]
    return checker.counts["host syncs"], checker.counts["H2D bytes"], on_device


def test_frozen_weights_take_less_of_the_device_and_no_pass_waits_for_it():
    # With the same padding in both.
    plain, quantized = (run_on_standin(measure_a_step, keys)[0] for keys in (WEIGHTS | GRADIENTS, WEIGHTS | FROZEN))
    assert plain[:2] == quantized[:2] == run_on_standin(measure_a_step, {})[0][:2]
    frozen_blocks = 3 * 2  # Each block's `up` fills four, of which a rank has two.
    assert plain[2] - quantized[2] == frozen_blocks * (2 * 128 - (4 + 7 * 16))


def freeze_later(zero):
    engine = Job(zero=zero).start(3)
    engine.module.blocks[0].requires_grad_(False)
    engine.module.blocks[1].up.requires_grad_(False)
    handler = mock.Mock(level=logging.WARNING)
    with mock.patch.object(logger, "handlers", [handler]):
        engine.optimizer.quantize_nontrainable_params()
    return cross_entropy(engine, 0, 0).item(), [call.args[0].getMessage() for call in handler.handle.call_args_list]


def test_weights_that_are_frozen_later_are_quantized_on_request():
    model = TinyModel().to(ranks.DEVICE)
    loss, warnings = run_on_ranks(freeze_later, {})[0]
    assert loss == pytest.approx(cross_entropy(model, 0, 0).item(), rel=1e-6)
    assert "needs zero_quantized_nontrainable_weights" in warnings[0]

    model.blocks[0].requires_grad_(False)
    loss, warnings = run_on_ranks(freeze_later, FROZEN)[0]
    assert loss == pytest.approx(on_rounded_frozen_weights(model, 0, 0).item(), rel=1e-6)
    assert "blocks.1 are not quantized" in warnings[0]
