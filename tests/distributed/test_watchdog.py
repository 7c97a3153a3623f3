"""The report on a hang, from real ranks that are held up in several ways and then go on.

A late rank reads from a pipe, which is written to once the report is in. So no test depends on the machine's speed.
"""

import ctypes
import json
import logging
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import dsbackend
from dsbackend.cli import main
from dsbackend.distributed import flight_recorder, hang_board, local_ranks, watchdog
from dsbackend.distributed.hang_report import describe_rank, format_report
from dsbackend.distributed.watchdog import Position, Stall
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from tests.support.commands import wait_until
from tests.support.logs import captured_log
from tests.support.ranks import GPU, SHARED_CARD_BACKEND, Ranks, run_on_ranks

NEVER = 1000  # Seconds.


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, device="cpu") as started:
        yield started


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def start(patience=NEVER, silent_seconds=NEVER, answer_seconds=NEVER, store_seconds=NEVER):
    """A busy machine must not pass for a silent rank or store, so a test shortens only the limit that it needs."""
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
    engine = dsbackend.initialize(model=torch.nn.Linear(2, 2), config=config)[0]
    step(engine)
    watchdog.stop_watching()
    watchdog._TICK_SECONDS, watchdog._IDLE_SECONDS, watchdog._ANSWER_SECONDS = 0.02, 0.1, answer_seconds
    local_ranks._SILENT_SECONDS, hang_board._CALL_SECONDS = silent_seconds, store_seconds
    dist.barrier()
    os.environ["DSBACKEND_HANG_SECONDS"] = str(patience)
    watchdog.watch_for_hangs()
    return engine


def step(engine):
    engine.backward(engine(torch.ones(1, 2, device=engine.device)).sum())
    engine.step()


def wait_until_registered():
    wait_until(lambda: any(rank.pid == os.getpid() for rank in local_ranks.local_ranks()))


def load_slowly(descriptor):
    os.read(descriptor, 1)


def hold_the_gil(descriptor):
    wait_until_registered()
    assert ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1) == 1  # No signal may interrupt it.


def be_stopped(descriptor):
    wait_until_registered()
    os.kill(os.getpid(), signal.SIGSTOP)


def barrier(engine):
    dist.barrier()


def wait_elsewhere(engine):
    """As a GPU's host does, which has queued a collective and later waits for the device."""
    dist.all_reduce(torch.ones(1), async_op=True).wait()


def read_a_result(engine):
    total = torch.ones(1, device=engine.device)
    dist.all_reduce(total, async_op=True).wait()
    total.item()


def hang(pipe, pause, late_rank, meet, **limits):
    descriptor = os.open(pipe, os.O_RDWR)
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    release = logging.Handler(logging.ERROR)
    release.emit = lambda record: (os.write(descriptor, b"."), os.kill(pids[late_rank], signal.SIGCONT))
    engine = start(0.3, **limits)
    with captured_log() as log:
        logger.addHandler(release)
        if dist.get_rank() == late_rank:
            pause(descriptor)
        meet(engine)
        watchdog.stop_watching()
        logger.removeHandler(release)
    os.close(descriptor)
    return log


@pytest.mark.parametrize(
    ("late_rank", "meet", "collective"),
    [
        (1, step, "(backward|the reduce_scatter)"),
        (0, barrier, r"torch.distributed.barrier \(gloo:barrier number \d+"),
        (0, wait_elsewhere, r"gloo:all_reduce number \d+"),
    ],
)
def test_one_report_says_who_waits_and_where_the_other_rank_is(ranks, pipe, late_rank, meet, collective):
    (report,) = chain(*ranks.run(hang, pipe, load_slowly, late_rank, meet))
    assert re.search(rf"Rank {1 - late_rank} waits in {collective}.*\n.*py:\d+ in {meet.__name__}\n", report), report
    assert f"Rank {late_rank} has not arrived. It is process {ranks.processes[late_rank].pid}" in report
    assert report.endswith(" in load_slowly") and "holds the GIL" not in report


def test_a_neighbour_answers_for_a_rank_that_holds_the_gil(ranks, pipe):
    (report,) = chain(*ranks.run(hang, pipe, hold_the_gil, 0, barrier, silent_seconds=0.5))
    assert re.search(r"Rank 1 waits in .*Rank 0 has not arrived.* holds the GIL.* in hold_the_gil$", report, re.S), (
        report
    )


@pytest.mark.slow
def test_the_rank_that_hosts_the_store_is_reported_when_it_is_stopped(ranks, pipe):
    _, (report,) = ranks.run(hang, pipe, be_stopped, 0, step, silent_seconds=1, store_seconds=1)
    assert re.search(r"Rank 1 waits in .*Rank 0 has not arrived.* is stopped by a signal.*store", report, re.S), report


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda" or SHARED_CARD_BACKEND == "gloo", reason="It needs NCCL's flight recorder.")
def test_a_host_that_waits_for_its_gpu_is_found_to_wait_in_the_collective(pipe):
    with Ranks(2) as on_gpu:
        (report,) = chain(*on_gpu.run(hang, pipe, load_slowly, 1, read_a_result))
    assert re.search(r"Rank 0 waits in nccl:all_reduce number \d+.*\n.* in read_a_result\n", report), report
    assert report.endswith(" in load_slowly")


def hang_without_a_folder(pipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local_ranks, "_folder", lambda: pipe / "folder")
        return hang(pipe, load_slowly, 1, barrier)


def test_a_hang_is_reported_where_tmp_cannot_be_written(ranks, pipe):
    (report,), _ = ranks.run(hang_without_a_folder, pipe)
    assert report.endswith(" in load_slowly")


def hang_after_a_lost_request(pipe):
    watchdog.stop_watching()
    dist.barrier()
    hang_board.Board().request("automatic, of a rank that has died")
    return hang(pipe, load_slowly, 1, barrier, answer_seconds=0.5)


@pytest.mark.slow
def test_the_request_of_a_lost_rank_expires(ranks, pipe):
    (report,), _ = ranks.run(hang_after_a_lost_request, pipe)
    assert "Rank 0 waits in torch.distributed.barrier" in report


def evaluate_without_a_recorder():
    start()
    positions = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flight_recorder, "statuses", list)
        for _ in range(2):
            dist.barrier()
            positions += [watchdog._running.position(), watchdog._running.position()]
    return positions


def test_the_programs_own_collectives_are_progress_and_a_pause_between_them_is_no_wait(ranks):
    for positions in ranks.run(evaluate_without_a_recorder):
        assert positions[0] == positions[1] != positions[2]
        assert not any(position.is_waiting for position in positions)


def times_of_reports(pauses):
    """For each pause in a collective, the seconds into it at which it is reported."""
    stall, now, times = Stall(patience=120, timeout=600), 0, []
    for number, pause in enumerate(pauses):
        times.append([])
        for seconds in range(pause):
            stall.see(Position("a barrier", (number,), []), now := now + 1)
            if stall.is_due(now):
                stall.is_reported = True
                times[-1].append(seconds)
    return times


def stop_during_a_slow_call():
    start(store_seconds=0)
    board, answers = watchdog._running._board, []
    with pytest.raises(ConnectionError):
        board._call(lambda _store: answers.append(time.sleep(0.3)))
    watchdog.stop_watching()
    return len(answers)


def test_the_exit_waits_for_a_slow_call_to_the_store_whose_return_would_abort_it(ranks):
    assert ranks.run(stop_during_a_slow_call) == [1, 1]


def test_a_healthy_pause_is_reported_once_however_often_it_recurs():
    assert times_of_reports([100, 100, 130, 130, 250]) == [[], [], [120], [], []]
    assert times_of_reports([500, 500, 520, 600]) == [[120], [], [], [550]]


def entry(name, number, state, group=0):
    counts = {"is_p2p": True, "p2p_seq_id": number, "pg_id": group, "process_group": [str(group), ""]}
    return {"profiling_name": f"nccl:{name}", "state": state, "retired": state == "completed", **counts}


def test_the_entries_of_a_batch_that_nccl_has_finished_are_no_wait(monkeypatch):
    entries = [entry("send 0->1", 1, "scheduled"), entry("coalesced", 1, "completed")]
    monkeypatch.setattr(
        torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda *_: json.dumps({"entries": entries}), raising=False
    )
    assert flight_recorder.oldest_unfinished() == ""
    entries += [entry("recv 0<-1", 2, "scheduled"), entry("coalesced", 2, "started"), entry("send", 9, "completed", 1)]
    assert flight_recorder.oldest_unfinished() == "nccl:recv 0<-1 number 2 of process group 0"


@pytest.mark.parametrize("given", [{}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}])
def test_the_recorder_is_turned_on_unless_the_user_has_chosen(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    flight_recorder.turn_on()
    assert list(os.environ.values()) == ["0" if given else "2000"]


def pause_until_told(pipe, pause, late_ranks):
    engine = start()
    wait_until_registered()
    if dist.get_rank() in late_ranks:
        with pipe.open("r+b", buffering=0) as file:
            pause(file.fileno())
    step(engine)
    return engine.global_steps


@contextmanager
def paused(ranks, pipe, pause, late_ranks):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(ranks.run, pause_until_told, pipe, pause, late_ranks)
        with pipe.open("wb", buffering=0) as file:  # This returns once a rank has opened it.
            try:
                yield
            finally:
                file.write(b"..")
                assert job.result() == [2, 2]


def ask_until(ranks, pattern):
    deadline = time.monotonic() + 30
    while not re.search(pattern, output := ask(ranks.processes[1].pid).output, re.S):
        assert time.monotonic() < deadline, output


def ask(pid):
    return CliRunner().invoke(main, ["stacks", "--", str(pid)])


def test_the_command_gets_the_same_report_and_the_job_goes_on(ranks, pipe):
    with paused(ranks, pipe, load_slowly, [1]):
        ask_until(ranks, r"Rank 0 waits in (backward|the reduce_scatter).*Rank 1 has not arrived.* in load_slowly")


@pytest.mark.slow
def test_the_command_reads_the_stacks_itself_when_no_rank_can_answer(ranks, pipe, monkeypatch):
    monkeypatch.setattr(local_ranks, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(watchdog, "_ANSWER_SECONDS", 0.1)
    with paused(ranks, pipe, hold_the_gil, [0, 1]):
        ask_until(ranks, r"Ranks 0, 1 are in no collective.*holds the GIL.* in hold_the_gil\n")


def register_across_a_cleaning(folder):
    folder /= str(dist.get_rank())
    with pytest.MonkeyPatch.context() as patch:
        watchdog.stop_watching()
        patch.setattr(local_ranks, "_folder", lambda: folder)
        own = local_ranks.Registration("job", 0, 1, 0)
        shutil.rmtree(folder)
        own.beat()
        found = [rank.pid for rank in local_ranks.local_ranks()]
        own.close()
    return found == [os.getpid()] and not any(folder.iterdir())


def test_a_rank_is_found_again_after_tmp_has_been_cleaned(ranks, tmp_path):
    assert ranks.run(register_across_a_cleaning, tmp_path) == [True, True]


def test_the_command_says_so_when_a_process_is_no_job():
    answer = ask(-1)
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
    states = [describe_rank(rank, 1, ["train.py:1 in main"], "the all_gather of x") for rank in range(900)]
    states += [describe_rank(rank, 1, [f"data.py:{rank} in load"] * 50) for rank in range(900, 1000)]
    lines = format_report(states, range(1001)).splitlines()
    assert len(lines) < 100
    assert lines[0] == "Ranks 0, 1, 2, 3, 4, 5, 6, 7 and 892 more wait in the all_gather of x, at"
    assert "and 86 more are in yet other places" in lines[-2] and lines[-1].startswith("Rank 1000 does not answer")
