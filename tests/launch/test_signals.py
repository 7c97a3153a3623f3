"""A job survives its terminal, and has time to save when a scheduler warns it."""

import shlex
import sys
import time
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import psutil
import pytest

from tests.launch.launching import PROGRAMS, RUN, left_by, run_on_pretend_hosts, signal_every_process
from tests.support.commands import DSBACKEND, finish, is_running, run_command, started, wait_until
from tests.support.ranks import free_port

HERE = [*RUN, "--num_gpus", 2]


def wait_for_ranks(folder, count=2):
    wait_until(lambda: len(list(folder.glob("pids*.json"))) == count)


def test_a_job_under_nohup_survives_its_terminal(tmp_path):
    with started(["nohup", *HERE, PROGRAMS, "save_when_warned"], tmp_path) as launcher:
        wait_for_ranks(tmp_path)
        signal_every_process(launcher, SIGHUP)
        (tmp_path / "enough").touch()
        status, output = finish(launcher)
    assert status == 0, output
    assert left_by(tmp_path, "rank", 2) == [{"caught": [], "child_lives": True}] * 2


def test_exec_under_nohup_keeps_torchrun_from_catching_sighup(tmp_path):
    _, output = run_command(["nohup", *DSBACKEND, "exec", "printenv", "PET_SIGNALS_TO_HANDLE"], tmp_path)
    assert output == "SIGTERM,SIGINT,SIGQUIT,SIGUSR1\n"


@pytest.mark.parametrize(("number", "own_status", "expected"), [(SIGTERM, 0, 143), (SIGUSR1, 0, 0), (SIGUSR2, 99, 99)])
def test_a_signal_to_the_launcher_reaches_the_script_alone(tmp_path, number, own_status, expected):
    restarts = int(number == SIGTERM)
    with started([*HERE, "--max_restarts", restarts, PROGRAMS, "save_when_warned", own_status], tmp_path) as launcher:
        wait_for_ranks(tmp_path)
        launcher.send_signal(number)
        status, output = finish(launcher)
    assert status == expected, output
    assert left_by(tmp_path, "rank", 2) == [{"caught": [number], "child_lives": True}] * 2


@pytest.mark.parametrize(
    ("number", "start_methods"),
    [
        (SIGTERM, ["fork"]),
        pytest.param(SIGTERM, ["spawn", "forkserver"], marks=pytest.mark.slow),
        pytest.param(SIGUSR1, ["forkserver", "spawn"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_every_process_is_caught_once_and_spares_the_loaders_workers(tmp_path, number, start_methods):
    with started([*RUN, PROGRAMS, "save_when_warned", 0, *start_methods], tmp_path) as launcher:
        wait_for_ranks(tmp_path, 1)
        processes = psutil.Process(launcher.pid).children(recursive=True)
        signal_every_process(launcher, number)
        status, output = finish(launcher, deadline=60)
    assert (status, "resource_tracker" in output) == (143 if number == SIGTERM else 0, False), output
    assert left_by(tmp_path, "rank", 1)[0]["caught"] == [number]
    wait_until(lambda: not any(is_running(process.pid) for process in processes), deadline=10)


@pytest.mark.parametrize(("number", "expected"), [(SIGTERM, 143), (SIGUSR1, 0)])
def test_a_signal_reaches_the_python_inside_a_shell_script(tmp_path, number, expected):
    line = shlex.join([sys.executable, str(PROGRAMS), "save_when_warned"])
    with started([*HERE, "--no_python", "--no_local_rank", "sh", "-c", f"{line}; touch next"], tmp_path) as launcher:
        wait_for_ranks(tmp_path)
        launcher.send_signal(number)
        status, output = finish(launcher)
    assert (status, (tmp_path / "next").exists()) == (expected, number != SIGTERM), output
    assert left_by(tmp_path, "rank", 2) == [{"caught": [number], "child_lives": True}] * 2


@pytest.mark.parametrize(("number", "flags"), [(SIGTERM, ["--shutdown_timeout", 1]), (SIGINT, [])])
def test_ranks_that_do_not_end_are_killed_at_the_timeout_or_the_second_interrupt(tmp_path, number, flags):
    with started([*HERE, *flags, PROGRAMS, "ignore_signals"], tmp_path) as launcher:
        wait_for_ranks(tmp_path)
        launcher.send_signal(number)
        if number == SIGINT:
            time.sleep(2)
            assert launcher.poll() is None
            launcher.send_signal(number)
        status, output = finish(launcher, deadline=20)
    assert (status, "have not ended in time: 0, 1" in output) == (128 + number, True), output
    wait_until(lambda: not any(is_running(pid) for pids in left_by(tmp_path, "pids", 2) for pid in pids), deadline=5)


def test_signals_reach_the_ranks_over_ssh(tmp_path):
    with started(["nohup", *run_on_pretend_hosts(tmp_path), PROGRAMS, "save_when_warned"], tmp_path) as launcher:
        wait_for_ranks(tmp_path)
        signal_every_process(launcher, SIGHUP)
        launcher.send_signal(SIGTERM)
        status, output = finish(launcher)
    assert (status, "failed" in output) == (143, False), output
    assert left_by(tmp_path, "rank", 2) == [{"caught": [SIGTERM], "child_lives": True}] * 2


@pytest.mark.slow
def test_a_node_that_is_stopped_stops_the_others_without_a_restart(tmp_path):
    flags = ["--no_ssh", "--num_nodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    node = [*RUN, *flags, "--max_restarts", 1, "--node_rank"]
    with (
        started([*node, 0, "--num_gpus", 2, PROGRAMS, "save_when_warned"], tmp_path) as first,
        started([*node, 1, "--num_gpus", 1, PROGRAMS, "save_when_warned"], tmp_path) as second,
    ):
        wait_for_ranks(tmp_path, 3)
        second.send_signal(SIGTERM)
        assert [finish(first), finish(second)] == [(143, "")] * 2
    assert [seen["caught"] for seen in left_by(tmp_path, "rank", 3)] == [[SIGTERM]] * 3
