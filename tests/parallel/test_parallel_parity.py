"""Losses, gradient norms and final weights equal one process of plain PyTorch, on the strict transport."""

from dataclasses import replace

import pytest

from tests.parallel.parallel_jobs import Job, assert_same, expected, train
from tests.support.ranks import run_on_ranks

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


@pytest.mark.parametrize("job", [Job(automatic=2), Job(tensor=2)], ids=["automatic", "layers"])
def test_after_zero_init_without_an_mpu(job):
    check(replace(job, stage=3, zero_init=True), 4)


@pytest.mark.parametrize(
    "job",
    [Job(), Job(strict=False, zero={"offload_param": {"device": "cpu"}}), Job(experts=2), Job(sequence=2)],
    ids=["data", "offload", "experts", "sequence"],
)
def test_hybrid_sharding(job):
    check(replace(job, stage=3, zero={**job.zero, "zero_hpz_partition_size": 2}), 4)
