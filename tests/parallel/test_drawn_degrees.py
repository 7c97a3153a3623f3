"""Any legal degrees on up to 8 ranks train as one process does. Each seed draws one layout."""

import random
from itertools import product
from typing import NamedTuple

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend import parallel
from dsbackend.pipe import LayerSpec, PipeModelDataParallelTopology
from dsbackend.sharding.dims import divisors
from tests.parallel.test_parity import cross_entropy
from tests.support import parallel_jobs as jobs
from tests.support.parallel_jobs import Job, assert_same
from tests.support.ranks import run_on_ranks
from tests.support.strict import strict_transport

STEPS = 2
QUICK_SEEDS = (0, 1, 2, 3)


class Draw(NamedTuple):
    world: int
    stages: int
    schedule: str
    job: Job


def draw(seed):
    rng = random.Random(seed)
    world = rng.choice([4, 4, 6, 8, 8])
    legal = [
        (stages, tensor, sequence)
        for stages, tensor, sequence in product((1, 2, 3, 4), (1, 2, 4), (1, 2, 4))
        if world % (stages * tensor * sequence) == 0
        and jobs.HEADS % (tensor * sequence) == 0
        and 1 in (stages, sequence)
    ]
    stages, tensor, sequence = rng.choice(legal)
    data = world // (stages * tensor)
    is_automatic = tensor > 1 and stages == sequence == 1 and rng.random() < 0.6
    splits_norms = tensor > 1 and stages == 1 and not is_automatic and rng.random() < 0.5
    splits_experts = is_automatic or (tensor > 1 and not splits_norms and rng.random() < 0.5)
    holders = data if splits_experts else data * tensor
    stage = rng.randrange(4)
    job = Job(
        stage=stage,
        automatic=tensor if is_automatic else 1,
        tensor=1 if is_automatic else tensor,
        sequence=sequence,
        experts=rng.choice([0, *(size for size in divisors(jobs.NUM_EXPERTS) if holders % size == 0)]),
        splits_norms=splits_norms,
        splits_experts=splits_experts,
        key_heads=rng.choice([count for count in (1, 2, 4) if is_automatic or count % tensor == 0]),
        steps=STEPS,
        zero={"zero_hpz_partition_size": rng.choice(divisors(data))} if stage == 3 else {},
    )
    return Draw(world, stages, rng.choice(["1f1b", "gpipe", "zero_bubble"]), job)


def layer_specs(shape, job=None):
    blocks = [LayerSpec(jobs.Block, shape, job) for _ in range(2)]
    ends = LayerSpec(nn.Embedding, jobs.VOCABULARY, jobs.WIDTH), LayerSpec(nn.Linear, jobs.WIDTH, jobs.VOCABULARY)
    return [ends[0], *blocks, ends[1]]


def train_pipeline(drawn):
    job = drawn.job
    with strict_transport():
        topology = PipeModelDataParallelTopology(drawn.stages, job.tensor, job.replicas(drawn.world) // drawn.stages)
        options = {"loss_fn": cross_entropy, "seed_layers": True, "base_seed": 0, "partition_method": "uniform"}
        module = dsbackend.PipelineModule(layer_specs(job, job), topology=topology, **options)
        config = jobs.config_for(job.stage, dsbackend={"pipeline_schedule": drawn.schedule})
        config["zero_optimization"] |= job.zero
        engine = dsbackend.initialize(model=module, optimizer=jobs.sgd(module), config=config)[0]
        losses, norms = [], []
        for step in range(STEPS):
            batches = (jobs.batch(step, micro, engine.mesh["dp"].rank) for micro in range(jobs.ACCUMULATION))
            losses.append(engine.train_batch(batches).item())
            norms.append(float(engine.get_global_grad_norm()))
        parallel.use_mpu(None)
        return jobs.Outcome(losses, norms, jobs.full_state_dict(module, engine.mesh))


def expected_of_pipeline(drawn):
    model = nn.Sequential()
    for index, spec in enumerate(layer_specs(drawn.job)):
        torch.manual_seed(index)
        model.append(spec.build())
    replicas = drawn.job.replicas(drawn.world) // drawn.stages
    return jobs.train_plain(model, lambda model, ids, labels: cross_entropy(model(ids), labels), replicas, STEPS)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in QUICK_SEEDS else pytest.mark.slow) for seed in range(48)]
)
def test_drawn_degrees_match_one_process(seed):
    drawn = draw(seed)
    print(drawn)  # It is shown if the test fails.
    if drawn.stages > 1:
        assert_same(run_on_ranks(train_pipeline, drawn, world=drawn.world), expected_of_pipeline(drawn))
    else:
        wanted = jobs.expected(drawn.job, drawn.job.replicas(drawn.world))
        assert_same(run_on_ranks(jobs.train, drawn.job, world=drawn.world), wanted)
