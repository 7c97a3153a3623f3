"""Crashes, full disks, damaged files and lost ranks. None may cost the last good checkpoint or the engine's state."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
import zlib
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.errors import CheckpointError, CommunicationError
from tests.checkpoint.jobs import Job, Model, by_rank_0, plain_run, train, weights_of
from tests.support.ranks import Ranks, run_on_ranks

ASYNC = {"dsbackend": {"async_checkpoint": True}}
NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def only_on_rank_1(context):
    return context if dist.get_rank() == 1 else nullcontext()


def crash_states(path, is_node_local, tag):
    """What a kill leaves is what is on the disk at that moment. So copy the disks before each change to them."""
    disk = f"disks/{dist.get_rank() if is_node_local else 0}"
    engine = Job(2, extra={"checkpoint": {"use_node_local_storage": is_node_local}}).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(path / disk, tag="old", client_state={"step": 1})
    train(engine, range(1, 2))

    def copying_first(operation):
        def wrapped(*args, **kwargs):
            with open(path / "lock", "w") as lock:  # Neither rank renames or deletes while the other copies.
                os.lockf(lock.fileno(), os.F_LOCK, 0)
                files = sorted((str(file), file.lstat().st_size) for file in (path / "disks").rglob("*"))
                if not (copy := path / f"crash-{zlib.crc32(repr(files).encode())}").exists():
                    subprocess.run(["cp", "-r", path / "disks", copy], check=True)
                return operation(*args, **kwargs)

        return wrapped

    with ExitStack() as stack:
        for name in ("replace", "unlink", "fsync"):
            stack.enter_context(mock.patch(f"os.{name}", copying_first(getattr(os, name))))
        engine.save_checkpoint(path / disk, tag=tag, client_state={"step": 2})

    expected, steps = {step: plain_run(step)[0].state_dict() for step in (1, 2)}, set()
    for crash in [*sorted(path.glob("crash-*")), path / "disks"]:
        directory = crash / disk.removeprefix("disks/")
        step = engine.load_checkpoint(directory)[1]["step"]
        torch.testing.assert_close(weights_of(dsbackend, engine), expected[step])
        steps.add(step)
        with mock.patch("os.fsync"):
            engine.save_checkpoint(directory, tag=tag)
        assert len(os.listdir(directory / tag)) == (2 if is_node_local else 3)  # Nothing of the dead save is left.
    assert steps == {1, 2}


@pytest.mark.parametrize("is_node_local", [False, True], ids=["shared", "node_local"])
@pytest.mark.parametrize("tag", ["old", "new"])
def test_a_crash_at_any_moment_leaves_the_old_state_or_the_new(is_node_local, tag, tmp_path):
    run_on_ranks(crash_states, tmp_path, is_node_local, tag)


def use_node_local_storage(path, stage):
    own = path / f"node{dist.get_rank()}"
    engine = Job(stage, "bf16", extra={"checkpoint": {"use_node_local_storage": True}}).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(own, client_state={"epoch": 1})
    expected = train(engine, range(1, 3))
    assert engine.load_checkpoint(own)[1]["epoch"] == 1
    assert train(engine, range(1, 3)) == expected

    if stage:
        other = Job(0, "bf16").start(dsbackend)
        with pytest.raises(CheckpointError, match=r"missing .*shard-00001.*copy their files"):
            other.load_checkpoint(own)
        by_rank_0(lambda: [shutil.copytree(path / f"node{n}", path / "all", dirs_exist_ok=True) for n in (0, 1)])
        assert other.load_checkpoint(path / "all")[1]["epoch"] == 1


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_nodes_with_their_own_disks_resume(stage, tmp_path):
    run_on_ranks(use_node_local_storage, tmp_path, stage)


def fill_the_disk(path, extra):
    engine = Job(3, extra=extra).start(dsbackend)
    engine.save_checkpoint(path, tag="only", client_state={"step": 0})
    engine.load_checkpoint(path)
    files = sorted(os.listdir(path / "only"))
    train(engine, range(1))

    with (
        pytest.raises(CheckpointError, match=r"rank 1: Cannot write .*shard-00001.*No space left"),
        only_on_rank_1(mock.patch("os.writev", side_effect=NO_SPACE)),
    ):
        engine.save_checkpoint(path, tag="only", client_state={"step": 1})
        engine.load_checkpoint(path)  # It reports the failure of a background save.

    assert engine.load_checkpoint(path)[1]["step"] == 0
    assert sorted(os.listdir(path / "only")) == files


@pytest.mark.parametrize("extra", [{}, ASYNC], ids=["sync", "async"])
def test_a_full_disk_on_one_rank_fails_all_and_keeps_the_last_checkpoint(extra, tmp_path):
    run_on_ranks(fill_the_disk, tmp_path, extra)


def train_during_a_save(path):
    engine = Job(2, extra=ASYNC).start(dsbackend)
    train(engine, range(1))
    may_write, write, history = threading.Event(), os.writev, [1]
    with mock.patch("os.writev", lambda *args: may_write.wait(30) and write(*args)):
        engine.save_checkpoint(path, client_state={"history": history})
        history.append(2)
        train(engine, range(1, 3))
        assert not (path / "latest").exists()
        dist.barrier()
        may_write.set()
        assert engine.load_checkpoint(path)[1]["history"] == [1]
    torch.testing.assert_close(weights_of(dsbackend, engine), plain_run(1)[0].state_dict())


@pytest.mark.gpu
def test_a_background_save_holds_the_state_at_its_call(tmp_path):
    run_on_ranks(train_during_a_save, tmp_path)


EXITING_JOB = """
import os, sys, time, torch, dsbackend
config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}, "dsbackend": {"async_checkpoint": True}}
engine = dsbackend.initialize(model=torch.nn.Linear(4, 4), config=config)[0]
write = os.writev
def late_write(*args):
    time.sleep(0.05)
    if sys.argv[2] == "full":
        raise OSError(28, "No space left on device")
    return write(*args)
os.writev = late_write
engine.save_checkpoint(sys.argv[1])
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("disk", ["fine", "full"])
def test_exit_waits_for_a_background_save_and_reports_its_failure(disk, tmp_path):
    (tmp_path / "job.py").write_text(EXITING_JOB)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", tmp_path / "job.py", tmp_path / "saved", disk]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    if disk == "fine":
        assert ended.returncode == 0, ended.stderr
        assert checkpoint.verify(tmp_path / "saved")["ok"]
    else:
        assert ended.returncode != 0
        assert "No space left" in ended.stderr


def assert_refused(engine, path, cause, **options):
    def state():
        moments = [value.tolist() for state in engine.optimizer.state.values() for value in state.values()]
        return [value.tolist() for value in weights_of(dsbackend, engine).values()], moments, engine.global_steps

    before = state()
    with pytest.raises(CheckpointError, match=cause):
        engine.load_checkpoint(path, **options)
    assert state() == before


def load_damaged(path):
    engine = Job(3).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(path)
    train(engine, range(1, 2))
    last = open_checkpoint(path).tensors["blocks.2.bias"].arrays["exp_avg_sq"].pieces[-1]

    def flip():
        data = bytearray(last.source.path.read_bytes())
        data[last.offset] ^= 1
        last.source.path.write_bytes(data)

    for damage in (flip, lambda: os.truncate(last.source.path, 100), last.source.path.unlink):
        by_rank_0(damage)
        assert_refused(engine, path, last.source.path.name)


def test_damage_that_one_rank_sees_stops_all_before_any_change(tmp_path):
    run_on_ranks(load_damaged, tmp_path)


def load_into_other_jobs(path):
    def changed(**attributes):
        model = Model(1)
        for name, value in attributes.items():
            setattr(model, name, value)
        return Job(2).start(dsbackend, model)

    engine = Job(2).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(path)

    assert_refused(changed(gain=torch.nn.Parameter(torch.ones(7))), path, r"'gain' has the shape \[\].*\[7\]")
    assert_refused(changed(added=torch.nn.Linear(1, 1)), path, r"has no 'added\.weight'.*load_module_strict=False")
    assert_refused(changed(gain=None), path, "has 'gain', but this model does not")
    unrelated = Job(2).start(dsbackend, torch.nn.Linear(2, 2))
    assert_refused(unrelated, path, "none of the tensors", load_module_strict=False)
    sgd = Job(2).start(dsbackend, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9))
    assert_refused(sgd, path, "AdamW.*SGD.*load_optimizer_states=False")
    assert_refused(engine, path, "step9 does not exist.*'global_step1'", tag="step9")
    assert engine.load_checkpoint(path / "nowhere") == (None, None)


def test_a_checkpoint_of_another_model_or_optimizer_is_refused(tmp_path):
    run_on_ranks(load_into_other_jobs, tmp_path)


def save_with_odd_arguments(path):
    engine = Job(1, extra={"checkpoint": {"tag_validation": "Fail"}}).start(dsbackend)
    for options, cause in [
        ({"tag": dist.get_rank()}, "'0', but rank 1 under '1'"),
        ({"tag": "../out"}, "inside the save directory"),
        ({"tag": "latest"}, "cannot be a checkpoint's tag"),
        ({"client_state": [1]}, "client_state must be a dict"),
        ({"save_dir": None}, "save_dir must be the path"),
        ({"save_dir": path / "file/below"}, "Cannot write"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            engine.save_checkpoint(**{"save_dir": path, **options})
    assert os.listdir(path) == ["file"]
    with pytest.raises(CheckpointError, match="save_checkpoint while rank 1 called load_checkpoint"):
        (engine.load_checkpoint if dist.get_rank() else engine.save_checkpoint)(path)

    for tag in (7, "a b/[ü]*", ""):
        engine.save_checkpoint(path, tag=tag, client_state={"tag": tag})
        assert engine.load_checkpoint(path)[1]["tag"] == tag
    engine.save_checkpoint(path, tag="aside", save_latest=False)
    assert engine.load_checkpoint(path)[1]["tag"] == ""


def test_odd_arguments_work_or_are_refused_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    run_on_ranks(save_with_odd_arguments, tmp_path)


def save_alone(path):
    engine = Job(2).start(dsbackend)
    if dist.get_rank() == 0:
        began = time.monotonic()
        with pytest.raises(CommunicationError, match=r"Rank 1 .* Every rank must call save_checkpoint"):
            engine.save_checkpoint(path / "saved")
        assert time.monotonic() - began < 3 + 4
        assert not (path / "saved").exists()


def test_a_lone_save_ends_within_the_timeout(tmp_path):
    with Ranks(2, timeout=3) as ranks:
        ranks.run(save_alone, tmp_path)
