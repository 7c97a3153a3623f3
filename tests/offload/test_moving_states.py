"""`offload_states`, `reload_states` and automatic offload."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dsbackend.device.targets import Tier
from dsbackend.engine.summary import model_state_bytes
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.utils import safe_get_full_optimizer_state
from dsbackend_kernels import use_backend
from tests.support.gpu_standin import checker
from tests.support.jobs import adamw, slots_of_this_rank, train
from tests.support.offload_jobs import BF16, JOB, adafactor, assert_equal_runs, finish, offloaded, rmsprop, run
from tests.support.ranks import Ranks, run_on_gpu, run_on_ranks, use_redirect

BUDGET = 200_000  # A step of the job takes about half of it.


@pytest.fixture(scope="module")
def own_ranks():
    """On these, no other test has left anything on the device."""
    with Ranks(2, setup=use_redirect, device="standin") as ranks:
        yield ranks


@use_backend("reference")  # The kernels make no difference here, and Triton's interpreter is slow.
def train_with_interruptions(job, stage, reloads):
    engine = job.start(stage)

    def interrupt():
        engine.offload_states(non_blocking=True)
        if reloads:
            engine.reload_states(non_blocking=True)

    for step in range(job.steps - 1):
        for slot in slots_of_this_rank(job.accumulation):
            interrupt()
            engine.backward(job.loss(engine, step, slot))
            interrupt()
            engine.step()
    got, want = train(engine, job, steps=[job.steps - 1]), run(job, stage)
    finish(engine)
    assert_equal_runs(got, replace(want, losses=want.losses[-1:], norms=want.norms[-1:]))


@pytest.mark.gpu
@pytest.mark.parametrize("reloads", [True, False])
@pytest.mark.parametrize(
    ("stage", "job"),
    [
        *((stage, JOB) for stage in range(4)),
        *((stage, replace(JOB, extra=BF16)) for stage in (2, 3)),
        (2, offloaded(replace(JOB, extra=BF16), "cpu")),
        (2, replace(JOB, optimizer=rmsprop)),
        (3, replace(JOB, optimizer=adafactor, extra=BF16)),
    ],
)
def test_moving_state_between_any_two_calls_changes_no_result(stage, job, reloads):
    run_on_gpu(train_with_interruptions, job, stage, reloads)


def bytes_freed_by_each_kind(stage):
    from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

    job = replace(JOB, extra=BF16)
    gc.collect()
    engine = job.start(stage)
    train(engine, job)
    numel = sum(shard.numel for shard in engine.sharded_optimizer.shards)
    state = safe_get_full_optimizer_state(engine.head.bias, "exp_avg").cpu()
    before, freed = checker.requested, {}
    for kind in OffloadStateTypeEnum:
        engine.offload_states(include={kind}, device=OffloadDeviceEnum.cpu)
        freed[kind.value] = (before - checker.requested) / numel
        assert torch.equal(safe_get_full_optimizer_state(engine.head.bias, "exp_avg").cpu(), state)
        engine.reload_states()
        assert checker.requested == before
    engine.offload_states()
    return freed, max(block.nbytes for block in checker.blocks.values())


@pytest.mark.parametrize(("stage", "weights"), [(2, 4), (3, 2)])
def test_each_kind_frees_its_bytes_on_the_device(stage, weights, own_ranks):
    freed, largest_left = own_ranks.run(bytes_freed_by_each_kind, stage)[0]
    assert freed == {
        "optim_states": 8,
        "hp_params": 4,
        "lp_params": weights,
        "lp_grads": 0,
        "contiguous_grad_buffer": 0,
    }
    # The norm stays, and padding, and a table with 24 bytes for each of the gradients in this rank's shards.
    assert largest_left <= 24 * 11


def refuse_bad_arguments():
    engine = JOB.start(3)
    with pytest.raises(ConfigError, match=r"optimizer_states.*optim_states, hp_params"):
        engine.offload_states(include=["optimizer_states"])
    with pytest.raises(UnsupportedError, match="nvme"):
        engine.offload_states(device="nvme")


def test_bad_arguments_are_named():
    run_on_ranks(refuse_bad_arguments)


def automatic(job, budget):
    return replace(job, extra={**job.extra, "dsbackend": {"offload": "auto", "offload_budget": budget}})


def place_within_budget(job, stage, ballast_bytes):
    """Where the shards are after each step, and each step's peak. Ballast stands for activations, on rank 1 only."""
    gc.collect()
    job = replace(job, steps=len(ballast_bytes))
    engine, placements, peaks = automatic(job, BUDGET).start(stage), [], []
    reset_peak = torch.cuda.reset_peak_memory_stats
    with mock.patch("torch.cuda.reset_peak_memory_stats"):  # Or the engine would reset it before it is read here.
        for step, nbytes in enumerate(ballast_bytes):
            ballast = torch.empty(nbytes * engine.global_rank, dtype=torch.uint8, device="cuda")
            reset_peak()
            got = train(engine, job, steps=[step])
            held = model_state_bytes(engine.module, engine.runtime, engine.sharded_optimizer)
            placements.append((held[Tier.DEVICE], held[Tier.HOST]))
            peaks.append(torch.cuda.max_memory_allocated())
            del ballast
    finish(engine)
    torch.testing.assert_close(got.weights, run(job, stage).weights, rtol=1e-5, atol=1e-6)
    return placements, peaks


@pytest.mark.parametrize(("stage", "optimizer"), [(2, adamw), (3, adamw), (2, rmsprop), (3, adafactor)])
def test_automatic_offload_keeps_what_fits_and_follows_the_peak(stage, optimizer, own_ranks):
    job = replace(JOB, optimizer=optimizer)
    (first, _), (second, _) = own_ranks.run(place_within_budget, job, stage, [0, 0, 2 * BUDGET, 2 * BUDGET])
    assert first == second
    assert [host for _, host in first[:2]] == [0, 0]
    assert first[2] == first[3]
    assert first[3][0] == (0 if stage == 3 else weight_bytes())


def test_a_tight_budget_is_filled_and_not_exceeded(own_ranks):
    _, (_, [peak_without_state]) = own_ranks.run(place_within_budget, JOB, 2, [0])
    # Beside the engine's headroom of 3%, this leaves room for half of the state, which is 1.5 times the weights.
    ballast = int(0.97 * BUDGET - peak_without_state - 0.75 * weight_bytes())
    _, (placements, peaks) = own_ranks.run(place_within_budget, JOB, 2, [ballast] * 3)
    device, host = placements[-1]
    assert placements == [(device, host)] * 3
    assert device > weight_bytes() and host > 0
    assert 0.85 * BUDGET < min(peaks) <= max(peaks) <= BUDGET


def shard_sizes():
    return [shard.numel for shard in JOB.start(2).sharded_optimizer.shards]


def weight_bytes():
    return 4 * sum(map(sum, run_on_ranks(shard_sizes)))


def tiers_after_a_step(budget, folder):
    job = offloaded(JOB, "nvme", None, folder)
    engine = automatic(job, budget).start(3)
    assert_equal_runs(train(engine, job), run(JOB, 3))
    return {shard.target.tier for shard in engine.sharded_optimizer.shards}


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "tier"), [(None, Tier.DEVICE), (1000, Tier.DISK)])
def test_automatic_offload_measures_the_real_device(budget, tier, tmp_path):
    assert run_on_ranks(tiers_after_a_step, budget, tmp_path) == [{tier}, {tier}]
