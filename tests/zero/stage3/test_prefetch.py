"""What stage 3 gathers ahead or keeps from one pass for the next, and how much it has in flight."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock, create_autospec

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.zero import grouping
from dsbackend.zero.bucket import BufferState
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.reductions import Reductions
from tests.support.jobs import Job, TinyModel, cross_entropy, train, whole_weights
from tests.support.ranks import run_on_ranks, run_on_standin

# The units are the root and three blocks. One is gathered ahead, and the cache has room for none.
JOB = Job(zero={"stage3_prefetch_bucket_size": 1, "stage3_max_reuse_distance": 2})
WITHOUT_PREFETCH = Job(zero={**JOB.zero, "stage3_prefetch_bucket_size": 0})
WITHOUT_CACHE = Job(zero={**JOB.zero, "stage3_max_reuse_distance": 0})


def gathered(engine):
    return [unit.index for unit in engine.runtime.units if unit.is_resident]


def gathered_after_each_call(job):
    engine = job.start(3)
    train(engine, job, steps=[0, 1])
    found = []
    for slot in range(job.accumulation):
        loss = cross_entropy(engine, 2, slot)
        found.append(gathered(engine))
        engine.backward(loss)
        found.append(gathered(engine))
        engine.step()
    found.append(gathered(engine))
    assert not any(bucket.buffer_state is BufferState.GATHERING for bucket in engine.runtime.buckets)
    return found


def test_each_pass_finds_its_first_units_gathered():
    found = run_on_standin(gathered_after_each_call, replace(JOB, accumulation=2))[0]
    assert found == [[0, 3], [0, 1], [0, 3], [], [0, 1]]


def test_the_step_waits_for_two_units_however_many_may_be_prefetched():
    job = Job(zero={**JOB.zero, "stage3_prefetch_bucket_size": 10**6})
    assert run_on_ranks(gathered_after_each_call, job)[0][-1] == [0, 1]


@pytest.mark.parametrize("job", [WITHOUT_PREFETCH, WITHOUT_CACHE])
def test_either_size_key_keeps_the_step_from_gathering(job):
    assert run_on_ranks(gathered_after_each_call, job)[0] == [[0, 3], [], []]


def halve_shard_on_one_rank(engine, _kept):
    if dist.get_rank() == 0:
        engine.module.blocks[0].up.weight.ds_tensor.mul_(0.5)


def halve_kept_ds_tensor(engine, kept):
    kept.setdefault("shard", engine.module.blocks[0].up.weight.ds_tensor if not kept else None).mul_(0.5)


def halve_kept_view(engine, kept):
    kept.setdefault("shard", engine.module.blocks[0].up.weight.ds_tensor.data if not kept else None).mul_(0.5)


def halve_gathered(engine, _kept):
    with dsbackend.zero.GatheredParameters(engine.module.blocks[0].up.weight, modifier_rank=0):
        engine.module.blocks[0].up.weight.data.mul_(0.5)


def evaluate(engine, _kept):
    with torch.no_grad():
        engine.module.blocks[2](torch.ones(1, 13, device=engine.device))


def train_with(job, between_steps):
    engine, kept, losses = job.start(3), {}, []
    for step in range(6):
        losses.append(cross_entropy(engine, step, dist.get_rank()))
        engine.backward(losses[-1])
        engine.step()
        between_steps(engine, kept)
    return [loss.item() for loss in losses], whole_weights(engine.module)


@pytest.mark.parametrize(
    "between_steps", [halve_shard_on_one_rank, halve_kept_ds_tensor, halve_kept_view, halve_gathered, evaluate]
)
def test_what_user_code_does_between_steps_has_the_same_effect(between_steps):
    want, got = (run_on_ranks(train_with, job, between_steps) for job in (WITHOUT_PREFETCH, JOB))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def steps_that_prefetch_in_vain():
    engine, steps = JOB.start(3), []
    for step in range(12):
        engine.backward(cross_entropy(engine, step, 0))
        engine.step()
        steps += [step] if gathered(engine) else []
        engine.empty_partition_cache()
        assert not gathered(engine)
    return steps


def test_a_prefetch_that_goes_to_waste_is_made_less_and_less_often():
    assert run_on_ranks(steps_that_prefetch_in_vain)[0] == [0, 1, 3, 7]


def most_reductions_in_flight(stage, size):
    engine, counts = Job(zero={"reduce_bucket_size": size}).start(stage), [0]
    with pytest.MonkeyPatch.context() as patch:
        for name, change in (("start_reduction", 1), ("finish_reduction", -1)):

            def counted(*args, original=getattr(Gradient, name), change=change):  # noqa: B008
                counts.append(counts[-1] + change)
                return original(*args)

            patch.setattr(Gradient, name, counted)
        engine.backward(cross_entropy(engine, 0, 0))
    return max(counts)


@pytest.mark.parametrize(("stage", "size", "most"), [(2, 1, 1), (3, 1, 1), (3, 10**8, 4)])
def test_reduce_bucket_size_bounds_the_reductions_in_flight(stage, size, most):
    assert run_on_ranks(most_reductions_in_flight, stage, size)[0] == most


def test_blocks_queue_up_in_the_room_that_the_output_layer_took():
    def millions_in_flight(sizes):
        started = []
        for size in sizes:
            started.append(Mock(**{"bucket.layout.numel": size * 10**6, "finish_reduction.return_value": None}))
            reductions.start(started[-1])
            yield sum(each.bucket.layout.numel // 10**6 for each in started if not each.finish_reduction.called)
        reductions.finish()

    reductions = Reductions(max_numel=10**9)
    assert list(millions_in_flight([20, *[10] * 6])) == [20, 30, 40, 30, 40, 40, 40]
    assert list(millions_in_flight([10] * 4)) == [10, 20, 20, 20]


def train_persistent(size, freezes_base):
    """Returns the weights, and how many reductions had started when backward reached the first block."""
    threshold = {"stage3_param_persistence_threshold": 50 if freezes_base else 10**5}
    job = Job(zero={**threshold, "reduce_bucket_size": size}, accumulation=2, model=partial(model_with, freezes_base))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "_MIN_OWN_BUCKET_NUMEL", 1)
        engine, counts = job.start(3), []
        start = create_autospec(Gradient.start_reduction, side_effect=Gradient.start_reduction)
        patch.setattr(Gradient, "start_reduction", start)
        engine.module.blocks[0].norm.weight.register_hook(lambda _: counts.append(start.call_count))
        return train(engine, job).weights, counts[0]


def model_with(frozen_base):
    model = TinyModel()
    for param in model.parameters():
        param.requires_grad_(not frozen_base or param.numel() <= 50)
    return model


@pytest.mark.parametrize("freezes_base", [False, True])
def test_persistent_parameters_that_exceed_a_bucket_are_reduced_with_their_blocks(freezes_base):
    (want, together), (got, apart) = (run_on_ranks(train_persistent, size, freezes_base)[0] for size in (10**8, 1))
    assert (together, apart) == (0, 2)
    torch.testing.assert_close(got, want)
