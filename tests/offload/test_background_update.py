"""`overlap_host_update`: the host's update runs beside the next forward.

The worker is held back until somebody waits for it. So a use that does not wait meets the old values every time.
"""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.device.node import share_of_cores
from dsbackend.errors import CommunicationError, ConfigError, OffloadError, UnsupportedError
from dsbackend.zero import gather_queue
from dsbackend_kernels import use_backend
from tests.support import parallel_jobs, pipeline_jobs
from tests.support.delays import delayed_transfers
from tests.support.gpu_standin import checker
from tests.support.integration_ranks import run_client_on_gpu
from tests.support.jobs import Job, TinyModel, assert_same_run, cross_entropy, train, whole_weights, with_plain_torch
from tests.support.offload_jobs import BF16, FP16, finish, offloaded, overflowing_loss, rmsprop, run
from tests.support.ranks import Ranks, run_on_gpu, run_on_ranks, run_on_standin
from tests.zero.test_overlap_param_gather import on_side_stream, saved

slow = pytest.mark.slow
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}}}
FP32 = offloaded(Job(steps=3, clipping=0.5, zero={"stage3_prefetch_bucket_size": 1}), "cpu", pin_memory=True)
JOB = replace(FP32, extra=BF16 | WARMUP)


def overlapped(job, key="overlap_host_update"):
    options = {**job.extra.get("dsbackend", {}), key: True}
    return replace(job, extra={**job.extra, "dsbackend": options})


class LateWorker(ThreadPoolExecutor):
    """It runs a task only once that or a later one is waited for."""

    def __init__(self, *args):
        super().__init__(*args)
        self.gates = []

    def submit(self, function, *args):
        gates = self.gates = [*(gate for gate in self.gates if not gate.is_set()), threading.Event()]
        future = super().submit(lambda: gates[-1].wait(60) and function(*args))

        def opening(wait):
            return lambda: [gate.set() for gate in gates] and wait()

        future.result, future.exception = opening(future.result), opening(future.exception)
        return future


with_late_worker = mock.patch("dsbackend.optim.background_update.ThreadPoolExecutor", LateWorker)


def count_not_updated(engine):
    worker = engine.sharded_optimizer.update._background._worker
    return sum(not gate.is_set() for gate in worker.gates) if worker else 0


def step(engine, index=0):
    engine.backward(cross_entropy(engine, index, dist.get_rank()))
    engine.step()


def last_weight(engine):
    return next(engine.module.blocks[-1].down.parameters())


@with_late_worker
@use_backend("reference")  # Triton's interpreter would take most of the time.
def both_runs(job, stage):
    return run(overlapped(job), stage), run(job, stage)


CASES = {
    "stage 2": (JOB, 2, 2),
    "stage 3": (JOB, 3, 2),
    "stage 0": (JOB, 0, 2),
    "stage 1, accumulating": (replace(JOB, accumulation=2), 1, 2),
    "an overflow": (replace(JOB, extra=FP16, loss=overflowing_loss), 2, 2),
    "not pinned": (offloaded(JOB, "cpu"), 2, 2),
    "half offloaded": (offloaded(JOB, "cpu", ratio=0.5), 2, 2),
    "8 bits": (replace(JOB, extra={"dsbackend": {"optimizer_state": "8bit"}}), 2, 2),
    "automatic": (replace(JOB, extra={"dsbackend": {"offload": "auto"}}), 3, 2),
    "offloaded weights": (offloaded(JOB, "cpu", "cpu", pin_memory=True), 3, 2),
    "offloaded weights in fp32": (offloaded(FP32, "cpu", "cpu"), 3, 2),
    "a cache": (replace(JOB, zero={**JOB.zero, "stage3_max_reuse_distance": 10**9}), 3, 2),
    "persistent parameters": (replace(JOB, zero={**JOB.zero, "stage3_param_persistence_threshold": 30}), 3, 2),
    "one rank at stage 2": (JOB, 2, 1),
    "one rank at stage 3": (JOB, 3, 1),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_it_changes_no_bit(case):
    job, stage, world = CASES[case]
    for got, want in run_on_standin(both_runs, job, stage, world=world):
        torch.testing.assert_close(vars(got), vars(want), rtol=0, atol=0)


@with_late_worker
@use_backend("reference")
def watch_a_run(job, stage):
    """In each forward, how many updates have yet to begin when the first block's kernels have been launched."""
    engine = overlapped(job).start(stage)
    counts = []
    engine.blocks[0].down.register_forward_hook(lambda *_: counts.append(count_not_updated(engine)))
    result = train(engine, job)
    finish(engine)
    return result, counts


@pytest.mark.parametrize(
    ("job", "stage", "world"),
    [
        (FP32, 2, 2),
        (FP32, 3, 2),
        pytest.param(FP32, 0, 2, marks=slow),
        pytest.param(FP32, 2, 1, marks=slow),
        pytest.param(FP32, 3, 1, marks=slow),
        pytest.param(offloaded(FP32, "cpu", "cpu"), 3, 2, marks=slow),
    ],
)
def test_the_first_block_runs_before_the_last_shard_is_updated_and_the_run_is_plain_torchs(job, stage, world):
    for result, (_, *counts) in run_on_standin(watch_a_run, job, stage, world=world):
        assert len(counts) == 2 and min(counts) > 0
        assert_same_run(result, with_plain_torch(job, world))


def run_with_delays(stage):
    with delayed_transfers():
        return run(overlapped(FP32), stage)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_a_worker_that_runs_freely_on_the_real_kernels(stage):
    for result in run_on_gpu(run_with_delays, stage):
        assert_same_run(result, with_plain_torch(FP32, 2))


@with_late_worker
@use_backend("reference")
def on_pipeline(job):
    return pipeline_jobs.on_pipeline(job)


@slow
def test_a_pipeline():
    job = pipeline_jobs.Job(zero=1, zero_keys=FP32.zero, sections=overlapped(FP32).extra)
    pipeline_jobs.assert_same(run_on_standin(on_pipeline, job, world=4), pipeline_jobs.on_plain_torch(job, 2))


@with_late_worker
@use_backend("reference")
def in_parallel(job):
    def initialize(*args, config, initialize=dsbackend.initialize, **kwargs):
        return initialize(*args, config=config | overlapped(FP32).extra, **kwargs)

    with mock.patch("dsbackend.initialize", side_effect=initialize) as spy:
        outcome = parallel_jobs.train(job)
    assert spy.called
    return outcome


@slow
@pytest.mark.parametrize(("stage", "axis"), [(0, "experts"), (3, "experts"), (1, "automatic"), (2, "sequence")])
def test_model_parallelism(stage, axis):
    job = parallel_jobs.Job(stage, zero=FP32.zero, **{axis: 2})
    parallel_jobs.assert_same(run_on_standin(in_parallel, job), parallel_jobs.expected(job, job.replicas(2)))


@with_late_worker
@use_backend("reference")
def with_the_trainer(job, stage, folder):
    """It logs, evaluates and saves between steps, and only rank 0 writes the model."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_layer": 3, "n_embd": 8, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (8, 8))]
    every = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_grad_norm": job.clipping}
    arguments = transformers.TrainingArguments(
        folder, deepspeed=job.config(stage), report_to=[], dataloader_pin_memory=False, **every, **sizes
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:2])
    left = []
    model.transformer.h[0].mlp.register_forward_hook(lambda *_: left.append(count_not_updated(trainer.model_wrapped)))
    trainer.train()
    return whole_weights(model), max(left)


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainer(stage, tmp_path):
    want, _ = run_client_on_gpu(with_the_trainer, FP32, stage, tmp_path / "plain")[0]
    got, num_left = run_client_on_gpu(with_the_trainer, overlapped(FP32), stage, tmp_path / "overlapped")[0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert num_left > 0


@with_late_worker
@use_backend("reference")
def uses_after_a_step(job, stage, folder):
    engine = job.start(stage)
    weight, name, utils = last_weight(engine), "blocks.2.down.weight", dsbackend.utils
    moment = engine.optimizer.state[weight]["exp_avg"]

    def saved_and_loaded():
        engine.save_checkpoint(folder)
        step(engine, 99)
        engine.load_checkpoint(folder)

    def step_without_a_forward():
        utils.safe_set_full_grad(weight, torch.ones(13, 21, device="cuda"))
        engine.step()

    def evaluate():
        with torch.inference_mode():
            return cross_entropy(engine, 0, 0)

    uses = [
        lambda: moment.clone(),
        lambda: moment.data,
        lambda: saved(moment),
        lambda: copy.deepcopy(moment),
        lambda: torch.tensor(list(repr(moment).encode())),
        lambda: moment.zero_(),
        lambda: engine.optimizer.state[weight].update(exp_avg=torch.ones(13, 21)),
        lambda: engine.optimizer.state_dict()["masters"][-1],
        lambda: utils.safe_get_full_fp32_param(weight),
        lambda: utils.safe_get_full_optimizer_state(weight, "exp_avg_sq"),
        lambda: utils.safe_set_full_fp32_param(weight, torch.full((13, 21), 0.1, device="cuda")),
        lambda: on_side_stream(weight.ds_tensor if stage == 3 else weight),
        lambda: whole_weights(engine.module)[name],
        lambda: (engine._consolidated_16bit_state_dict() or {}).get(name),
        lambda: dict(engine.full_parameters())[name],
        lambda: engine.blocks[-1](torch.ones(13, device="cuda", dtype=torch.bfloat16)),
        lambda: engine.offload_states() or engine.reload_states(),
        lambda: (
            engine.optimizer.param_groups[0].update(lr=5.0, betas=(0.5, 0.5)) or whole_weights(engine)["module." + name]
        ),
        lambda: engine.optimizer.param_groups[0].update(lr=0.01),
        saved_and_loaded,
        step_without_a_forward,
        evaluate,
        lambda: finish(engine) or whole_weights(engine.module)[name],
    ]
    results, counts = [], []
    for index, use in enumerate(uses):
        step(engine, index)
        counts.append(count_not_updated(engine))
        result = use()
        results.append(None if result is None else result.detach().to("cpu", copy=True).data)
        del result
    return results, counts


@slow
@pytest.mark.parametrize(("stage", "world"), [(2, 2), (3, 2), (3, 1)])
def test_any_other_use_waits_first(stage, world, tmp_path):
    want = run_on_standin(uses_after_a_step, JOB, stage, tmp_path / "plain", world=world)
    got = run_on_standin(uses_after_a_step, overlapped(JOB), stage, tmp_path / "overlapped", world=world)
    for (results, counts), (expected, _) in zip(got, want, strict=True):
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert min(counts) > 0, counts


@with_late_worker
@use_backend("reference")
def keep_views(stage):
    """Only rank 0 keeps one. Gives how many updates each step has left."""
    engine = overlapped(JOB).start(stage)
    weight = last_weight(engine)
    found = []
    for make in (
        lambda: weight.ds_tensor.data if stage == 3 else weight.data,
        lambda: engine.optimizer.state[weight]["exp_avg"].data,
        lambda: engine.optimizer.state_dict()["masters"][-1],
    ):
        with dsbackend.zero.GatheredParameters(weight, enabled=stage < 3):
            view = make() if dist.get_rank() == 0 else None
        step(engine)
        found.append(count_not_updated(engine))
        del view
    finish(engine)
    return found


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_shard_with_a_kept_view_is_waited_for_in_the_step(stage):
    with_views, without = run_on_standin(keep_views, stage)
    assert with_views == [0, 0, 0]
    assert without == [0 if stage == 2 else 4, 4, 4]  # At stage 2 the weights come through an all-gather.


@with_late_worker
@use_backend("reference")
def read_on_one_rank():
    engine = overlapped(JOB).start(2)
    weight, is_first = last_weight(engine), dist.get_rank() == 0
    values = []

    def read():
        values.append(weight.sum().item() if is_first else None)

    step(engine)
    read()  # The other rank goes on to the forward.
    step(engine)
    with dsbackend.zero.GatheredParameters(engine.parameters()):
        read()
    dist.barrier()
    step(engine)
    read() if is_first else gather_queue._start_at_exit()
    step(engine)
    with pytest.raises(CommunicationError, match=r"diverged.*" + ("GatheredParameters" if is_first else "")):
        read() if is_first else engine.optimizer.check_overflow()
    finish(engine)
    return values


@use_backend("reference")
def sums_after_each_step():
    engine = JOB.start(2)
    return [step(engine) or last_weight(engine).sum().item() for _ in range(3)]


@slow
def test_one_rank_may_read_alone_if_the_others_go_on_to_the_weights():
    assert run_on_standin(read_on_one_rank)[0] == run_on_standin(sums_after_each_step)[0]


@with_late_worker
@use_backend("reference")
def save_alone_before_a_barrier(job):
    """Also gives how many updates a barrier leaves for later, if no rank has used the weights."""
    engine = job.start(2)
    step(engine)
    state = saved(engine.module.state_dict()) if dist.get_rank() == 0 else None
    dist.barrier()
    step(engine, 1)
    dist.barrier()
    num_left = count_not_updated(engine)
    with torch.no_grad():
        loss = cross_entropy(engine, 0, 0).item() if dist.get_rank() == 0 else None
    dist.barrier()
    finish(engine)
    return state and {name: value.cpu() for name, value in state.items()}, loss, num_left


@pytest.mark.parametrize("key", ["overlap_param_gather", "overlap_host_update"])
def test_one_rank_may_save_or_evaluate_while_the_others_wait_in_a_barrier(key):
    *want, _ = run_on_standin(save_alone_before_a_barrier, JOB)[0]
    *got, num_left = run_on_standin(save_alone_before_a_barrier, overlapped(JOB, key))[0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert num_left == (4 if key == "overlap_host_update" else 0)


@use_backend("reference")
def broadcast_a_sum():
    engine = overlapped(JOB, "overlap_param_gather").start(2)
    step(engine)
    sums = [last_weight(engine).sum().item() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(sums)
    sums.append(last_weight(engine).sum().item())
    finish(engine)
    return sums


def test_with_overlap_param_gather_alone_no_use_needs_another_rank():
    first, second = run_on_standin(broadcast_a_sum)[1]
    assert first == second


@use_backend("reference")
def save_alone_at_the_end(job):
    engine = job.start(2)
    step(engine)
    state = saved(engine.module.state_dict()) if dist.get_rank() == 0 else {}
    engine.runtime.memory.wait_for_copies()
    dist.destroy_process_group()
    return {name: value.float().cpu() for name, value in state.items()}


@slow
def test_one_rank_may_save_while_the_others_destroy_the_process_group():
    want = run_on_standin(run, replace(FP32, steps=1), 2)[0].weights
    with Ranks(2, timeout=20, device="standin") as ranks:
        torch.testing.assert_close(ranks.run(save_alone_at_the_end, overlapped(FP32))[0], want)


@use_backend("reference")
def drop_the_engine_on_one_rank():
    engine = overlapped(FP32).start(2)
    step(engine)
    bucket = weakref.ref(engine.runtime.buckets[-1])
    model = engine.module if dist.get_rank() == 0 else None
    del engine
    gc.collect()
    weights = {name: value.cpu() for name, value in model.state_dict().items()} if model else None
    dist.barrier()
    gc.collect()
    return weights, bucket() is None


@slow
def test_a_dropped_engine_keeps_its_shards_for_the_other_ranks_until_the_next_barrier():
    (weights, _), (_, is_freed) = run_on_standin(drop_the_engine_on_one_rank)
    torch.testing.assert_close(weights, with_plain_torch(FP32, 2, steps=[0]).weights, rtol=1e-4, atol=2e-6)
    assert is_freed


def fail_in_the_worker():
    engine = overlapped(JOB).start(2)
    with mock.patch("dsbackend_kernels.adam_step", side_effect=MemoryError("no room")), use_backend("reference"):
        step(engine)
    for use in (lambda: cross_entropy(engine, 0, 0), last_weight(engine).sum, engine.optimizer.state_dict):
        with pytest.raises(OffloadError, match=r"update of the root failed.*no room"):
            use()
    gather_queue._waiting.clear()


def test_an_error_in_the_worker_reaches_every_later_use():
    run_on_standin(fail_in_the_worker)


@use_backend("reference")
def threads_of_the_update():
    with mock.patch("dsbackend.device.node.node_share", return_value=mock.Mock(num_cores=3)):
        engine = overlapped(JOB).start(2)
        step(engine)
        with share_of_cores():
            want = torch.get_num_threads()
    got = engine.sharded_optimizer.update._background._worker.submit(torch.get_num_threads).result()
    finish(engine)
    return got, want, torch.get_num_threads()


@slow
def test_the_worker_has_the_ranks_share_of_the_cores():
    assert run_on_standin(threads_of_the_update)[0] == (3, 3, 1)


@use_backend("reference")
def waits_between_shards():
    """Where the host waits for the device from the first shard's update on, other than for a copy from backward."""
    engine = JOB.start(2)
    step(engine)
    engine.backward(cross_entropy(engine, 1, 0))
    share = engine.runtime.share_updates

    def watched(buckets):
        yield next(buckets)
        checker.reset()
        yield from buckets

    with mock.patch.object(engine.runtime, "share_updates", lambda buckets: share(watched(buckets))):
        engine.step()
    found = list(checker.syncs), checker.counts["H2D bytes"], checker.counts["D2H bytes"]
    finish(engine)
    return found


def test_without_the_option_a_buckets_weights_travel_beside_the_next_update():
    syncs, uploaded, downloaded = run_on_standin(waits_between_shards)[0]
    assert uploaded > 0 and downloaded == 0
    assert all(sync.startswith("event") and "zero/gradient.py" in sync for sync in syncs), syncs


def refused(message, start, *args):
    with pytest.raises(UnsupportedError, match=f"overlap_host_update {message}"):
        start(*args)


def start_with_rmsprop(stage):
    overlapped(replace(JOB, optimizer=rmsprop)).start(stage)


def test_it_is_refused_on_cpu_ranks():
    run_on_ranks(refused, "needs a GPU", overlapped(JOB).start, 2)


@pytest.mark.parametrize("stage", [2, 3])
def test_it_is_refused_without_a_kernel(stage):
    run_on_standin(refused, "needs Adam", start_with_rmsprop, stage)


@slow
def test_it_is_refused_with_spread_experts_at_stage_2():
    run_on_standin(refused, "does not work with experts", in_parallel, parallel_jobs.Job(2, zero=FP32.zero, experts=2))


@pytest.mark.parametrize(
    ("stage", "state", "options", "message"),
    [
        (2, None, {}, 'offload_optimizer on "cpu"'),
        (2, "nvme", {}, 'offload_optimizer on "cpu"'),
        (0, "cpu", {"ratio": 0.0}, "ratio above 0"),
        (3, "cpu", {"weights": "nvme"}, "must wait"),
    ],
)
def test_a_config_is_refused_where_it_could_do_nothing(stage, state, options, message, tmp_path):
    job = overlapped(offloaded(JOB, state, folder=tmp_path, **options))
    with pytest.raises(ConfigError, match=f"overlap_host_update.*{message}"):
        dsbackend.initialize(model=TinyModel(), config=job.config(stage))
