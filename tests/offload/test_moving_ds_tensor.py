"""Assigning to `param.ds_tensor.data`, as ms-swift does to make room for vLLM."""

import gc
import io
from dataclasses import replace

import pytest
import torch

from dsbackend.errors import UsageError
from dsbackend_kernels import use_backend
from tests.support.gpu_standin import checker
from tests.support.jobs import sgd, train, whole_weights
from tests.support.offload_jobs import BF16, JOB, assert_equal_runs, finish, offloaded, rmsprop, run
from tests.support.ranks import run_on_ranks, run_on_standin


def move_model(model, device):
    for param in model.parameters():
        holder = getattr(param, "ds_tensor", param)
        holder.data = holder.data.to(device, non_blocking=True)


@use_backend("reference")
def train_with_moves(job, stage, moves_back):
    """Returns the bytes that each move has freed on the device, in units of this rank's weights."""
    gc.collect()
    engine = job.start(stage)
    weights = sum(bucket.weights.nbytes for bucket in engine.runtime.buckets)
    freed = []
    for step in range(job.steps - 1):
        train(engine, job, steps=[step])
        before = checker.requested
        move_model(engine.module, "cpu")
        freed.append((before - checker.requested) / weights)
        if moves_back:
            move_model(engine.module, "cuda")
            assert stage < 3 or checker.requested == before
    got, want = train(engine, job, steps=[job.steps - 1]), run(job, stage)
    finish(engine)
    assert_equal_runs(got, replace(want, losses=want.losses[-1:], norms=want.norms[-1:]))
    return freed


SHORT = replace(JOB, steps=3)


@pytest.mark.parametrize(
    ("world", "job", "moves_back"),
    [
        (2, replace(SHORT, extra=BF16), True),
        (2, replace(SHORT, optimizer=rmsprop), False),
        (2, replace(SHORT, zero={"stage3_param_persistence_threshold": 30}), True),
        (1, SHORT, True),
    ],
)
def test_moving_every_ds_tensor_frees_the_weights_and_training_goes_on(world, job, moves_back):
    assert run_on_standin(train_with_moves, job, 3, moves_back, world=world) == [[1, 1]] * world


@pytest.mark.parametrize(("stage", "job"), [(2, SHORT), (3, offloaded(SHORT, "cpu", "cpu"))])
def test_the_same_loop_does_no_harm_in_other_layouts(stage, job):
    run_on_standin(train_with_moves, job, stage, True)


def move_optimizer_state(optimizer, device):
    """ms-swift keeps the host's copies in the state itself."""
    for state in optimizer.state.values():
        for key, value in list(state.items()):
            if device == "cpu" and isinstance(value, torch.Tensor) and not value.is_cpu:
                buffer = state.setdefault(f"{key}_offload_buffer", torch.empty_like(value, device="cpu"))
                value.data = buffer.copy_(value, non_blocking=True)
            elif device == "cuda" and f"{key}_offload_buffer" in state:
                value.data = state[f"{key}_offload_buffer"].to(device, non_blocking=True)


@use_backend("reference")
def train_with_moved_state(job):
    engine = job.start(3)
    for step in range(job.steps):
        got = train(engine, job, steps=[step])
        move_model(engine.module, "cpu")
        state = [value for entry in engine.optimizer.state.values() for value in entry.values() if not value.is_cpu]
        before = checker.requested
        move_optimizer_state(engine.optimizer, "cpu")
        assert before - checker.requested >= sum(value.nbytes for value in state) > 0
        move_model(engine.module, "cuda")
        move_optimizer_state(engine.optimizer, "cuda")
        assert not any(value.is_cpu for value in state)
    finish(engine)
    torch.testing.assert_close(got.weights, run(job, 3).weights)


@pytest.mark.parametrize(
    ("world", "job"), [(1, SHORT), (2, replace(SHORT, extra=BF16)), (2, replace(SHORT, optimizer=rmsprop))]
)
def test_moving_the_optimizers_state_by_hand_frees_it_and_changes_no_result(world, job):
    run_on_standin(train_with_moved_state, job, world=world)


@use_backend("reference")
def left_after_offload_states(zero):
    """The share of the device's bytes that stays, with frozen weights and with stage 3's cache filled."""
    gc.collect()
    empty = checker.requested
    engine = replace(SHORT, model=partly_frozen, optimizer=sgd, zero=zero, extra=BF16).start(3)
    engine.backward(engine(torch.ones(1, 64, device="cuda", dtype=torch.bfloat16)).sum())
    engine.step()
    kept = [param.ds_tensor for param in engine.module.parameters()]
    with torch.no_grad():
        engine(torch.ones(1, 64, device="cuda", dtype=torch.bfloat16))
    held = checker.requested - empty
    engine.offload_states()
    assert all(shard.is_cpu for shard in kept)
    return (checker.requested - empty) / held


def partly_frozen():
    return torch.nn.Sequential(torch.nn.Linear(64, 64).requires_grad_(False), torch.nn.Linear(64, 64))


@pytest.mark.parametrize("world", [1, 2])
def test_offload_states_frees_cached_and_frozen_weights_whoever_holds_their_ds_tensors(world):
    zero = {"stage3_max_reuse_distance": 10**9, "stage3_param_persistence_threshold": 100}
    assert max(run_on_standin(left_after_offload_states, zero, world=world)) < 0.01


def swap_values(job):
    engine = job.start(3)
    before = train(engine, job, steps=[0]).weights
    shards = [param.ds_tensor for param in engine.module.parameters()]
    backups = [shard.data for shard in shards]
    for shard in shards:
        shard.data = shard * 2
    torch.testing.assert_close(whole_weights(engine.module), {name: 2 * value for name, value in before.items()})
    for shard, backup in zip(shards, backups, strict=True):
        shard.data = backup
    got = train(engine, job, steps=range(1, job.steps))
    torch.testing.assert_close(got.weights, run(job, 3).weights, rtol=0, atol=0)

    with pytest.raises(UsageError, match=r"cannot become \[1000\]"):
        shards[0].data = shards[0].new_empty(1000)
    torch.save(shards[0], file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), shards[0])


@pytest.mark.parametrize(("world", "job"), [(1, SHORT), (2, replace(SHORT, optimizer=rmsprop))])
def test_assigned_values_are_taken_and_the_old_ones_stay_as_a_backup(world, job):
    run_on_ranks(swap_values, job, world=world)
