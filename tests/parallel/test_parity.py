"""Losses, gradient norms and final weights equal one process of plain PyTorch, on the strict transport."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsbackend
from dsbackend import parallel
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.distributed import group as transport
from tests.support import parallel_jobs as jobs
from tests.support.parallel_jobs import Job, assert_same, expected, train
from tests.support.ranks import run_on_ranks
from tests.support.strict import strict_transport

KINDS = {
    "automatic": Job(automatic=2),
    "automatic, copied key heads": Job(automatic=2, key_heads=1),
    "layers": Job(tensor=2),
    "layers, split norms": Job(tensor=2, splits_norms=True),
    "experts": Job(experts=2),
    "sequence": Job(sequence=2),
    "sequence, copied key heads": Job(sequence=2, key_heads=1),
}
PAIRS = {
    "automatic x data": Job(automatic=2),
    "copied key heads in pairs": Job(automatic=4),
    "automatic x experts": Job(automatic=2, experts=2, splits_experts=True),
    "layers x data": Job(tensor=2, splits_norms=True),
    "layers x experts": Job(tensor=2, experts=4),
    "layers x replicated experts": Job(tensor=2, experts=1),
    "layers x split experts": Job(tensor=2, experts=2, splits_experts=True),
    "split norms x experts": Job(tensor=2, experts=2, splits_norms=True),
    "layers x sequence": Job(tensor=2, sequence=2),
    "experts x data": Job(experts=2),
    "experts x sequence": Job(experts=4, sequence=2),
    "sequence x data": Job(sequence=2),
}


def check(job, world):
    assert_same(run_on_ranks(train, job, world=world), expected(job, job.replicas(world)))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_two_ranks(kind, stage):
    check(replace(KINDS[kind], stage=stage), 2)


def pairs_and_stages():
    """`make test` runs each pair at one stage."""
    for index, pair in enumerate(PAIRS):
        for stage in range(4):
            yield pytest.param(pair, stage, marks=() if stage == 3 - index % 4 else pytest.mark.slow)


@pytest.mark.parametrize(("pair", "stage"), list(pairs_and_stages()))
def test_each_pair_on_four_ranks(pair, stage):
    check(replace(PAIRS[pair], stage=stage), 4)


@pytest.mark.parametrize("kind", ["automatic", "layers", "experts", "sequence"])
def test_on_the_cpu_transport_with_offload(kind):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    check(replace(KINDS[kind], stage=3, strict=False, zero=offload), 2)


@pytest.mark.parametrize(
    "job", [Job(automatic=2), Job(tensor=2), Job(experts=2)], ids=["automatic", "layers", "experts"]
)
def test_after_zero_init_without_an_mpu(job):
    check(replace(job, stage=3, zero_init=True), 4)


@pytest.mark.parametrize(
    "job",
    [Job(), Job(strict=False, zero={"offload_param": {"device": "cpu"}}), Job(experts=2), Job(sequence=2)],
    ids=["data", "offload", "experts", "sequence"],
)
def test_hybrid_sharding(job):
    check(replace(job, stage=3, zero={**job.zero, "zero_hpz_partition_size": 2}), 4)


@pytest.mark.slow
def test_hybrid_sharding_of_tensor_parallel_slices():
    check(Job(stage=3, tensor=2, zero={"zero_hpz_partition_size": 2}), 8)


def sizes_of_gathering_groups():
    """In forward and backward. The update's exchange between nodes comes after them."""
    engine = jobs.make_engine(
        Job(
            stage=3,
            zero={
                "zero_hpz_partition_size": 2,
                "stage3_max_reuse_distance": 0,
                "stage3_param_persistence_threshold": 0,
            },
        )
    )
    transfers = []
    transport.listeners.append(lambda operation, _bytes, ranks, _seconds: transfers.append((operation, ranks)))
    try:
        engine.backward(engine(*jobs.batch(0, 0, engine.mesh["dp"].rank)))
    finally:
        transport.listeners.pop()
    return {ranks for operation, ranks in transfers if operation == "all_gather"}


def test_hybrid_sharding_gathers_within_a_node():
    assert run_on_ranks(sizes_of_gathering_groups, world=4) == [{2}] * 4


def layers_with_experts(shape, job=None):
    torch.manual_seed(0)
    blocks = [jobs.Block(shape, job) for _ in range(2)]
    return [nn.Embedding(jobs.VOCABULARY, jobs.WIDTH), *blocks, nn.Linear(jobs.WIDTH, jobs.VOCABULARY)]


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train_pipeline_of_experts(job, schedule):
    with strict_transport():
        module = dsbackend.PipelineModule(layers_with_experts(job, job), num_stages=2, loss_fn=cross_entropy)
        config = jobs.config_for(job.stage, dsbackend={"pipeline_schedule": schedule})
        engine = dsbackend.initialize(model=module, optimizer=jobs.sgd(module), config=config)[0]
        losses, norms = [], []
        for step in range(job.steps):
            batches = (jobs.batch(step, micro, engine.mesh["dp"].rank) for micro in range(jobs.ACCUMULATION))
            losses.append(engine.train_batch(batches).item())
            norms.append(float(engine.get_global_grad_norm()))
        parallel.use_mpu(None)
        return jobs.Outcome(losses, norms, full_state_dict(module, engine.mesh))


@pytest.mark.parametrize(("schedule", "stage"), [("1f1b", 0), ("gpipe", 1), ("interleaved", 2), ("zero_bubble", 3)])
def test_experts_in_a_pipeline(schedule, stage):
    job = Job(stage=stage, experts=2)
    model = nn.Sequential(*layers_with_experts(job))
    wanted = jobs.train_plain(model, lambda model, ids, labels: cross_entropy(model(ids), labels), num_replicas=2)
    assert_same(run_on_ranks(train_pipeline_of_experts, job, schedule, world=4), wanted)
