"""Saves and loads against the storage: other writers, deleted checkpoints, mounts that refuse calls, and the cost."""

import errno
import io
import os
import shutil
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import chain, repeat
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.format import folder, page_cache, retries, storage
from dsbackend.checkpoint.job import saving
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import Job, by_rank_0, plain_run, train, weights_of
from tests.support.ranks import run_on_gpu, run_on_ranks

ASYNC = {"dsbackend": {"async_checkpoint": True}}


def refusal(code):
    return OSError(code, os.strerror(code))


def interleave_two_saves(path):
    """The second job's whole save comes before each step of the first's in turn."""
    first, second = Job(1).start(dsbackend), Job(1).start(dsbackend)
    for step in ("discard_unfinished", "stage", "commit", "delete_replaced"):
        second.save_checkpoint(path, "last", {"by": "earlier"})

        def interrupted(*args, step=step, original=getattr(folder, step)):  # noqa: B008
            with mock.patch.object(folder, step, original):
                second.save_checkpoint(path, "last", {"by": "second"})
            return original(*args)

        with mock.patch.object(folder, step, interrupted):
            if step == "delete_replaced":
                first.save_checkpoint(path, "last", {"by": "first"})
            else:
                with pytest.raises(CheckpointError, match="Another job that saves to this tag"):
                    first.save_checkpoint(path, "last", {"by": "first"})
        assert first.load_checkpoint(path)[1]["by"] == "second"
        assert len(os.listdir(path / "last")) == 2


def test_of_two_saves_to_one_tag_one_survives(tmp_path):
    run_on_ranks(interleave_two_saves, tmp_path, world=1)


def test_two_saves_that_start_together_do_not_both_give_way(tmp_path):
    saves = ["1" * 16, "0" * 16]
    for save in saves:
        folder.claim(tmp_path, save)
        os.utime(folder.pending_path(tmp_path, save), (5, 5))
    for save in reversed(saves):
        folder.discard_unfinished(tmp_path, save)
    assert [folder.is_revoked(tmp_path, save) for save in saves] == [False, True]


def delete_the_older_and_fail(path, new_folder, tags, older_tag):
    engine = Job(2, extra=ASYNC).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(path / "first", tags[0])
    train(engine, range(1, 2))
    engine.load_checkpoint(path / "first", load_module_only=True)  # It waits for the write.
    is_deleted, new = threading.Event(), path / new_folder

    def fail(*_):
        is_deleted.wait(30)
        raise refusal(errno.ENOSPC)

    with mock.patch("os.writev", fail):
        engine.save_checkpoint(new, tags[1])
        by_rank_0(lambda: shutil.rmtree(path / "first" / tags[0]))
        is_deleted.set()
        with pytest.raises(CheckpointError, match="No space left"):
            engine.destroy()

    engine = Job(2, seed=1, extra=ASYNC).start(dsbackend)
    for tag in (tags[1], None):
        with pytest.raises(CheckpointError, match=f"did not finish.*with the tag '{older_tag}'"):
            engine.load_checkpoint(new, tag)
    with pytest.raises(CheckpointError, match="did not finish"):
        checkpoint.inspect(new)
    engine.load_checkpoint(new, older_tag)
    assert engine.global_steps == 1
    torch.testing.assert_close(weights_of(dsbackend, engine), plain_run(1)[0].state_dict())

    engine.save_checkpoint(new, tags[1])
    engine.destroy()
    assert len(os.listdir(new / tags[1])) == 3  # The links go with the commit.


@pytest.mark.parametrize(
    ("new_folder", "tags", "older_tag"),
    [("second", "ab", "a"), ("first", "ab", "a"), ("second", "aa", "a/.previous/a")],
    ids=["trainer", "one_folder", "lightning"],
)
def test_the_checkpoint_before_a_background_save_may_be_deleted(new_folder, tags, older_tag, tmp_path):
    run_on_ranks(delete_the_older_and_fail, tmp_path, new_folder, tags, older_tag)


def save_without_links(path):
    engine = Job(2, extra=ASYNC).start(dsbackend)
    engine.save_checkpoint(path / "first")
    with mock.patch("os.link", side_effect=refusal(errno.EXDEV)), mock.patch("threading.Thread.start") as start:
        engine.save_checkpoint(path / "second")
    assert not start.called
    assert checkpoint.verify(path / "second")["ok"]


def test_without_hard_links_a_save_is_in_the_foreground(tmp_path):
    run_on_ranks(save_without_links, tmp_path)


def name_folders_badly(path):
    engine = Job(2).start(dsbackend)
    with pytest.raises(CheckpointError, match=r"Rank 0 saves to .*run0, but rank 1 to .*run1"):
        engine.save_checkpoint(path / f"run{dist.get_rank()}")
    dist.barrier()
    assert not [file for file in path.glob("run*/**/*") if file.is_file()]
    for save in (engine.save_checkpoint, engine.save_16bit_model):
        with pytest.raises(CheckpointError, match="rank 1: save_dir is '', which names no folder"):
            save("" if dist.get_rank() else path)
    engine.save_checkpoint(path / ("link" if dist.get_rank() else "real"))
    assert checkpoint.verify(path / "real")["ok"]


def test_ranks_must_name_one_folder(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    run_on_ranks(name_folders_badly, tmp_path)


@contextmanager
def failing_at(call, number, code):
    effects = chain([mock.DEFAULT] * number, [refusal(code)], repeat(mock.DEFAULT))
    with mock.patch(f"os.{call}", wraps=getattr(os, call), side_effect=effects) as patched:
        yield
    assert patched.call_count > number + 1


def save_on_odd_mounts(path):
    engine = Job(2).start(dsbackend)
    with mock.patch("os.fsync", side_effect=refusal(errno.EINVAL)):
        engine.save_checkpoint(path)
    with mock.patch.object(retries, "DELAYS", [0, 0]):
        with (
            mock.patch("os.fsync", side_effect=refusal(errno.EIO)),
            pytest.raises(CheckpointError, match="output error"),
        ):
            engine.save_checkpoint(path)
        with failing_at("writev", 3, errno.EIO):
            engine.save_checkpoint(path, client_state={"tries": 2})
        with failing_at("preadv", 3, errno.ESTALE):
            assert engine.load_checkpoint(path)[1]["tries"] == 2
        effects = chain([refusal(errno.ESTALE)], repeat(mock.DEFAULT))
        with mock.patch("io.open", wraps=io.open, side_effect=effects):
            assert engine.load_checkpoint(path)[1]["tries"] == 2
    assert checkpoint.verify(path)["ok"]


def test_a_mount_without_fsync_works_and_passing_errors_are_retried(tmp_path):
    run_on_ranks(save_on_odd_mounts, tmp_path, world=1)


def count_reads(path, headroom, in_page_cache):
    engine = Job(0).start(dsbackend)
    train(engine, range(1))
    engine.save_checkpoint(path)
    expected = train(engine, range(1, 3))
    pieces = [piece for t in open_checkpoint(path).tensors.values() for a in t.arrays.values() for piece in a.pieces]
    with (
        mock.patch("dsbackend.checkpoint.job.loading.host_headroom", return_value=headroom),
        mock.patch("dsbackend.checkpoint.format.ranges.RangeReader.is_in_page_cache", return_value=in_page_cache),
        mock.patch("os.preadv", wraps=os.preadv) as read,
        mock.patch("os.open", wraps=os.open) as opened,
    ):
        engine.load_checkpoint(path)
    assert train(engine, range(1, 3)) == expected
    assert opened.call_count <= 4 < len(pieces)  # Once for the tensors, and once for each record.
    reads = Counter(call.args[2] for call in read.call_args_list)
    return {reads[piece.offset] for piece in pieces}


@pytest.mark.parametrize(
    ("headroom", "in_page_cache", "reads"), [(1 << 30, False, {1}), (8000, False, {1, 2}), (1 << 30, True, {2})]
)
def test_a_load_reads_again_only_what_the_kernel_caches_or_it_has_no_room_for(headroom, in_page_cache, reads, tmp_path):
    assert run_on_ranks(count_reads, tmp_path, headroom, in_page_cache, world=1) == [reads]


def lines_of_a_load(num_groups, path):
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(num_groups))
    engine = Job(3).start(dsbackend, model, lambda _: torch.optim.Adam([{"params": p} for p in model.parameters()]))
    engine.optimizer.step()
    engine.save_checkpoint(path)
    engine.optimizer.step()
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        engine.load_checkpoint(path)
    finally:
        sys.settrace(None)
    return lines


def test_the_work_of_a_load_grows_linearly_with_the_groups(tmp_path):
    few, many = (run_on_ranks(lines_of_a_load, count, tmp_path / str(count), world=1)[0] for count in (40, 240))
    assert many < 6.1 * few


def save_through_the_snapshot(path):
    engine = Job(3, "bf16", extra=ASYNC).start(dsbackend)
    with mock.patch.object(saving, "copy_to_host", wraps=saving.copy_to_host) as copy:
        engine.save_checkpoint(path)
    expected = train(engine, range(2))
    engine.load_checkpoint(path)
    assert train(engine, range(2)) == expected
    assert {call.args[0].is_pinned() for call in copy.call_args_list} == {True}


@pytest.mark.gpu
def test_a_background_save_copies_into_pinned_memory(tmp_path):
    run_on_gpu(save_through_the_snapshot, tmp_path)


def save_twice(path):
    engine = Job(0).start(dsbackend)
    engine.save_checkpoint(path, "first")
    evicted = []
    with mock.patch("os.posix_fadvise", side_effect=lambda file, *_: evicted.append(os.fstat(file).st_ino)):
        engine.save_checkpoint(path, "second")
    assert evicted == [shard.stat().st_ino for shard in path.glob("first/shard-*")]


def test_a_save_takes_over_the_page_cache_of_the_one_before(tmp_path):
    run_on_ranks(save_twice, tmp_path, world=1)


def test_the_disk_starts_on_a_large_file_before_it_is_whole(tmp_path):
    path, megabyte, sizes = tmp_path / "file", memoryview(os.urandom(1 << 20)), []
    with mock.patch.object(page_cache, "_libc", wraps=page_cache._libc) as libc:
        libc.sync_file_range.side_effect = lambda *_: sizes.append(path.stat().st_size) or mock.DEFAULT
        storage.create(path, lambda append: [append(megabyte) for _ in range(17)], 17 << 20)
    assert sizes == [8 << 20, 16 << 20]  # So reserving the blocks does not change the size either.
    assert path.read_bytes() == bytes(megabyte) * 17
