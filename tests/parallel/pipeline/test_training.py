"""Losses, gradient norms and weights against one process of plain PyTorch, on the strict transport."""

import weakref
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import dsbackend
from dsbackend import parallel
from dsbackend.distributed.group import Group
from dsbackend.parallel.pipeline.schedules import NAMES, build_schedule
from dsbackend.parallel.pipeline.timeline import peak_activations
from dsbackend.pipe import LayerSpec, PipelineModule, PipeModelDataParallelTopology
from tests.support.pipeline_jobs import Job, assert_same, make_layers, on_pipeline, on_plain_torch
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.gpu


def check(job, replicas=1, tolerance=1e-5):
    results = run_on_ranks(on_pipeline, job, world=job.stages * replicas)
    assert_same(results, on_plain_torch(job, replicas), tolerance)
    return results


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 5), (2, 1), (4, 9), (4, 3)])
@pytest.mark.parametrize("schedule", NAMES)
def test_every_schedule(schedule, stages, micro_batches):
    check(Job(schedule, stages, micro_batches, steps=2))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("schedule", NAMES)
def test_two_replicas_at_every_zero_stage(schedule, zero):
    check(Job(schedule, zero=zero, steps=2), replicas=2)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_one_stage(schedule):
    check(Job(schedule, stages=1, zero=2), replicas=2)


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize("schedule", ["1f1b", "dualpipev"])
def test_shapes_change_within_and_between_batches(schedule, is_strict):
    # The sizes settle, surprise the receiver in the middle of a batch, settle again and then change for good.
    lengths = ((5,), (5,), (5, 40, 5, 1), (9,), (9,), (30,))
    check(Job(schedule, lengths=lengths, steps=6, is_strict=is_strict))


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_early_receives_of_changing_shapes_on_four_stages(schedule):
    check(Job(schedule, 4, 5, lengths=((5,), (5,), (5, 40, 5, 1)), steps=3, is_strict=False))


def groups_by_direction():
    found, original = defaultdict(set), Group.send_and_receive

    def watched(group, sends, receives, *args):
        [(_, peer)] = sends or receives
        found[(peer > group.rank) == bool(sends)].add(group.process_group.group_name)
        return original(group, sends, receives, *args)

    with mock.patch.object(Group, "send_and_receive", watched):
        on_pipeline(Job(steps=1))
    return found[True], found[False]


def test_the_two_directions_do_not_share_a_communicator_that_runs_in_order():
    (to_later, to_earlier), of_second_stage = run_on_ranks(groups_by_direction)
    assert len(to_later) == len(to_earlier) == 1
    assert to_later != to_earlier
    assert of_second_stage == (to_later, to_earlier)


@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 0), ("zero_bubble", 3), ("interleaved", 3)])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing(schedule, zero, use_reentrant):
    section = {"activation_checkpoint_interval": 2, "use_reentrant": use_reentrant}
    check(Job(schedule, zero=zero, steps=2, sections={"pipeline": section}))


@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 1), ("zero_bubble", 3)])
@pytest.mark.parametrize(
    ("sections", "tolerance"),
    [  # A few roundings of 8 and of 11 bits, on values of about 3.
        ({"bf16": {"enabled": True}}, 3e-2),
        ({"fp16": {"enabled": True, "initial_scale_power": 8}}, 4e-3),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 3e-2),
    ],
    ids=["bf16", "fp16", "autocast"],
)
def test_mixed_precision(schedule, zero, sections, tolerance):
    check(Job(schedule, zero=zero, steps=2, sections=sections), tolerance=tolerance)


@pytest.mark.parametrize(("schedule", "device"), [("zero_bubble", "cpu"), ("1f1b", "nvme")])
def test_offload(schedule, device, tmp_path):
    place = {"device": device, "nvme_path": str(tmp_path)}
    keys = {"offload_optimizer": place, "offload_param": place}
    check(Job(schedule, zero=3, steps=2, optimizer="AdamW", zero_keys=keys), replicas=2)


@pytest.mark.slow
def test_hybrid_sharding():
    check(Job("zero_bubble", zero=3, steps=2, zero_keys={"zero_hpz_partition_size": 2}), replicas=4)


def test_three_chunks_a_stage():
    check(Job("interleaved", options={"chunks_per_stage": 3}))


def overflow_on_one_stage(job):
    layers = make_layers()
    spoiler = layers[1].norm.weight.register_hook(lambda grad: grad * torch.inf)
    engine = job.start(layers)
    job.train(engine, [0])
    after_overflow = engine.skipped_steps, engine.optimizer.cur_scale
    spoiler.remove()
    return after_overflow, job.train(engine, range(2))


def test_an_overflow_on_one_stage_skips_the_step_on_all():
    job = Job(steps=2, sections={"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}})
    for after_overflow, losses in run_on_ranks(overflow_on_one_stage, job):
        assert after_overflow == (1, 128)
        assert losses == pytest.approx(on_plain_torch(job)[0], abs=4e-3)


def count_live_activations(job):
    layers, alive, counts = make_layers(), [], []

    def remember(module, inputs):
        alive.append(weakref.ref(inputs[0].untyped_storage()))
        counts.append(sum(reference() is not None for reference in alive))

    for block in (layers[2], layers[7]):
        block.down.register_forward_pre_hook(remember)
    job.train(job.start(layers), [0])
    return max(counts)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
def test_a_stage_holds_the_activations_that_the_timeline_says(schedule):
    job = replace(Job(schedule), micro_batches=12)
    assert run_on_ranks(count_live_activations, job) == peak_activations(build_schedule(schedule, 2, 12))


def mlp_layers(column, row):
    return [
        LayerSpec(kind, *sizes) for _ in range(4) for kind, sizes in ((column, (4, 6)), (nn.Tanh, ()), (row, (6, 4)))
    ]


def mlp_batches(step, replica):
    return iter(torch.randn(3, 2, 2, 4, generator=torch.Generator().manual_seed(10 * step + replica)).unbind())


def train_in_three_dimensions(job, num_replicas):
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=num_replicas)
    layers = mlp_layers(parallel.ColumnParallelLinear, parallel.RowParallelLinear)
    module = PipelineModule(layers, topology=topology, loss_fn=mse_loss, seed_layers=True, partition_method="uniform")
    engine, *_ = dsbackend.initialize(model=module, optimizer=job.make_optimizer(module), config=job.config())
    replica = engine.grid.get_data_parallel_rank()
    losses = [engine.train_batch(map(tuple, mlp_batches(step, replica))).item() for step in range(3)]
    parallel.use_mpu(None)
    return [*losses, engine.get_global_grad_norm().item()]


@pytest.mark.parametrize(
    ("schedule", "zero", "num_replicas"), [("interleaved", 1, 1), pytest.param("1f1b", 3, 2, marks=pytest.mark.slow)]
)
def test_tensor_parallel_stages(schedule, zero, num_replicas):
    job, model, expected = Job(schedule, micro_batches=3, zero=zero), nn.Sequential(), []
    for index, spec in enumerate(mlp_layers(nn.Linear, nn.Linear)):
        torch.manual_seed(1234 + index)
        model.append(spec.build())
    optimizer = job.make_optimizer(model)
    for step in range(3):
        batches = [batch for replica in range(num_replicas) for batch in mlp_batches(step, replica)]
        loss = sum(mse_loss(model(x), y) for x, y in batches) / len(batches)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), job.clipping)
        optimizer.step()
        expected.append(loss.item())
    for found in run_on_ranks(train_in_three_dimensions, job, num_replicas, world=4 * num_replicas):
        assert found == pytest.approx([*expected, norm.item()], abs=1e-5)
