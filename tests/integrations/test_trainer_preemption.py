"""The Trainer, stopped by a signal and started again with the same call, against itself on DDP."""

import os
import shutil
import signal

import pytest
import torch.distributed as dist

from dsbackend.errors import ConfigError
from tests.support.integration_ranks import (
    arguments,
    assert_same_training,
    auto_config,
    load_llama,
    outcome,
    run_client,
    save_llama,
    token_dataset,
)


def train(folder, own, warned_at=None, full_world=0, total="auto", samples=24, **options):
    import deepspeed  # noqa: F401
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from dsbackend.preemption import notice

    steps = []

    class Warn(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            if warned_at:  # As loggers do.
                signal.signal(signal.SIGTERM, lambda *_: None)

        def on_step_begin(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            if (state.global_step, dist.get_rank()) == (warned_at, dist.get_world_size() - 1):
                os.kill(os.getpid(), signal.SIGTERM)

    os.environ["DSBACKEND_FULL_WORLD_SIZE"] = str(full_world)
    config = None if own is None else auto_config(2) | {"dsbackend": own, "train_batch_size": total}
    args = arguments(TrainingArguments, folder / ("ddp" if own is None else "out"), config, **options)
    trainer = Trainer(load_llama(folder / "start"), args, train_dataset=token_dataset(samples), callbacks=[Warn])
    try:
        trainer.train()
    except SystemExit as exit:
        notice.stop_listening()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return exit.code, steps
    return outcome(trainer), steps


@pytest.mark.parametrize("total", ["auto", pytest.param(8, marks=pytest.mark.slow)])
def test_it_saves_when_warned_and_goes_on_with_the_batch_of_all_hosts(tmp_path, total):
    run_client(save_llama, tmp_path / "start")
    own = {"preemption_dir": "auto", "async_checkpoint": True}
    assert run_client(train, tmp_path, own, warned_at=1) == [(99, [0, 1])] * 2
    # As if later saves had been cut short.
    (tmp_path / "out" / "checkpoint-3").mkdir()
    cut = shutil.copytree(tmp_path / "out" / "checkpoint-2", tmp_path / "out" / "checkpoint-5")
    (cut / "trainer_state.json").write_text('{"best_')

    # These two ranks stand for what is left of four, on which the same batch needs no accumulation.
    resumed = run_client(train, tmp_path, own, full_world=4, total=total, gradient_accumulation_steps=1)
    assert [steps for _, steps in resumed] == [[2, 3]] * 2
    assert_same_training([result for result, _ in resumed], run_client(train, tmp_path, None)[0][0], stage=2)
    run_client(refuse, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("worlds", "warned_at"), [((2, 1), 3), ((1, 2), 2)])
def test_it_goes_on_with_other_ranks_in_a_later_epoch(tmp_path, worlds, warned_at):
    run_client(save_llama, tmp_path / "start")
    job = {"samples": 20, "max_steps": 7}  # An epoch is two and a half global batches.
    own = {"preemption_dir": "auto"}
    assert run_client(train, tmp_path, own, warned_at, full_world=2, world=worlds[0], **job)[0][0] == 99
    result, steps = run_client(train, tmp_path, own, full_world=2, world=worlds[1], **job)[0]
    assert steps == list(range(warned_at + 1, 7))
    assert_same_training([result], run_client(train, tmp_path, None, **job)[0][0], stage=2)


def refuse(folder):
    with pytest.raises(ConfigError, match="saves in its output_dir"):
        train(folder, {"preemption_dir": "elsewhere"})


def evaluate(folder, own, full_world=0):
    import deepspeed  # noqa: F401
    from transformers import Trainer, TrainingArguments

    os.environ["DSBACKEND_FULL_WORLD_SIZE"] = str(full_world)
    args = arguments(TrainingArguments, folder / "out", own and auto_config(3) | {"dsbackend": own})
    return Trainer(load_llama(folder / "start"), args).evaluate(token_dataset(8))["eval_loss"]


@pytest.mark.slow
def test_an_engine_that_only_evaluates_takes_the_same_config_on_fewer_hosts(tmp_path):
    run_client(save_llama, tmp_path / "start")
    losses = run_client(evaluate, tmp_path, {"preemption_dir": "auto"}, full_world=4)
    assert losses == pytest.approx(run_client(evaluate, tmp_path, None), rel=1e-5)
