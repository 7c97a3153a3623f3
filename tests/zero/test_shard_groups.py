"""`mics_shard_size`: ZeRO within groups of ranks, and one exchange between the groups in a step."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.distributed.group import Group
from dsbackend.utils import safe_get_full_grad
from tests.support import parallel_jobs as jobs
from tests.support.parallel_jobs import Job, assert_same
from tests.support.ranks import run_on_ranks

PAIRS = {"mics_shard_size": 2, "stage3_param_persistence_threshold": 20}
OFFLOADED = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("job", "world"),
    [
        (Job(stage=1, zero=PAIRS), 4),
        (Job(stage=3, experts=2, zero_init=True, zero=PAIRS | OFFLOADED), 4),
        slow(Job(stage=2, sequence=2, zero={"mics_shard_size": 1}), 4),
        slow(Job(stage=3, zero={"mics_shard_size": 4, "zero_hpz_partition_size": 2}), 8),
        slow(Job(stage=3, experts=2, zero={"mics_shard_size": 4}), 8),
        slow(Job(stage=2, automatic=2, key_heads=1, zero=PAIRS), 8),
    ],
)
def test_it_trains_as_one_process_does(job, world):
    assert_same(run_on_ranks(jobs.train, job, world=world), jobs.expected(job, job.replicas(world)))


def count_traffic(stage, accumulation):
    """The collectives of a step that leave this rank's pair, the shards' size, and the gradient that user code sees."""
    model = jobs.Model(Job())
    config = jobs.config_for(stage, gradient_accumulation_steps=accumulation)
    config["zero_optimization"] |= PAIRS
    engine = dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config)[0]
    crossing = Counter()

    def counted(name):
        def call(group, tensor, *args, **kwargs):
            if len({rank // 2 for rank in group.global_ranks}) > 1:
                crossing[name, group.size] += tensor.numel()
            return plain(group, tensor, *args, **kwargs)

        plain = getattr(Group, name)
        return call

    with mock.patch.multiple(Group, **{name: counted(name) for name in ("all_reduce", "all_gather", "reduce_scatter")}):
        for micro in range(accumulation):
            engine.backward(engine(*jobs.batch(0, micro, dist.get_rank())))
            if engine.is_gradient_accumulation_boundary():
                norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()]).item()
                grad = safe_get_full_grad(model.embed_tokens.weight).cpu()
            engine.step()
    assert crossing.pop(("all_reduce", 4)) < 1000  # The norms.
    return dict(crossing), sum(bucket.layout.numel // 2 for bucket in engine.runtime.buckets), norm, grad


@pytest.mark.parametrize("stage", [2, 3])
def test_each_shard_crosses_between_groups_once_a_step(stage):
    model = jobs.Model(Job())
    (sum(model(*(each.cpu() for each in jobs.batch(0, m, r))) for m in range(3) for r in range(4)) / 12).backward()
    wanted = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()]).item()
    for crossing, shard_numel, norm, grad in run_on_ranks(count_traffic, stage, 3, world=4):
        assert crossing == {("all_reduce", 2): shard_numel}
        assert norm == pytest.approx(wanted, rel=1e-4)
        torch.testing.assert_close(grad, model.embed_tokens.weight.grad)


def test_a_checkpoint_has_one_copy_and_resumes_without_groups(tmp_path):
    job = Job(stage=3, steps=2, zero=PAIRS)
    run_on_ranks(jobs.train, job, save_to=tmp_path, world=4)
    sizes = [path.stat().st_size for path in tmp_path.rglob("*.safetensors")]
    plain = Job(stage=3, steps=3)
    assert_same(run_on_ranks(jobs.train, plain, load_from=tmp_path, world=4), jobs.expected(plain, 4))
    run_on_ranks(jobs.train, replace(job, zero={}), save_to=tmp_path / "plain", world=4)
    assert sum(sizes) < 1.1 * sum(path.stat().st_size for path in (tmp_path / "plain").rglob("*.safetensors"))


def edit_on_the_last_rank():
    config = jobs.config_for(3)
    config["zero_optimization"] |= PAIRS
    with dsbackend.zero.MiCS_Init(config_dict_or_path=config):
        model = jobs.Model(Job())
    dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config)
    weight = model.embed_tokens.weight
    with dsbackend.zero.GatheredParameters(weight, modifier_rank=3), torch.no_grad():
        weight.fill_(dist.get_rank())
    with dsbackend.zero.GatheredParameters(weight):
        return weight.unique().tolist()


def test_an_edit_reaches_every_group():
    assert run_on_ranks(edit_on_the_last_rank, world=4) == [[3.0]] * 4


def test_a_size_that_does_not_divide_is_refused():
    for message in run_on_ranks(jobs.refusal, jobs.make_engine, Job(stage=3, zero={"mics_shard_size": 3}), world=4):
        assert "mics_shard_size" in message
        assert "[1, 2, 4]" in message
