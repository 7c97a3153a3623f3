"""What NCCL and gloo demand of a job beyond right values: how groups open and close, and how sums are rounded."""

import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.distributed import backends, control
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import CommunicationError, ConfigError
from dsbackend.zero.policy import Policy
from tests.support.jobs import Job, assert_same_run, cross_entropy, train, with_dsbackend, with_plain_torch
from tests.support.ranks import DEVICE, Ranks, run_on_gpu, run_on_ranks, run_on_standin


@contextmanager
def recorded_operations():
    seen = []
    original = Work.__init__

    def record(transfer, operation, label, tensor, size, start):
        seen.append((operation, size))
        original(transfer, operation, label, tensor, size, start)

    with mock.patch.object(Work, "__init__", record):
        yield seen


def start_a_pipeline_with_replicas():
    with recorded_operations() as seen:
        model = dsbackend.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)
        Job(model=lambda: model).start(0)
    return {operation for operation, size in seen if size == 4}


def test_every_kind_of_collective_has_run_on_all_ranks_before_training():
    for operations in run_on_ranks(start_a_pipeline_with_replicas, world=4):
        assert operations >= {"all_reduce", "all_gather", "reduce_scatter"}


def hang_up_before_meeting_everybody():
    os.environ.update(TORCH_GLOO_LAZY_INIT="1", DSBACKEND_TRANSPORT="torch")
    dsbackend.init_distributed()
    group = Group.world(torch.device("cpu"))
    if group.rank == 0:
        return 0
    began, other = time.monotonic(), 3 - group.rank
    sent = control.send_metadata(group, b"hello", other, "a test")
    control.expect_metadata(group, other, "a test")()
    sent()
    control.abort(group)
    return time.monotonic() - began


def test_hanging_up_does_not_wait_for_ranks_that_never_connected():
    with Ranks(3, timeout=None) as ranks:
        assert max(ranks.run(hang_up_before_meeting_everybody, deadline=30)) < 10


@pytest.mark.parametrize("kind", [getattr(torch, "AcceleratorError", RuntimeError), RuntimeError])
def test_a_ranks_own_cuda_error_is_not_blamed_on_the_others(kind):
    error = kind("CUDA error: device-side assert triggered")
    with pytest.raises(kind) as caught:
        Work("all_gather", "a test", torch.zeros(1), 2, mock.Mock(side_effect=error))
    assert caught.value is error


def ring_error(dtype, reduce_dtype, num_ranks, common):
    """The relative error of a ring's mean, when the ranks' gradients have `common` times their noise in common."""
    generator = torch.Generator().manual_seed(0)
    terms = (common * torch.randn(500, generator=generator) + torch.randn(num_ranks, 500, generator=generator)).to(
        dtype
    )
    total = torch.zeros(500, dtype=reduce_dtype)
    for term in terms.to(reduce_dtype):
        total += term / num_ranks
    exact = terms.double().mean(0)
    return ((total.to(dtype).double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_ranks", [2, 16, 17, 128, 1024, 8192])
def test_the_default_reduction_is_within_one_percent_on_any_number_of_ranks(dtype, num_ranks):
    reduce_dtype = Policy(stage=2, gradient_scale=1 / num_ranks).reduce_dtype(dtype, num_ranks)
    assert max(ring_error(dtype, reduce_dtype, num_ranks, common) for common in (0, 1, 100)) < 0.01
    assert num_ranks > 16 or reduce_dtype == dtype
    assert ring_error(torch.bfloat16, torch.bfloat16, 256, 1) > 0.01  # The simulation can fail.


def train_as_on_many_ranks(stage):
    job = Job(extra={"bf16": {"enabled": True}})
    with mock.patch("dsbackend.zero.policy.Sharding.num_ranks", 1024):
        engine = job.start(stage)
    with mock.patch.object(
        backends.Collectives, "_scaled_sum", autospec=True, side_effect=backends.Collectives._scaled_sum
    ) as spy:
        engine.backward(cross_entropy(engine, 0, dist.get_rank()))
    assert {call.args[3].dtype for call in spy.call_args_list} == {torch.float32}
    assert stage or engine.module.head.bias.grad.dtype == torch.bfloat16
    engine.step()
    return float(engine.get_global_grad_norm())


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 3])
def test_many_ranks_send_fp32_gradients(stage):
    want = with_plain_torch(Job(steps=1), 2, torch.bfloat16).norms[0]
    assert run_on_gpu(train_as_on_many_ranks, stage)[0] == pytest.approx(want, rel=0.02)  # bf16's rounding.


def average_on_three_ranks(dtype):
    group, values = Group.world(torch.device(DEVICE)), torch.full((3,), 3.0, dtype=dtype, device=DEVICE)
    with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as spy:
        group.all_reduce(values, "a test", scale=1 / 3).wait()
    return spy.call_args.kwargs["op"] == dist.ReduceOp.SUM, values.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_mean_does_not_use_nccls_rounded_average(dtype):
    assert run_on_gpu(average_on_three_ranks, dtype, world=3)[0] == (True, [3.0] * 3)


def reduce_the_norm():
    engine = Job().start(2)
    run = train(engine, Job(steps=1))
    norm = engine.get_global_grad_norm()
    dist.all_reduce(norm)
    assert norm.item() == pytest.approx(2 * run.norms[0])


@pytest.mark.gpu
def test_the_gradient_norm_can_be_given_to_a_collective():
    run_on_gpu(reduce_the_norm)


def train_alone(stage):
    from tests.support.gpu_standin import checker

    job = Job()
    engine = job.start(stage)
    train(engine, job, steps=[0])
    engine.offload_states()
    assert not any(bucket.flat.untyped_storage().nbytes() for bucket in engine.runtime.buckets if bucket.is_sharded)
    engine.reload_states()
    checker.reset()
    with recorded_operations() as seen:
        engine.backward(cross_entropy(engine, 1, 0))
    assert not {"all_gather", "reduce_scatter"} & {operation for operation, _ in seen}
    engine.step()
    assert not checker.counts["collectives"]
    return train(engine, job, steps=[2, 3]).weights


@pytest.mark.parametrize("stage", [1, 3])
def test_one_rank_gathers_nothing_and_launches_no_collective(stage):
    (weights,) = run_on_standin(train_alone, stage, world=1)
    torch.testing.assert_close(weights, with_plain_torch(Job(), 1).weights, rtol=1e-4, atol=2e-6)


def train_on_torchs_collectives():
    os.environ["DSBACKEND_TRANSPORT"] = "torch" if dist.get_rank() else "auto"
    with pytest.raises(ConfigError, match="DSBACKEND_TRANSPORT is auto on rank 0, but torch on rank 1"):
        Job().start(3)
    os.environ["DSBACKEND_TRANSPORT"] = "nccl"
    with pytest.raises(ConfigError, match='"auto", "tcp" or "torch"'):
        Job().start(3)
    os.environ["DSBACKEND_TRANSPORT"] = "torch"
    run = with_dsbackend(Job(), 3)
    assert not backends._shm_channels
    return run


def test_the_torch_transport_uses_no_shared_memory():
    with Ranks(2, device="cpu") as ranks:
        assert_same_run(ranks.run(train_on_torchs_collectives)[0], with_plain_torch(Job(), 2))


def call_different_engines(stage, call):
    engines = [Job().start(stage) for _ in range(2)]
    for engine in engines:
        train(engine, Job(steps=2))
    engine = engines[dist.get_rank()]
    with pytest.raises(CommunicationError, match=r"diverged.*\(engine \d+\)"):
        if call == "gather":
            dsbackend.zero.GatheredParameters(engine.module.head.bias).__enter__()
        else:
            engine.backward(cross_entropy(engine, 0, 0))


@pytest.mark.parametrize(("stage", "call"), [(3, "forward"), (3, "gather"), (2, "backward")])
def test_two_engines_of_one_model_never_pass_for_each_other(stage, call):
    run_on_ranks(call_different_engines, stage, call)
