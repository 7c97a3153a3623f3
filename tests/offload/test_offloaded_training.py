"""Offloaded runs against those without offload. They are on a GPU, since a CPU has no host to offload to."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import dsbackend
from dsbackend.device.node import share_of_cores
from dsbackend.device.targets import Tier
from dsbackend.engine.summary import model_state_bytes
from dsbackend.errors import UnsupportedError
from dsbackend_kernels import use_backend
from tests.support.gpu_standin import checker
from tests.support.jobs import TinyModel, assert_same_run, batch, sgd, train, with_plain_torch
from tests.support.offload_jobs import (
    BF16,
    FP16,
    JOB,
    adafactor,
    adagrad,
    assert_equal_runs,
    finish,
    lion,
    offloaded,
    overflowing_loss,
    rmsprop,
    run,
)
from tests.support.ranks import RankError, Ranks, run_on_gpu, run_on_ranks, run_on_standin

# Stage, and where the optimizer's state and the weights are.
PLACEMENTS = [
    *((stage, state, None) for stage in (0, 1, 2, 3) for state in ("cpu", "nvme")),
    *((3, state, weights) for state in (None, "cpu", "nvme") for weights in ("cpu", "nvme")),
]
JOBS = {
    "fp32": JOB,
    "bf16": replace(JOB, extra=BF16, accumulation=1),
    "fp16 with an overflow": replace(JOB, extra=FP16, loss=overflowing_loss),
}


def ranks_with_the_same_kernel(state):
    """For the run without offload. The host updates offloaded state, and the device any other."""
    return run_on_ranks if state else run_on_gpu


def compare(job, stage, state, *where, on=run_on_gpu, work=run, **options):
    runs = on(work, offloaded(job, state, *where, **options), stage)
    for got, want in zip(runs, ranks_with_the_same_kernel(state)(work, job, stage), strict=True):
        assert_equal_runs(got, want, is_16_bit=bool({"bf16", "fp16"} & job.extra.keys()))
    return runs


def run_with_registered_pages(job):
    with mock.patch("dsbackend.device.memory._MIN_REGISTERED_BYTES", 1):
        return run(job, 3)


@pytest.mark.gpu
def test_buffers_that_are_pinned_as_large_ones_are():
    got, _ = run_on_gpu(run_with_registered_pages, offloaded(JOB, "cpu", "cpu", pin_memory=True))
    assert_equal_runs(got, run_on_ranks(run, JOB, 3)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize(("stage", "state", "weights"), PLACEMENTS)
def test_offload_changes_no_result(kind, stage, state, weights, tmp_path):
    first, _ = compare(JOBS[kind], stage, state, weights, tmp_path)
    assert [math.isinf(norm) for norm in first.norms] == [False, "overflow" in kind, False]
    if kind == "fp32":
        assert_same_run(first, with_plain_torch(JOB, world=2))


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize(("stage", "weights"), [(2, None), (3, "nvme")])
def test_disk_offload_where_the_host_is_the_device(kind, stage, weights, tmp_path):
    compare(JOBS[kind], stage, "nvme", weights, tmp_path, on=run_on_ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [sgd, adagrad, lion])
def test_every_kernel_runs_from_disk(optimizer, tmp_path):
    compare(replace(JOB, optimizer=optimizer, extra=BF16), 3, "nvme", "nvme", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [rmsprop, adafactor])
@pytest.mark.parametrize(("stage", "weights", "extra"), [(1, None, {}), (3, "cpu", {}), (3, "cpu", BF16)])
def test_a_clients_optimizer_runs_on_the_host(optimizer, stage, weights, extra):
    compare(replace(JOB, optimizer=optimizer, extra=extra), stage, "cpu", weights)


WAITS = {
    "a collective": "dsbackend.distributed.group.Work.wait",
    "a copy, on the device": "dsbackend.device.memory._StreamCopy.wait_on_device",
    "a copy, on the host": "dsbackend.device.memory._StreamCopy.wait_on_host",
    "the compute stream": "torch.cuda.Stream.wait_stream",
}


def run_without_waiting_for(what):
    with mock.patch(WAITS[what]):
        run(offloaded(JOBS["bf16"], "cpu", "cpu", pin_memory=True), 3)


@pytest.mark.parametrize("what", WAITS)
def test_a_missing_wait_would_show(what):
    with (
        Ranks(2, device="standin") as ranks,
        pytest.raises(RankError, match=r"GPU found:\n(race|freed in use)"),
    ):
        ranks.run(run_without_waiting_for, what)


def refuse_client_state_on_disk(folder):
    with pytest.raises(UnsupportedError, match=r"RMSprop keeps its own state.*nvme"):
        offloaded(replace(JOB, optimizer=rmsprop), "nvme", None, folder).start(2)


def test_a_clients_optimizer_is_refused_on_disk(tmp_path):
    run_on_ranks(refuse_client_state_on_disk, tmp_path)


def run_with_reference_kernels(job, stage):
    """Host and device then round alike."""
    with use_backend("reference"):
        return run(job, stage)


def offloaded_share(ratio):
    engine = offloaded(JOB, "cpu", ratio=ratio).start(3)
    shards = engine.sharded_optimizer.shards
    return sum(shard.numel for shard in shards if shard.target.tier is Tier.HOST) / sum(shard.numel for shard in shards)


@pytest.mark.gpu
@pytest.mark.parametrize("ratio", [0.0, 0.3, 0.6])
def test_ratio_offloads_that_share_to_within_half_a_bucket(ratio):
    compare(JOBS["fp16 with an overflow"], 3, "cpu", work=run_with_reference_kernels, ratio=ratio)
    assert run_on_gpu(offloaded_share, ratio)[0] == pytest.approx(ratio, abs=0.15)


def traffic_of_a_step(stage):
    engine = offloaded(JOBS["bf16"], "cpu").start(stage)
    tokens, labels = batch(0, 0)
    for _ in range(2):
        checker.reset()
        engine.backward(torch.nn.functional.cross_entropy(engine(tokens), labels))
        engine.step()
    sizes = [shard.numel for shard in engine.sharded_optimizer.shards]
    return checker.counts["H2D bytes"], checker.counts["D2H bytes"], sizes


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_moves_only_16_bit_gradients_down_and_16_bit_weights_up(stage):
    uploaded, downloaded, sizes = run_on_standin(traffic_of_a_step, stage)[0]
    # And two fp32 scalars (the norm, and the factor that clips), and a byte a bucket that says if it was written to.
    assert downloaded == 2 * sum(sizes) + 8 + len(sizes)
    assert 0 <= uploaded - 2 * sum(sizes) <= 48 * len(sizes)  # And the addresses that the norm's kernel reads.


def resume_and_edit(job, folder):
    """Build under zero.Init, train, save, edit the weights, load into a new engine, and train on."""

    def start():
        with dsbackend.zero.Init(config_dict_or_path=job.config(3)):
            model = TinyModel()
        return dsbackend.initialize(model=model, optimizer=job.optimizer(model), config=job.config(3))[0]

    first, second = start(), start()
    train(first, job, steps=[0])
    with dsbackend.zero.GatheredParameters([first.head.bias], modifier_rank=0):
        first.head.bias.data.fill_(0.25)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    runs = [train(engine, job, steps=[1, 2]) for engine in (first, second)]
    assert_equal_runs(*runs)
    finish(first), finish(second)
    return runs[1]


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [{}, BF16])
@pytest.mark.parametrize(("state", "weights"), [("cpu", None), ("cpu", "cpu"), ("nvme", "nvme"), (None, "nvme")])
def test_init_edits_and_checkpoints_reach_offloaded_state(state, weights, extra, tmp_path):
    job = replace(JOB, extra=extra)
    got = run_on_gpu(resume_and_edit, offloaded(job, state, weights, tmp_path), tmp_path / "offloaded")
    want = ranks_with_the_same_kernel(state)(resume_and_edit, job, tmp_path / "plain")
    assert_equal_runs(got[0], want[0], is_16_bit=bool(extra))


def drift_of_small_updates(precision, state, folder):
    """Each update is a tenth of the distance between bf16 numbers near 1, or 0.4 of that between fp16's."""
    model = torch.nn.Linear(4096, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    lr = 2**-8 / 10 if "bf16" in precision else 2**-11 * 0.4
    zero = offloaded(JOB, state, None, folder).zero
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, **zero}, **precision}
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, eps=1e-10)
    engine, *_ = dsbackend.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(20):
        engine.backward(engine(torch.full_like(model.weight, 2**-8)).sum())
        engine.step()
    held = sum(model_state_bytes(model, engine.runtime, engine.sharded_optimizer).values())
    return (1 - model.weight.float().mean().item()) / (20 * lr), held / 4096


@pytest.mark.gpu
@pytest.mark.parametrize("state", [None, "cpu", "nvme"])
@pytest.mark.parametrize(
    ("precision", "bytes_per_weight"),
    [
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, 2 + (2 + 8) / 2),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}, 2 + 6 / 2),
        ({"fp16": {"enabled": True, "fp16_master_weights_and_grads": True, "loss_scale": 1}}, 2 + (2 + 8) / 2),
    ],
)
def test_16_bit_masters_lose_no_small_updates(precision, bytes_per_weight, state, tmp_path):
    for drift, held in run_on_gpu(drift_of_small_updates, precision, state, tmp_path):
        assert drift == pytest.approx(1, abs=0.05)  # The mean of 4,096 walks has a deviation of 0.01.
        assert held == bytes_per_weight + (state is not None)  # An offloaded master is a copy of this rank's half.


@pytest.mark.parametrize(("variable", "expected"), [("1", 6), ("3", None)])
def test_the_host_update_takes_this_ranks_share_of_the_cores_unless_told(variable, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(24)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    before = torch.get_num_threads()
    with share_of_cores():
        assert torch.get_num_threads() == (expected or before)
    assert torch.get_num_threads() == before
