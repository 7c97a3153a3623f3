"""`keep_checkpoints` deletes our oldest checkpoints, nothing else, and nothing before the new one is whole."""

import errno
import os
import shutil
from unittest import mock

import pytest
import torch

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint import background
from dsbackend.checkpoint.format import folder, pruning
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import Job, by_rank_0
from tests.support.ranks import run_on_ranks


def start(keep, **options):
    return Job(2, extra={"dsbackend": {"keep_checkpoints": keep, **options}}).start(dsbackend)


def tags(path):
    background.wait()
    return {entry.parent.name for entry in path.glob("*/manifest.json")}


def save_in_a_row(path, in_background):
    engine = start(2, async_checkpoint=in_background)
    for tag in ("z", "y", "x"):
        engine.save_checkpoint(path, tag)
    assert tags(path) == {"y", "x"}
    assert not (path / "z").exists()

    by_rank_0(lambda: os.utime(path / "x/manifest.json", (5, 5)))  # As a copy of the directory might leave it.
    engine.save_checkpoint(path, "w", save_latest=False)
    assert tags(path) == {"x", "w"}
    engine.save_checkpoint(path, "v", save_latest=False)
    assert tags(path) == {"x", "w", "v"}  # `latest` still points at the oldest.
    assert checkpoint.verify(path)["ok"]


@pytest.mark.parametrize("in_background", [False, True])
def test_the_newest_stay_and_so_does_the_latest(in_background, tmp_path):
    run_on_ranks(save_in_a_row, tmp_path, in_background)


def save_among_other_files(path):
    engine = start(1)
    engine.save_checkpoint(path / "elsewhere", "linked")
    engine.save_checkpoint(run := path / "run", "old")
    shutil.copytree(run / "old", run / "killed", ignore=shutil.ignore_patterns("manifest.json"))
    (run / "linked").symlink_to(path / "elsewhere/linked")
    foreign = ["old/notes.txt", "data/manifest.json", "global_step1/mp_rank_00_model_states.pt", "log.txt"]
    for name in foreign:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("{}")

    with (
        mock.patch.object(folder, "commit", side_effect=OSError(errno.ENOSPC, "No space")),
        pytest.raises(CheckpointError),
    ):
        engine.save_checkpoint(run, "failed")
    assert checkpoint.verify(run, tag="old")["ok"]

    engine.save_checkpoint(run, "new")
    assert set(os.listdir(run)) == {
        "new",
        "old",
        "linked",
        "data",
        "global_step1",
        "log.txt",
        "latest",
        "zero_to_fp32.py",
    }
    assert os.listdir(run / "old") == ["notes.txt"]
    assert all((run / name).exists() for name in foreign)
    assert checkpoint.verify(run, tag="linked")["ok"]


def test_only_our_files_go_and_only_after_a_whole_save(tmp_path):
    run_on_ranks(save_among_other_files, tmp_path, world=1)


def save_two_models(path):
    actor = start(2)
    critic = Job(2, extra={"dsbackend": {"keep_checkpoints": 1}}).start(dsbackend, torch.nn.Linear(2, 1))
    for step in range(3):
        actor.save_checkpoint(path, f"actor{step}")
        critic.save_checkpoint(path, f"critic{step}")
    assert tags(path) == {"actor1", "actor2", "critic2"}

    damaged = path / "actor2/manifest.json"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    pruning._weights_hash.cache_clear()  # As in the next job.
    actor.save_checkpoint(path, "actor3")
    assert checkpoint.verify(path, tag="actor1")["ok"]

    with mock.patch("dsbackend.checkpoint.job.state.logger") as logger:
        for step in range(4):
            critic.save_checkpoint(path / f"step{step}")
    ((warning,), _), *others = logger.warning.call_args_list
    assert "counts the tags of one directory" in warning
    assert not others


def test_only_good_checkpoints_of_the_same_model_count(tmp_path):
    run_on_ranks(save_two_models, tmp_path, world=1)
