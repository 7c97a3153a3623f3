"""Mounts of object storage, which allow one sequential write of a file and no rename.

The stand-in is stricter than the real ones, in that others see a file while it is being written.
"""

import errno
import itertools
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import dsbackend
from dsbackend import checkpoint
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import Job, plain_run, train, weights_of
from tests.support.ranks import Ranks

_watchers = []


def watch():
    sys.addaudithook(lambda event, args: _watchers and _watchers[-1](event, args))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, setup=watch) as ranks:  # An audit hook cannot be removed.
        yield ranks


@pytest.fixture(scope="module")
def one_rank():
    with Ranks(1, setup=watch) as ranks:
        yield ranks


@contextmanager
def mounted(root, before_change=None, may_delete=True):
    """`before_change` is called before each change to a file, as long as no other call of it is under way."""
    is_busy = False

    def change():
        nonlocal is_busy
        if before_change and not is_busy:
            is_busy = True
            before_change()
            is_busy = False

    def check(event, args):
        if event not in ("open", "os.rename", "os.link", "os.remove") or not str(args[0]).startswith(str(root)):
            return
        if event in ("os.rename", "os.link"):
            raise OSError(errno.ENOSYS, "Function not implemented")
        if event == "os.remove" or args[2] & (os.O_WRONLY | os.O_RDWR):
            change()
            if os.path.exists(args[0]) and (event == "open" or not may_delete):
                raise OSError(errno.EPERM, "Operation not permitted")

    def write_some(descriptor, buffers):
        if len(buffers[0]) < 20:  # So a tag is seen cut short at every length.
            change()
            return os.write(descriptor, buffers[0][:1])
        return os.write(descriptor, buffers[0])

    _watchers.append(check)
    try:
        with mock.patch("os.writev", write_some), mock.patch("os.fsync", lambda _: change()):
            yield
    finally:
        _watchers.pop()


def save_and_resume(path, may_delete):
    engine = Job(3, extra={"dsbackend": {"async_checkpoint": True}}).start(dsbackend)
    with mounted(path, may_delete=may_delete):
        for step, tag in enumerate(["first", "last", "last"]):
            train(engine, [step])
            engine.save_checkpoint(path / "run", tag)
        engine = Job(1, seed=1).start(dsbackend)
        engine.load_checkpoint(path / "run")
        for _ in range(1 + may_delete):
            engine.save_16bit_model(path, "weights.safetensors")
    expected = plain_run(3)[0].state_dict()
    torch.testing.assert_close(weights_of(dsbackend, engine), expected)
    torch.testing.assert_close(load_file(path / "weights.safetensors"), dict(expected))


@pytest.mark.parametrize("may_delete", [True, False])
def test_a_job_saves_and_resumes(ranks, may_delete, tmp_path):
    ranks.run(save_and_resume, tmp_path, may_delete)
    if may_delete:
        assert (tmp_path / "run/latest").read_text() == "last"
        assert sorted(os.listdir(tmp_path / "run")) == ["first", "last", "latest", "zero_to_fp32.py"]
        assert len(list(tmp_path.glob("run/last/shard-*"))) == 2


def start_tiny(**options):
    model = torch.nn.Linear(8, 8)
    return Job(1, extra={"dsbackend": options}).start(dsbackend, model)


def crash_states(path, tag, was_copied_there):
    """What a kill leaves is what is on the mount at that moment."""
    engine, mount, count = start_tiny(keep_checkpoints=1), path / "mount", itertools.count()
    with mounted(path / "elsewhere" if was_copied_there else mount):
        engine.save_checkpoint(mount, "step1", {"by": "old"})
    with mounted(mount, lambda: shutil.copytree(mount, path / f"crash{next(count)}")):
        engine.save_checkpoint(mount, tag, {"by": "new"})

    found = []
    for crash in (path / f"crash{number}" for number in range(next(count))):
        found.append(engine.load_checkpoint(crash)[1]["by"])
        with mounted(crash if len(found) % 2 else mount):  # It may also have been copied to a disk.
            engine.save_checkpoint(crash, tag, {"by": "later"})
        assert engine.load_checkpoint(crash)[1]["by"] == "later"
        assert len(list(crash.glob("*/shard-*"))) == 1
    assert [by for by, _ in itertools.groupby(found)] == ["old", "new"]


@pytest.mark.parametrize(("tag", "was_copied_there"), [("step1", False), ("step1", True), ("step10", False)])
def test_a_kill_at_any_moment_leaves_the_old_state_or_the_new(one_rank, tag, was_copied_there, tmp_path):
    one_rank.run(crash_states, tmp_path, tag, was_copied_there)


def interleave_two_saves(path):
    """The second job's whole save comes before each change that the first makes, in turn."""
    first, second = start_tiny(), start_tiny()
    for moment in itertools.count():
        count, saved = itertools.count(), set()

        def save(engine, name, saved=saved):
            with suppress(CheckpointError):
                engine.save_checkpoint(path, "last", {"by": name})
                saved.add(name)

        with mounted(path, lambda m=moment, count=count, save=save: next(count) == m and save(second, "second")):
            save(first, "first")
        assert first.load_checkpoint(path)[1]["by"] in saved
        if next(count) <= moment:
            return


def test_of_two_saves_to_one_tag_one_survives(one_rank, tmp_path):
    one_rank.run(interleave_two_saves, tmp_path)


def convert(path):
    engine = start_tiny()
    engine.save_checkpoint(path / "saved")
    with mounted(mount := path / "mount"):
        for _ in range(2):
            checkpoint.split(path / "saved", mount / "split", 2, overwrite=True)
            checkpoint.export_deepspeed(mount / "split", mount / "exported", 1, 1, overwrite=True)
            checkpoint.merge(mount / "exported", mount / "merged", overwrite=True)
    torch.testing.assert_close(load_file(mount / "merged/model.safetensors"), weights_of(dsbackend, engine))
    assert not list(mount.rglob(".*"))


def test_the_tool_writes_to_one(one_rank, tmp_path):
    (tmp_path / "mount").mkdir()
    one_rank.run(convert, tmp_path)
