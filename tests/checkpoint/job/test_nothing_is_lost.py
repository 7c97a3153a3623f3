"""Ways in which a save or a load could lose something without a word."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import dsbackend
from dsbackend.checkpoint.format import folder as folders
from dsbackend.errors import CheckpointError
from tests.support.jobs import Job, TinyModel, sgd, train, whole_weights, with_plain_torch
from tests.support.ranks import run_on_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

JOB = Job(optimizer=sgd)


def save_with_deepspeed(folder):
    import deepspeed

    engine = JOB.start(1, deepspeed)
    train(engine, JOB, steps=[0, 1], backend=deepspeed)
    engine.save_checkpoint(str(folder))
    engine.destroy()


def resume(folder):
    engine = JOB.start(2)
    engine.load_checkpoint(folder)
    return train(engine, JOB, steps=[2, 3]).weights


def test_momentum_from_a_deepspeed_checkpoint_is_kept(tmp_path):
    """torch's SGD saves no step count, and a first step would overwrite its momentum."""
    run_on_real_deepspeed(save_with_deepspeed, tmp_path)
    torch.testing.assert_close(run_on_ranks(resume, tmp_path)[0], with_plain_torch(JOB, 2).weights)


def rates_with_an_empty_group(folder, backend, saves):
    backend, model = __import__(backend), TinyModel()
    optimizer = torch.optim.SGD([{"params": []}, {"params": model.parameters(), "lr": 0.5}], lr=0.1)
    options = {"config": JOB.config(1), "lr_scheduler": lambda given: LambdaLR(given, lambda step: 0.5**step)}
    engine = backend.initialize(model=model, optimizer=optimizer, **options)[0]
    if saves:
        train(engine, JOB, steps=[0, 1], backend=backend)
        engine.save_checkpoint(str(folder))
    else:
        engine.load_checkpoint(folder)
    train(engine, JOB, steps=[2], backend=backend)
    rate = engine.get_lr()[-1]
    engine.destroy()
    return rate


def test_a_schedule_resumes_although_deepspeed_dropped_an_empty_group(tmp_path):
    expected = run_on_real_deepspeed(rates_with_an_empty_group, tmp_path, "deepspeed", saves=True)
    assert run_on_ranks(rates_with_an_empty_group, tmp_path, "dsbackend", saves=False) == expected == [0.5**4] * 2


def save_without_optimizer(folder):
    first, second = (dsbackend.initialize(model=TinyModel(seed), config=JOB.config(0))[0] for seed in (0, 1))
    first.save_checkpoint(folder, exclude_frozen_parameters=True)
    second.load_checkpoint(folder)
    torch.testing.assert_close(whole_weights(second.module), whole_weights(first.module))


def test_only_parameters_without_gradients_count_as_frozen(tmp_path):
    run_on_ranks(save_without_optimizer, tmp_path)


def save(folder):
    JOB.start(2).save_checkpoint(folder, "tag")


def test_a_save_keeps_the_programs_own_files(tmp_path):
    (tmp_path / "tag").mkdir()
    (tmp_path / "tag" / "ema_model_states.pt").write_text("mine")
    run_on_ranks(save, tmp_path)
    assert (tmp_path / "tag" / "ema_model_states.pt").read_text() == "mine"


def test_what_killed_saves_have_left_goes_before_the_next_needs_the_room(tmp_path):
    run_on_ranks(save, tmp_path)
    committed = set((tmp_path / "tag").iterdir())
    folders.shard_path(tmp_path / "tag", 0, "0" * 16).touch()
    folders.discard_unfinished(tmp_path / "tag", "1" * 16)
    assert set((tmp_path / "tag").iterdir()) == committed


def untied():
    model = TinyModel()
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
    return model


def load_into_a_tied_model(folder):
    Job(model=untied).start(1).save_checkpoint(folder)
    with pytest.raises(CheckpointError, match="trained apart"):
        Job().start(1).load_checkpoint(folder)


def test_tensors_that_were_trained_apart_do_not_load_into_one(tmp_path):
    run_on_ranks(load_into_a_tied_model, tmp_path)
