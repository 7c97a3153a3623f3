"""One job of each kind on two GPU ranks with NCCL, against one process of plain PyTorch. tests/offload has more."""

from dataclasses import replace

import pytest
import torch

from tests.support import jobs, parallel_jobs, pipeline_jobs
from tests.support.delays import delayed_transfers
from tests.support.gpu_standin import checker
from tests.support.jobs import Job, assert_same_run, distance, train, with_dsbackend, with_plain_torch
from tests.support.ranks import GPU, SHARED_CARD_BACKEND, run_on_gpu

pytestmark = pytest.mark.gpu

JOB = Job(steps=3, accumulation=2, clipping=0.5)
LOSS_SCALE = 2**8
PRECISIONS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "loss_scale": LOSS_SCALE}},
}
ON_HOST = {name: {"device": "cpu", "pin_memory": True} for name in ("offload_optimizer", "offload_param")}


def assert_trained(runs, dtype=torch.float32):
    """In 16 bits, sums in another order flip roundings. That is a few bf16 steps of 0.4%, or fp16 steps of 0.05%."""
    want = with_plain_torch(JOB, 2, dtype, LOSS_SCALE if dtype == torch.float16 else 1)
    start = jobs.Run(weights=jobs.TinyModel().to(dtype).float().state_dict())
    for got in runs:
        if dtype == torch.float32:
            assert_same_run(got, want)
        else:
            assert distance(got, want) < {torch.bfloat16: 0.05, torch.float16: 0.01}[dtype] * distance(start, want)
            assert got.norms == pytest.approx(want.norms, rel=0.02)


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("stage", range(4))
def test_every_stage_and_precision(stage, dtype):
    assert_trained(run_on_gpu(with_dsbackend, replace(JOB, extra=PRECISIONS[dtype]), stage), dtype)


def save_and_resume(job, stage, folder):
    """Training goes on at once after the save, as a background save must allow."""
    first = job.start(stage)
    start = train(first, job, steps=[0])
    first.save_checkpoint(folder)
    whole = train(first, job, steps=[1, 2])
    first.destroy()
    second = replace(job, model=lambda: jobs.TinyModel(seed=1)).start(stage)
    second.load_checkpoint(folder)
    resumed = train(second, job, steps=[1, 2])
    second.destroy()
    torch.testing.assert_close(vars(resumed), vars(whole), rtol=0, atol=0)
    return jobs.Run(start.losses + resumed.losses, start.norms + resumed.norms, resumed.weights)


@pytest.mark.parametrize(
    ("stage", "dtype", "zero", "in_background"),
    [(2, torch.float32, {}, False), (3, torch.bfloat16, {}, True), (3, torch.float32, ON_HOST, True)],
)
def test_save_and_resume(stage, dtype, zero, in_background, tmp_path):
    job = replace(JOB, zero=zero, extra={**PRECISIONS[dtype], "dsbackend": {"async_checkpoint": in_background}})
    assert_trained(run_on_gpu(save_and_resume, job, stage, tmp_path), dtype)


@pytest.mark.parametrize(("schedule", "stage", "replicas"), [("1f1b", 1, 1), ("dualpipev", 3, 2)])
def test_pipeline(schedule, stage, replicas):
    job = pipeline_jobs.Job(schedule, zero=stage, steps=2)
    results = run_on_gpu(pipeline_jobs.on_pipeline, job, world=job.stages * replicas)
    pipeline_jobs.assert_same(results, pipeline_jobs.on_plain_torch(job, replicas))


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(parallel_jobs.Job(stage=3, automatic=2), id="automatic tensor"),
        pytest.param(parallel_jobs.Job(stage=1, tensor=2, splits_norms=True), id="tensor"),
        pytest.param(parallel_jobs.Job(stage=2, experts=2), id="expert"),
        pytest.param(parallel_jobs.Job(stage=3, sequence=2), id="sequence"),
    ],
)
def test_model_parallelism(job):
    parallel_jobs.assert_same(run_on_gpu(parallel_jobs.train, job), parallel_jobs.expected(job, job.replicas(2)))


def train_with_delays(job):
    with delayed_transfers():
        return with_dsbackend(job, 3)


def test_late_copies_and_collectives_change_no_result():
    assert_trained(run_on_gpu(train_with_delays, replace(JOB, zero=ON_HOST)))


def step_without_a_sync(job, stage):
    engine = job.start(stage)
    train(engine, job, steps=[0, 1])  # The first steps compile kernels and record the order of the modules.
    batches = [jobs.batch(2, slot) for slot in jobs.slots_of_this_rank(job.accumulation)]
    checker.reset()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens, labels in batches:
            engine.backward(torch.nn.functional.cross_entropy(engine(tokens).float(), labels))
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return engine.global_steps, checker.counts["host syncs"]


@pytest.mark.skipif(SHARED_CARD_BACKEND == "gloo", reason="Gloo itself waits for the device.")
@pytest.mark.parametrize(("stage", "dtype"), [(0, torch.float32), (2, torch.float16), (3, torch.bfloat16)], ids=str)
def test_a_step_never_synchronizes_a_stream(stage, dtype):
    for steps, host_syncs in run_on_gpu(step_without_a_sync, replace(JOB, extra=PRECISIONS[dtype]), stage):
        assert steps == 3
        if GPU == "standin":  # It also sees waits for events, and a step has one: for the gradient norm.
            assert host_syncs == 1
