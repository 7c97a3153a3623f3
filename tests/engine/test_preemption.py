"""A job that is stopped by a signal and started again trains as plain PyTorch does without a stop."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import dsbackend
from dsbackend.distributed import control
from dsbackend.errors import ConfigError
from dsbackend.pipe import PipelineModule
from tests.support import resumable_job as job
from tests.support.ranks import run_on_ranks


def start(folder, model=None, stage=2, own=None, **more):
    config = job.config(stage, preemption_dir=folder and str(folder), **own or {}) | more
    engine, _, loader, _ = dsbackend.initialize(model=model or job.model(), config=config, training_data=job.DATA)
    getattr(loader, "loader", loader).num_local_io_workers = 0  # A pipeline's is within a RepeatingLoader.
    return engine, loader


def warn(number=signal.SIGTERM):
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), number)


def train(folder, stage, own, warned_at=None, number=signal.SIGTERM, full_world=0):
    """Returns the step at which it began, the exit status, and the weights."""
    with mock.patch.dict(os.environ, DSBACKEND_FULL_WORLD_SIZE=str(full_world)):
        engine, loader = start(folder, stage=stage, own=own)
    first, status = engine.global_steps, 0
    next(iter(loader))  # A look at a batch must not move the loader.
    try:
        for _ in job.steps(engine, loader):
            if engine.global_steps == warned_at:
                warn(number)
    except SystemExit as exit:
        status = exit.code
    weights = {name: value.cpu() for name, value in engine.full_parameters()}
    engine.destroy()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return first, status, weights


@pytest.mark.parametrize(
    ("stage", "own", "number", "warned_at", "worlds"),
    [(2, {}, signal.SIGTERM, 1, (2, 1)), (3, {"async_checkpoint": True}, signal.SIGUSR1, 4, (1, 2))],
)
def test_all_save_at_the_next_update_and_go_on_with_other_ranks(tmp_path, stage, own, number, warned_at, worlds):
    stopped = run_on_ranks(train, tmp_path, stage, own, warned_at, number, full_world=2, world=worlds[0])
    assert [result[:2] for result in stopped] == [(0, 99)] * worlds[0]
    for first, status, weights in run_on_ranks(train, tmp_path, stage, own, full_world=2, world=worlds[1]):
        assert (first, status) == (warned_at + 1, 0)
        torch.testing.assert_close(weights, job.undisturbed()[1])


def train_and_warn_twice(folder, where):
    """The script also saves within an accumulation window, and evaluates."""
    with mock.patch.dict(os.environ, DSBACKEND_FULL_WORLD_SIZE="2"):
        engine, loader = start(folder, stage=3, own={"keep_checkpoints": 1})

    def warn_at(place):
        if place == where and engine.global_steps == 3:
            warn()
            warn(signal.SIGUSR1)

    engine.module.register_state_dict_pre_hook(lambda *_: warn_at("save"))
    engine.preemption_client_state = lambda: warn() or {}
    with contextlib.suppress(SystemExit):
        for epoch in range(loader.first_epoch, 3):
            loader.data_sampler.set_epoch(epoch)
            for x, y in loader:
                if engine.global_steps == job.STEPS:
                    break
                engine.backward(mse_loss(engine(x.to(engine.device)), y.to(engine.device)))
                engine.step()
                if not engine.was_step_applied():
                    warn_at("window")
                    engine.save_checkpoint(folder, f"micro{engine.micro_steps}")
                    if where == "killed" and engine.global_steps == 4:
                        raise SystemExit
                with torch.no_grad():
                    warn_at("evaluation")
                    engine(x.to(engine.device))
    result = engine.global_steps, {name: value.cpu() for name, value in engine.full_parameters()}
    engine.destroy()
    return result


@pytest.mark.slow
@pytest.mark.parametrize("where", ["window", "save", "evaluation", "killed"])
def test_signals_may_come_anywhere_and_more_than_once(tmp_path, where):
    assert [steps for steps, _ in run_on_ranks(train_and_warn_twice, tmp_path, where)] == [4, 4]
    [(steps, weights)] = run_on_ranks(train_and_warn_twice, tmp_path, None, world=1)
    assert steps == job.STEPS
    torch.testing.assert_close(weights, job.undisturbed()[1])


def train_pipeline(folder, warned_at):
    engine, _ = start(folder, PipelineModule(list(job.model()), num_stages=2, loss_fn=mse_loss), stage=1, **job.ON_ONE)
    losses = []
    try:
        while engine.global_steps < job.STEPS:
            if engine.global_steps == warned_at:
                warn()
            losses.append(engine.train_batch().item())
    except SystemExit as exit:
        losses.append(exit.code)
    engine.destroy()
    return losses


def test_a_pipeline_saves_and_goes_on_from_the_same_sample(tmp_path):
    expected = job.undisturbed(shuffle=False)[0]
    assert run_on_ranks(train_pipeline, tmp_path, 1) == [pytest.approx([expected[0], 99])] * 2
    assert run_on_ranks(train_pipeline, tmp_path, None) == [pytest.approx(expected[2:], rel=1e-5)] * 2


def train_with_dropout(folder, warned_at):
    gc.collect()  # The engine would take an earlier test's loader, if that is longer, for its epoch.
    engine, loader = start(folder, nn.Sequential(job.model(), nn.Dropout(0.3)))
    with contextlib.suppress(SystemExit):
        for _ in job.steps(engine, loader):
            if engine.global_steps == warned_at:
                warn()
    weights = [value.tolist() for _, value in engine.full_parameters()]
    engine.destroy()
    return weights


@pytest.mark.parametrize("warned_at", [1, 2], ids=["within_an_epoch", "at_its_end"])
def test_on_the_same_ranks_it_goes_on_bit_for_bit_with_dropout(tmp_path, warned_at):
    expected = run_on_ranks(train_with_dropout, tmp_path / "a", None)
    assert run_on_ranks(train_with_dropout, tmp_path / "b", warned_at) != expected
    assert run_on_ranks(train_with_dropout, tmp_path / "b", None) == expected


def one_update(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(torch.ones(2, 4, device=engine.device)).sum())
        engine.step()


def make_the_loads_of_the_first_run_again(folder):
    engine, _ = start(folder / "warned")
    engine.preemption_client_state = lambda: {"mine": engine.global_steps}
    one_update(engine)
    engine.save_checkpoint(folder / "older")
    warn()
    with pytest.raises(SystemExit):
        one_update(engine)
    engine.destroy()

    engine, _ = start(folder / "warned")
    for options in ({}, {"load_module_only": True}):
        assert engine.load_checkpoint(folder / "older", **options)[1]["mine"] == engine.global_steps == 2
    one_update(engine)
    engine.save_checkpoint(folder / "newer")
    engine.load_checkpoint(folder / "older")  # Once training has begun, a load is meant.
    assert engine.global_steps == 1
    engine.destroy()

    engine, _ = start(folder / "warned")
    engine.load_checkpoint(folder / "newer")
    assert engine.global_steps == 3
    engine.destroy()


def test_a_requeued_script_goes_on_from_the_later_of_its_own_save_and_ours(tmp_path):
    run_on_ranks(make_the_loads_of_the_first_run_again, tmp_path)


def take_turns(folder):
    engines = [start(folder / name)[0] for name in "ab"]
    with pytest.raises(ConfigError, match="Another engine saves there"):
        start(folder / "a")
    with pytest.raises(SystemExit):
        for turn in range(6):
            if turn == 2:
                warn()
            one_update(engines[turn % 2])
    for engine in engines:
        engine.destroy()
    return [(folder / name / "latest").read_text().strip() for name in "ab"]


def test_engines_that_take_turns_are_saved_at_the_same_step(tmp_path):
    assert run_on_ranks(take_turns, tmp_path) == [["global_step2"] * 2] * 2


def keep_the_scripts_habits(folder):
    engine, _ = start(folder)
    caught = []
    one_update(engine)
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(True))
    try:
        one_update(engine)
        helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        helper.start()
        time.sleep(0.2)
        helper.terminate()
        helper.join(10)
        assert helper.exitcode == -signal.SIGTERM
        warn(signal.SIGUSR1)
        with pytest.raises(SystemExit):
            one_update(engine)
        assert caught == [True]
        engine.destroy()
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def test_the_scripts_handler_still_runs_and_its_forked_helpers_still_end(tmp_path):
    run_on_ranks(keep_the_scripts_habits, tmp_path, world=1)


def count_exchanges(folder):
    engine, _ = start(folder)
    one_update(engine)
    with mock.patch.object(control.backends, "post", wraps=control.backends.post) as post:
        one_update(engine)
    engine.destroy()
    return post.call_count


def test_a_healthy_step_sends_no_more_messages(tmp_path):
    counts = run_on_ranks(count_exchanges, tmp_path)
    assert counts == run_on_ranks(count_exchanges, None)
    assert min(counts) > 0


def refuse(folder):
    class LightningModule(nn.Linear):
        pass

    with pytest.raises(ConfigError, match="Only the Hugging Face Trainer"):
        start("auto")
    with pytest.raises(ConfigError, match="Lightning's loops"):
        start(folder, LightningModule(4, 1))
    with mock.patch.dict(os.environ, DSBACKEND_FULL_WORLD_SIZE="3"):
        with pytest.raises(ConfigError, match=r"global batch of 6 samples cannot be kept .* no multiple of 4"):
            start(None, gradient_accumulation_steps=1)
        with pytest.raises(ConfigError, match="the engine does not count the micro-batches"):
            start(None, managed_gradient_accumulation=False)


def test_what_could_not_resume_or_keep_its_batch_is_refused(tmp_path):
    run_on_ranks(refuse, tmp_path)
