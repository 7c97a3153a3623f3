"""Swap files, and what is said when their folder will not do."""

import errno
import gc
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.device.memory import Memory
from dsbackend.device.pages import StagingPool
from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.engine.summary import model_state_bytes
from dsbackend.errors import OffloadError
from dsbackend.offload.buffer import Buffer
from dsbackend.offload.disk import SwapFile
from tests.support.jobs import TinyModel, train
from tests.support.offload_jobs import JOB, offloaded
from tests.support.ranks import run_on_ranks


def on_disk(folder, numel, dtype=torch.float32):
    return Buffer(Memory(torch.device("cpu")), numel, dtype, OffloadTarget(Tier.DISK, folder=folder))


@pytest.mark.parametrize("is_direct", [True, False])
def test_reads_see_the_last_write_whatever_is_in_flight(is_direct, tmp_path):
    buffers = [on_disk(tmp_path, numel, torch.bfloat16) for numel in (0, 1, 2047, 2048, 2049, 300_001)]
    SwapFile.of(tmp_path)._is_direct = is_direct
    assert not any(buffer.to_device().any() for buffer in buffers)
    for turn in range(1, 4):
        for index, buffer in enumerate(buffers):
            buffer.prefetch()
            buffer.store(torch.full((buffer.numel,), turn + index))
            with buffer.opened(write=True) as contents:
                contents += 10
        for index, buffer in enumerate(buffers):
            assert buffer.to_device().tolist() == [turn + index + 10] * buffer.numel


def test_the_file_has_no_name_and_gives_space_back(tmp_path):
    kept, dropped = on_disk(tmp_path, 1024), on_disk(tmp_path, 1 << 20)
    kept.store(torch.ones(1024))
    descriptor = SwapFile.of(tmp_path)._file.fileno()
    before = os.fstat(descriptor)
    assert before.st_nlink == 0 and not list(tmp_path.iterdir())  # So the system frees it however the job ends.
    del dropped
    assert (before.st_blocks - os.fstat(descriptor).st_blocks) * 512 == 4 << 20
    assert kept.to_device().sum() == 1024


def test_a_failed_write_is_reported_with_the_folder(tmp_path):
    buffer = on_disk(tmp_path, 8)
    with mock.patch("os.pwritev", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        buffer.store(torch.ones(8))
        with pytest.raises(OffloadError, match=f"{tmp_path}.*4,096 bytes.*No space left"):
            buffer.to_device()


def test_a_staging_block_is_reused_only_when_its_last_view_is_gone():
    pool = StagingPool()
    view = pool.take(8192)[:10]
    address, other = view.data_ptr(), pool.take(8192)
    assert other.data_ptr() != address
    del view
    assert pool.take(8000).data_ptr() == address


def bytes_on_disk(folder):
    job = offloaded(JOB, "nvme", "nvme", folder)
    engine = job.start(3)
    train(engine, job, steps=[0])
    held = model_state_bytes(engine.module, engine.runtime, engine.sharded_optimizer)[Tier.DISK]
    engine.destroy()
    del engine
    gc.collect()
    return held, SwapFile.of(folder).reserved


def message_for(fault, folder):
    """The folder is read-only or full for rank 1 alone. The tests may run as root, whom no permission stops."""
    patches = {
        "a-file": mock.patch.dict(os.environ),
        "read-only": mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only file system")),
        "full": mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=30_000)),
    }
    with patches[fault if dist.get_rank() == 1 else "a-file"], pytest.raises(OffloadError) as caught:
        offloaded(JOB, "nvme", "nvme", folder / fault).start(3)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "cause"), [("a-file", "File exists"), ("read-only", "Read-only"), ("full", "only .*30,000 bytes")]
)
def test_every_rank_names_the_folder_and_the_space_needed(fault, cause, tmp_path):
    (held, left), _ = run_on_ranks(bytes_on_disk, tmp_path)
    assert left == 0
    if fault == "a-file":
        (tmp_path / fault).touch()
    else:
        (tmp_path / fault).mkdir()
    first, second = run_on_ranks(message_for, fault, tmp_path)
    assert first == second
    assert re.search(f"'{tmp_path / fault}'.*{cause}.*need .*{2 * held:,} bytes", first)


def init_in(folder):
    config = offloaded(JOB, None, "nvme", folder).config(3)
    with pytest.raises(OffloadError, match=f"{folder}.*Not a directory.*bytes"), dsbackend.zero.Init(config=config):
        TinyModel()


def test_init_names_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    run_on_ranks(init_in, tmp_path / "file" / "swap")
