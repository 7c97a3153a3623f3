"""The report on a hang, from real ranks that are held up in several ways and then go on."""

import ctypes
import os
import re
import signal
import threading
import time
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import dsbackend
from dsbackend.cli import main
from dsbackend.distributed import local_ranks, watchdog
from dsbackend.distributed.hang_report import RankState, format_report
from dsbackend.errors import ConfigError
from tests.support.commands import wait_until
from tests.support.logs import captured_log
from tests.support.ranks import GPU, SHARED_CARD_BACKEND, Ranks, run_on_ranks


def hurry():
    watchdog._TICK_SECONDS = 0.05
    watchdog._IDLE_SECONDS = 0.2
    local_ranks._SILENT_SECONDS = 0.7


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, setup=hurry, device="cpu") as started:
        yield started


def start(patience):
    os.environ["DSBACKEND_HANG_SECONDS"] = str(patience)
    watchdog.stop_watching()
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
    return dsbackend.initialize(model=torch.nn.Linear(2, 2), config=config)[0]


def step(engine):
    engine.backward(engine(torch.ones(1, 2, device=engine.device)).sum())
    engine.step()


def load_slowly(seconds):
    time.sleep(seconds)


def hold_the_gil(seconds):
    assert ctypes.PyDLL(None).usleep(int(seconds * 1e6)) == 0  # It fails if a signal interrupts it.


def barrier(engine):
    dist.barrier()


def wait_elsewhere(engine):
    """As a GPU's host does, which has queued a collective and later waits for the device."""
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


def read_a_result(engine):
    total = torch.ones(1, device=engine.device)
    dist.all_reduce(total, async_op=True).wait()
    total.item()


def hang(pause, late_rank, meet, seconds=4):
    engine = start(0.8)
    step(engine)
    meet(engine)
    with captured_log() as log:
        if dist.get_rank() == late_rank:
            pause(seconds)
        meet(engine)
        step(engine)
        time.sleep(0.2)
    return log


@pytest.mark.parametrize(
    ("pause", "late_rank", "meet", "collective"),
    [
        (load_slowly, 1, step, "(backward|the reduce_scatter)"),
        (hold_the_gil, 0, barrier, r"torch.distributed.barrier \(gloo:barrier number \d+"),
        pytest.param(load_slowly, 0, wait_elsewhere, r"gloo:all_reduce number \d+", marks=pytest.mark.slow),
    ],
)
def test_one_report_says_who_waits_and_where_the_other_rank_is(ranks, pause, late_rank, meet, collective):
    (report,) = chain(*ranks.run(hang, pause, late_rank, meet))
    assert re.search(rf"Rank {1 - late_rank} waits in {collective}.*\n.*py:\d+ in {meet.__name__}\n", report), report
    assert f"Rank {late_rank} has not arrived. It is process {ranks.processes[late_rank].pid}" in report
    assert report.endswith(f" in {pause.__name__}")
    assert ("holds the GIL" in report) == (pause is hold_the_gil)


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda" or SHARED_CARD_BACKEND == "gloo", reason="It needs NCCL's flight recorder.")
def test_a_host_that_waits_for_its_gpu_is_found_to_wait_in_the_collective():
    with Ranks(2, setup=hurry) as on_gpu:
        (report,) = chain(*on_gpu.run(hang, load_slowly, 1, read_a_result))
    assert re.search(r"Rank 0 waits in nccl:all_reduce number \d+.*\n.* in read_a_result\n", report), report
    assert report.endswith(" in load_slowly")


def evaluate():
    """First with collectives of the program's own, in one of which rank 0 nearly always is, and then with none."""
    step(start(0.4))
    with captured_log() as log:
        for _ in range(10):
            time.sleep(0.1 * dist.get_rank())
            dist.barrier()
        time.sleep(0.8)
    return log


def test_a_long_evaluation_is_no_hang(ranks):
    assert ranks.run(evaluate) == [[], []]


def wait_for_file(path):
    wait_until(path.exists)


def hang_until(path):
    engine = start(1000)
    step(engine)
    if dist.get_rank() == 1:
        path.with_name("hangs").touch()
        wait_for_file(path)
    step(engine)
    return engine.global_steps


def test_the_command_gets_the_same_report_and_the_job_goes_on(ranks, tmp_path):
    results = []
    job = threading.Thread(target=lambda: results.extend(ranks.run(hang_until, tmp_path / "go")))
    job.start()
    try:
        wait_for_file(tmp_path / "hangs")
        time.sleep(0.5)
        answer = CliRunner().invoke(main, ["stacks", str(ranks.processes[1].pid)])
    finally:
        (tmp_path / "go").touch()
        job.join()
    assert answer.exit_code == 0, answer.output
    assert re.search(
        r"Rank 0 waits in (backward|the reduce_scatter).*Rank 1 has not arrived.* in wait_for_file", answer.output, re.S
    )
    assert results == [2, 2]


def stop_until_told(seconds):
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_the_rank_that_hosts_the_store_is_reported_when_it_is_stopped(ranks):
    resume = threading.Timer(8, os.kill, (ranks.processes[0].pid, signal.SIGCONT))
    ranks.run(hurry)  # The ranks have started.
    resume.start()
    _, (report,) = ranks.run(hang, stop_until_told, 0, step)
    assert re.search(r"Rank 1 waits in .*Rank 0 has not arrived.* is stopped by a signal", report, re.S), report


def hold_the_gil_everywhere(path):
    start(1000)
    dist.barrier()
    time.sleep(0.2)
    path.touch()
    hold_the_gil(3.5)


@pytest.mark.slow
def test_the_command_reads_the_stacks_itself_when_no_rank_can_answer(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(local_ranks, "_SILENT_SECONDS", 0.5)
    job = threading.Thread(target=ranks.run, args=(hold_the_gil_everywhere, tmp_path / "stuck"))
    job.start()
    wait_for_file(tmp_path / "stuck")
    time.sleep(1)
    output = CliRunner().invoke(main, ["stacks", str(ranks.processes[0].pid)]).output
    job.join()
    assert re.search(r"Ranks 0, 1 are in no collective.*holds the GIL.* in hold_the_gil\n", output, re.S), output


def test_the_command_says_so_when_a_process_is_no_job():
    answer = CliRunner().invoke(main, ["stacks", "--", "-1"])
    assert answer.exit_code == 1 and "no rank on this host that is process -1" in answer.output


def test_a_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(local_ranks, "_folder", lambda: tmp_path)
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="only this user"):
        local_ranks.local_ranks()


def start_with_a_bad_patience():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match='HANG_SECONDS is "soon"'):
        patch.setenv("DSBACKEND_HANG_SECONDS", "soon")
        watchdog.stop_watching()
        dsbackend.init_distributed()


def test_a_bad_number_of_seconds_is_named():
    run_on_ranks(start_with_a_bad_patience)


def test_a_large_jobs_report_stays_short():
    states = [RankState(rank, "a", 1, ["train.py:1 in main"], "the all_gather of x") for rank in range(900)]
    states += [RankState(rank, "b", 1, [f"data.py:{rank} in load"] * 50) for rank in range(900, 1000)]
    lines = format_report(states, 1001).splitlines()
    assert len(lines) < 100
    assert lines[0] == "Ranks 0, 1, 2, 3, 4, 5, 6, 7 and 892 more wait in the all_gather of x, at"
    assert "and 86 more are in yet other places" in lines[-2] and lines[-1].startswith("Rank 1000 does not answer")
