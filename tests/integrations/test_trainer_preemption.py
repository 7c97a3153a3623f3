"""The Trainer, stopped by a signal and started again with the same call, against itself on DDP."""

import os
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


def train(folder, own, warned_at=None, full_world=0, total="auto", **options):
    import deepspeed  # noqa: F401
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from dsbackend.preemption import notice

    steps = []

    class Warn(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            if (state.global_step, dist.get_rank()) == (warned_at, 1):
                os.kill(os.getpid(), signal.SIGTERM)

    os.environ["DSBACKEND_FULL_WORLD_SIZE"] = str(full_world)
    config = None if own is None else auto_config(2) | {"dsbackend": own, "train_batch_size": total}
    args = arguments(TrainingArguments, folder / ("ddp" if own is None else "out"), config, **options)
    trainer = Trainer(load_llama(folder / "start"), args, train_dataset=token_dataset(24), callbacks=[Warn])
    try:
        trainer.train()
    except SystemExit as exit:
        notice.stop_listening()
        return exit.code, steps
    return outcome(trainer), steps


@pytest.mark.parametrize("total", ["auto", pytest.param(8, marks=pytest.mark.slow)])
def test_it_saves_when_warned_and_goes_on_with_the_batch_of_all_hosts(tmp_path, total):
    run_client(save_llama, tmp_path / "start")
    own = {"preemption_dir": "auto", "async_checkpoint": True}
    assert run_client(train, tmp_path, own, warned_at=1) == [(99, [0, 1])] * 2
    (tmp_path / "out" / "checkpoint-3").mkdir()  # As if a later save had been cut short.

    # These two ranks stand for what is left of four, on which the same batch needs no accumulation.
    resumed = run_client(train, tmp_path, own, full_world=4, total=total, gradient_accumulation_steps=1)
    assert [steps for _, steps in resumed] == [[2, 3]] * 2
    assert_same_training([result for result, _ in resumed], run_client(train, tmp_path, None)[0][0], stage=2)
    run_client(refuse, tmp_path)


def refuse(folder):
    with pytest.raises(ConfigError, match="saves in its output_dir"):
        train(folder, {"preemption_dir": "elsewhere"})
