"""`offload_states`, `reload_states` and automatic offload."""

from dataclasses import replace

import pytest
import torch
from offload_jobs import BF16, JOB, adafactor, assert_equal_runs, finish, offloaded, rmsprop, run

from dsbackend.engine.summary import model_state_bytes
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.offload.places import Tier
from dsbackend.utils import safe_get_full_optimizer_state
from tests.support.delayed_memory import delayed_memory
from tests.support.jobs import adamw, slots_of_this_rank, train
from tests.support.ranks import DEVICE, run_on_ranks, run_on_swapped_ranks

on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="It reads DelayedMemory's accounts")


def start(job, stage):
    with delayed_memory():
        return job.start(stage)


def train_with_interruptions(job, stage, reloads):
    engine = start(job, stage)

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
    got, want = train(engine, job, steps=[job.steps - 1]), run(job, stage, is_delayed=False)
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
    run_on_ranks(train_with_interruptions, job, stage, reloads)


def bytes_freed_by_each_kind(stage):
    from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

    job = replace(JOB, extra=BF16)
    engine = start(job, stage)
    train(engine, job)
    memory, numel = engine.runtime.memory, sum(shard.numel for shard in engine.sharded_optimizer.shards)
    state, before, freed = safe_get_full_optimizer_state(engine.head.bias, "exp_avg"), memory.used(), {}
    for kind in OffloadStateTypeEnum:
        engine.offload_states(include={kind}, device=OffloadDeviceEnum.cpu)
        freed[kind.value] = (before - memory.used()) / numel
        assert torch.equal(safe_get_full_optimizer_state(engine.head.bias, "exp_avg"), state)
        engine.reload_states()
        assert memory.used() == before
    engine.offload_states()
    return freed, memory.used()


@on_cpu_only
@pytest.mark.parametrize(("stage", "weights"), [(2, 4), (3, 2)])
def test_each_kind_frees_its_bytes_on_the_device(stage, weights):
    freed, left = run_on_swapped_ranks(bytes_freed_by_each_kind, stage)[0]
    assert freed == {
        "optim_states": 8,
        "hp_params": 4,
        "lp_params": weights,
        "lp_grads": 0,
        "contiguous_grad_buffer": 0,
    }
    assert left == 0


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


def place_within(job, stage, budget, activation_bytes):
    """Where the shards are after each step, and its peak. Only rank 1 has activations."""
    job = replace(job, steps=len(activation_bytes))
    engine = start(automatic(job, budget), stage)
    memory, placements = engine.runtime.memory, []
    for step, nbytes in enumerate(activation_bytes):
        memory.activation_bytes = nbytes * engine.global_rank
        got = train(engine, job, steps=[step])
        held = model_state_bytes(engine.module, engine.runtime, engine.sharded_optimizer)
        placements.append((held[Tier.DEVICE], held[Tier.HOST]))
    finish(engine)
    torch.testing.assert_close(got.weights, run(job, stage, is_delayed=False).weights, rtol=1e-5, atol=1e-6)
    return placements, memory.peak()


@on_cpu_only
@pytest.mark.parametrize(("stage", "optimizer"), [(2, adamw), (3, adamw), (2, rmsprop), (3, adafactor)])
def test_automatic_offload_keeps_what_fits_and_follows_the_peak(stage, optimizer):
    job = replace(JOB, optimizer=optimizer)
    (roomy, _), _ = run_on_ranks(place_within, job, stage, 100_000, [0, 0])
    assert [host for _, host in roomy] == [0, 0]

    (first, _), (second, _) = run_on_ranks(place_within, job, stage, 100_000, [0, 0, 200_000, 200_000])
    assert first == second
    assert first[1][1] == 0 and first[2] == first[3]
    assert first[3][0] == (0 if stage == 3 else weight_bytes())


@on_cpu_only
def test_a_tight_budget_is_filled_and_not_exceeded():
    (_, (placements, peak)) = run_on_ranks(place_within, JOB, 2, 100_000, [66_000] * 3)
    device, host = placements[-1]
    assert placements == [(device, host)] * 3
    assert device > weight_bytes() and host > 0
    assert 85_000 < peak <= 100_000


def shard_sizes():
    return [shard.numel for shard in JOB.start(2).sharded_optimizer.shards]


def weight_bytes():
    return 4 * sum(map(sum, run_on_ranks(shard_sizes)))


def tiers_after_a_step(budget, folder):
    job = offloaded(JOB, "nvme", None, folder)
    engine = automatic(job, budget).start(3)
    assert_equal_runs(train(engine, job), run(JOB, 3, is_delayed=False))
    return {shard.place.tier for shard in engine.sharded_optimizer.shards}


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "tier"), [(None, Tier.DEVICE), (1000, Tier.DISK)])
def test_automatic_offload_measures_the_real_device(budget, tier, tmp_path):
    assert run_on_ranks(tiers_after_a_step, budget, tmp_path) == [{tier}, {tier}]
