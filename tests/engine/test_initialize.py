"""`initialize`: its arguments, what it refuses, and the life of an engine."""

import argparse
import gc
import json
import logging
import os
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.errors import ConfigError, UsageError
from dsbackend.log import logger
from tests.support.jobs import Job, TinyModel, assert_same_run, batch, sgd, train, whole_weights, with_plain_torch
from tests.support.ranks import Ranks, run_on_ranks

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
SGD_SECTION = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}


def from_the_command_line(path):
    parser = dsbackend.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    model = TinyModel(seed=dist.get_rank())
    engine, optimizer, loader, scheduler = dsbackend.initialize(args, model, training_data=list(range(12)))
    assert (optimizer, loader, scheduler) == (engine.optimizer, engine.training_dataloader, None)
    assert args.local_rank == engine.local_rank == dist.get_rank()
    assert (engine.train_batch_size(), len(loader), engine.config["optimizer"]) == (2, 6, SGD_SECTION)
    assert engine.blocks is model.blocks
    assert not hasattr(engine, "param_groups")
    return train(engine, Job())


def test_a_config_file_builds_the_optimizer_and_rank_0_gives_the_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(Job(extra={"optimizer": SGD_SECTION}).config(2)))
    for run in run_on_ranks(from_the_command_line, tmp_path / "config.json"):
        assert_same_run(run, with_plain_torch(Job(optimizer=sgd), 2))


def from_a_factory():
    model = TinyModel()
    engine, *_ = dsbackend.initialize(
        model=model,
        model_parameters=iter(model.parameters()),
        optimizer=lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9),
        config_params=Job(extra={"optimizer": {"type": "Adam"}}).config(3),
    )
    return train(engine, Job())


def test_an_optimizer_argument_may_be_a_factory_and_wins_over_the_config():
    assert_same_run(run_on_ranks(from_a_factory)[0], with_plain_torch(Job(optimizer=sgd), 2))


def without_optimizer(stage):
    engine, optimizer, _, _ = dsbackend.initialize(model=TinyModel(), config=Job().config(stage))
    assert (optimizer is None) == (stage == 0)
    tokens = batch(0, 0)[0]
    torch.testing.assert_close(engine(tokens), TinyModel()(tokens))
    with pytest.raises(UsageError, match="no optimizer"):
        engine.backward(engine(tokens).sum())


@every_stage
def test_an_engine_without_an_optimizer_runs_forward_only(stage):
    run_on_ranks(without_optimizer, stage)


def refusals():
    rank, config = dist.get_rank(), Job().config(2)
    with pytest.raises(ConfigError, match="no config"):
        dsbackend.initialize(model=TinyModel())
    with pytest.raises(ConfigError, match="two configs"):
        dsbackend.initialize(argparse.Namespace(deepspeed_config="other.json"), TinyModel(), config=config)
    with pytest.raises(ConfigError, match="train_batch_size"):
        dsbackend.initialize(model=TinyModel(), config={**config, "train_batch_size": 3})
    with pytest.raises(ConfigError, match=r"zero_optimization\.stage is 1 on rank 0, but 2 on rank 1"):
        Job().start(1 + rank)
    with pytest.raises(ConfigError, match=r"weight \(\[4, 2\].* on rank 0, but weight \(\[4, 3\].* on rank 1"):
        Job(model=lambda: torch.nn.Linear(2 + rank, 4)).start(3)
    with pytest.raises(UsageError, match="'weight' is on the meta device"):
        Job(model=lambda: torch.nn.Linear(2, 2, device="meta")).start(3)


def test_a_job_that_cannot_run_is_refused_on_every_rank():
    run_on_ranks(refusals)


def logged_at_start(extra):
    handler = mock.Mock(level=logging.INFO)
    with mock.patch.object(logger, "handlers", [handler]):
        Job(zero={"overlap_comm": True}, extra={**extra, "log_level": "info"}).start(2)
    return "\n".join(call.args[0].getMessage() for call in handler.handle.call_args_list)


def test_rank_0_tells_of_typos_unfilled_autos_and_keys_without_effect():
    first, second = run_on_ranks(logged_at_start, {"gradient_cliping": 1.0, "memory_breakdown": "auto"})
    for text in ("gradient_clipping", "memory_breakdown", "overlap_comm", "ZeRO stage 2 in float32 on 2 rank", "MiB"):
        assert text in first
    assert not second


def one_engine_after_another(first_stage, second_stage):
    job = Job(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05))
    first = job.start(first_stage)
    train(first, job, steps=[0, 1])
    second = replace(job, model=lambda: first.module).start(second_stage)
    with pytest.raises(UsageError, match="newer engine"):
        first(batch(0, 0)[0])
    torch.testing.assert_close(train(second, job, steps=[2, 3]).weights, with_plain_torch(job, 2).weights)


@pytest.mark.parametrize("stages", [(3, 3), (3, 1), (2, 3), (0, 2)])
def test_a_second_engine_takes_the_model_over(stages):
    run_on_ranks(one_engine_after_another, *stages)


def optimizer_state_round_trip(stage, optimizer):
    job = Job(optimizer=optimizer, extra={"bf16": {"enabled": True}})
    first, second = job.start(stage), job.start(stage)
    second.load_module_state_dict({"module": train(first, job, steps=[0, 1]).weights})
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    want, got = train(first, job, steps=[2, 3]), train(second, job, steps=[2, 3])
    torch.testing.assert_close(got.weights, want.weights, rtol=0, atol=0)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters())


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("optimizer", [Job.optimizer, rmsprop])
def test_the_optimizers_state_dict_restores_this_ranks_state(stage, optimizer):
    run_on_ranks(optimizer_state_round_trip, stage, optimizer)


def continue_a_plain_run(job):
    model = TinyModel()
    optimizer = job.optimizer(model)
    for step in range(2):
        optimizer.zero_grad()
        (sum(job.loss(model, step, slot) for slot in range(2)) / 2).backward()
        optimizer.step()
    engine = dsbackend.initialize(model=model, optimizer=optimizer, config=job.config(2))[0]
    torch.testing.assert_close(train(engine, job, steps=[2, 3]).weights, with_plain_torch(job, 2).weights)


@pytest.mark.parametrize("optimizer", [Job.optimizer, sgd])
def test_state_that_the_optimizer_already_has_is_kept(optimizer):
    run_on_ranks(continue_a_plain_run, Job(optimizer=optimizer))


def watch_memory(stage, destroys):
    engine = Job().start(stage)
    train(engine, Job())
    model, shard = engine.module, engine.optimizer.shards[0]
    state, weights = weakref.ref(shard.state["exp_avg"].tensor), weakref.ref(shard.bucket.weights.tensor)
    expected = whole_weights(model)
    del shard
    if destroys:
        engine.destroy()
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert not any(param._post_accumulate_grad_hooks or param._backward_hooks for param in model.parameters())
    else:
        del engine
    gc.collect()
    assert state() is None
    torch.testing.assert_close(whole_weights(model), expected)
    engine = model = None
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("destroys", [False, True])
def test_destroying_or_dropping_an_engine_frees_its_state_and_leaves_the_model_whole(stage, destroys):
    run_on_ranks(watch_memory, stage, destroys)


def start_from_nothing():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    return train(Job().start(3), Job())


def test_a_plain_python_process_trains_as_one_rank():
    with Ranks(1, timeout=None) as ranks:
        assert_same_run(ranks.run(start_from_nothing)[0], with_plain_torch(Job(), 1))
