"""Checkpoints that move between degrees, and tensor x pipeline x data."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import dsbackend
from dsbackend import checkpoint, parallel
from dsbackend.checkpoint.job.consolidation import full_state_dict
from tests.support.parallel_jobs import (
    ACCUMULATION,
    VOCABULARY,
    WIDTH,
    Block,
    Job,
    Outcome,
    assert_same,
    batch,
    config_for,
    expected,
    make_engine,
    own_loss,
    sgd,
    train,
    train_engine,
    train_plain,
)
from tests.support.ranks import Ranks, run_on_ranks
from tests.support.strict import strict_transport


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((Job(automatic=2, stage=1), 2), (Job(automatic=4, stage=3), 4)),
        ((Job(automatic=4, stage=0), 4), (Job(tensor=2, splits_norms=True, stage=2), 2)),
        ((Job(experts=2, stage=2), 2), (Job(experts=1, stage=3), 2)),
        ((Job(experts=4, tensor=2, stage=1), 4), (Job(experts=2, stage=0), 2)),
        ((Job(stage=3), 2), (Job(tensor=2, stage=3, strict=False), 4)),
    ],
)
def test_a_job_resumes_at_other_degrees(before, after, tmp_path):
    (first, first_world), (second, second_world) = before, after
    run_on_ranks(train, replace(first, steps=2), save_to=tmp_path, world=first_world)

    outcomes = run_on_ranks(train, second, load_from=tmp_path, world=second_world)

    assert len(outcomes[0].losses) == 1
    assert_same(outcomes, expected(second, second.replicas(second_world)))


@pytest.mark.parametrize(
    ("job", "degrees"), [(Job(automatic=2, stage=3), {"tp": 2}), (Job(experts=2, stage=2), {"ep": 2})]
)
def test_merge_gives_the_whole_model_and_split_resumes(job, degrees, tmp_path):
    early = replace(job, steps=2)
    run_on_ranks(train, early, save_to=tmp_path / "saved")

    checkpoint.merge(tmp_path / "saved", tmp_path / "whole.safetensors")
    checkpoint.split(tmp_path / "saved", tmp_path / "split", 2, 1, **degrees)

    merged, wanted = load_file(tmp_path / "whole.safetensors"), expected(early, job.replicas(2)).weights
    assert set(wanted) - set(merged) <= {"lm_head.weight"}  # It is tied.
    torch.testing.assert_close(merged, {name: wanted[name] for name in merged}, rtol=1e-4, atol=1e-5)
    assert_same(run_on_ranks(train, job, load_from=tmp_path / "split"), expected(job, job.replicas(2)))


def resume_within_a_window(jobs, path):
    try:
        for micro, job in enumerate(jobs):
            engine = make_engine(job)
            engine.load_checkpoint(path)
            engine.backward(own_loss(engine, *batch(0, micro, 0)))
            engine.step()
            engine.save_checkpoint(path)
        return train_engine(engine, own_loss, range(1, 3))
    finally:
        parallel.use_mpu(None)


def test_gradients_of_which_ranks_hold_a_term_each_resume_within_a_window(tmp_path):
    jobs = [Job(tensor=2, splits_norms=True, stage=1), Job(tensor=2, splits_norms=True, stage=3)]
    assert_same(run_on_ranks(resume_within_a_window, jobs, tmp_path), expected(jobs[0], 1))


def seeded(kind, seed, *args, **kwargs):
    torch.manual_seed(seed)
    return kind(*args, **kwargs)


class SeededBlock(Block):
    """A stage builds only its own layers, so each has a seed of its own."""

    def __init__(self, seed, job=None):
        torch.manual_seed(seed)
        super().__init__(Job(), job)


class SeededEmbedding(parallel.VocabParallelEmbedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(VOCABULARY, WIDTH)


class SeededHead(parallel.ColumnParallelLinear):
    def __init__(self):
        torch.manual_seed(9)
        super().__init__(WIDTH, VOCABULARY)


def train_pipeline(stage):
    from dsbackend.parallel.pipeline.module import PipelineModule
    from dsbackend.parallel.pipeline.specs import LayerSpec
    from dsbackend.parallel.pipeline.topology import PipeModelDataParallelTopology

    with strict_transport():
        blocks = [LayerSpec(SeededBlock, seed, Job(tensor=2)) for seed in (1, 2)]
        model = PipelineModule(
            [LayerSpec(SeededEmbedding), *blocks, LayerSpec(SeededHead)],
            topology=PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=dist.get_world_size() // 4),
            loss_fn=parallel.vocab_parallel_cross_entropy,
            partition_method="uniform",
        )
        engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config_for(stage))[0]
        losses, norms = [], []
        for step in range(3):
            batches = (batch(step, micro, engine.mesh["dp"].rank) for micro in range(ACCUMULATION))
            losses.append(float(engine.train_batch(batches)))
            norms.append(float(engine.get_global_grad_norm()))
        weights = full_state_dict(model, engine.mesh)
    parallel.use_mpu(None)
    return Outcome(losses, norms, weights)


def plain_pipeline(num_replicas):
    ends = seeded(nn.Embedding, 0, VOCABULARY, WIDTH), seeded(nn.Linear, 9, WIDTH, VOCABULARY)
    model = nn.Sequential(ends[0], SeededBlock(1), SeededBlock(2), ends[1])
    return train_plain(model, lambda _, ids, labels: F.cross_entropy(model(ids).transpose(1, 2), labels), num_replicas)


@pytest.mark.parametrize("stage", [0, 3])
def test_tensor_x_pipeline(stage):
    assert_same(run_on_ranks(train_pipeline, stage, world=4), plain_pipeline(1))


@pytest.mark.slow
def test_tensor_x_pipeline_x_data_on_eight_ranks():
    wanted = plain_pipeline(2)
    with Ranks(8) as ranks:
        for stage in range(4):
            assert_same(ranks.run(train_pipeline, stage), wanted)
