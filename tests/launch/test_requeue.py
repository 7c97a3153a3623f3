"""A job with `preemption_dir` under each way of starting it, and an elastic job whose nodes share this machine."""

import contextlib
import os
import sys
from signal import SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

import psutil
import pytest
from click.testing import CliRunner

from dsbackend.cli.run import run
from tests.launch.launching import HOSTS, PROGRAMS, RUN, ranks_of_attempt, run_on_pretend_hosts, signal_every_process
from tests.support.commands import DSBACKEND, finish, is_running, run_command, started, wait_until
from tests.support.ranks import free_port
from tests.support.resumable_job import JOB, assert_undisturbed, held_rank

slow = pytest.mark.slow
HERE = [*RUN, "--num_gpus", 2, "--max_restarts", 1, JOB, 2]


def assert_saved(folder, step):
    assert (folder / "saved" / "latest").read_text().strip() == f"global_step{step}"


@slow
def test_a_job_that_is_warned_in_every_process_exits_and_goes_on_when_requeued(tmp_path):
    (tmp_path / "hold 4").touch()
    with started(HERE, tmp_path) as launcher:
        for rank in (0, 1):
            held_rank(tmp_path, 4, rank)
        signal_every_process(launcher, SIGUSR1)
        status, output = finish(launcher)
    assert (status, "failed" in output) == (99, False), output
    status, output = run_command(HERE, tmp_path)
    assert status == 0, output
    assert_undisturbed(tmp_path, [(step, 2) for step in (1, 2, 3, 4, 6, 7, 8)])


@slow
def test_torchrun_passes_a_warning_on_and_waits_for_the_save(tmp_path):
    (tmp_path / "hold 2").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    with started([*DSBACKEND, "exec", *torchrun, JOB, 2], tmp_path) as launcher:
        for rank in (0, 1):
            held_rank(tmp_path, 2, rank)
        launcher.send_signal(SIGUSR1)
        status, output = finish(launcher)
    assert status == 1, output
    assert_saved(tmp_path, 3)


@slow
def test_all_tasks_of_srun_exit_with_the_status_when_one_is_signalled(tmp_path):
    (tmp_path / "hold 2").touch()
    slurm = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.1"}
    command, port = [*DSBACKEND, "exec", sys.executable, JOB, 2], free_port()
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(started(command, tmp_path, **slurm, SLURM_PROCID=n, SLURM_LOCALID=n, MASTER_PORT=port))
            for n in (0, 1)
        ]
        os.kill(held_rank(tmp_path, 2, rank=1), SIGTERM)
        (tmp_path / "hold 2").unlink()
        # It is told again and again, also while Python shuts down.
        wait_until(lambda: tasks[1].send_signal(SIGTERM) or tasks[1].poll() is not None)
        results = [finish(task) for task in tasks]
    assert [status for status, _ in results] == [99, 99], results
    assert_saved(tmp_path, 3)


@pytest.fixture
def node():
    flags = ["--no_ssh", "--num_nodes", 2, "--num_gpus", 1, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [*RUN, *flags, "--min_nodes", 1, "--heartbeat_timeout", 8, "--node_rank"]


@slow
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_node_that_is_told_to_leave_costs_the_others_no_step(tmp_path, node, leaver):
    (tmp_path / "hold 2").touch()
    with started([*node, 0, JOB, 2], tmp_path) as first, started([*node, 1, JOB, 2], tmp_path) as second:
        nodes, pids = [first, second], [held_rank(tmp_path, 2, rank) for rank in (0, 1)]
        os.kill(pids[leaver], SIGTERM)
        nodes[leaver].send_signal(SIGTERM)
        (tmp_path / "hold 2").unlink()
        results = [finish(nodes[leaver]), finish(nodes[1 - leaver])]
    assert [status for status, _ in results] == [99, 0], results
    assert_undisturbed(tmp_path, [(1, 2), (2, 2), *((step, 1) for step in range(4, 9))])
    assert not list(tmp_path.glob(".dsbackend-*"))


@slow
def test_a_node_that_does_not_share_the_folder_waits_for_the_first(tmp_path, node):
    first, second = ([*node, rank, "--rendezvous_dir", f"disk {rank}", PROGRAMS, "hold_a_lock"] for rank in (0, 1))
    with started(second, tmp_path) as survivor:
        with started(first, tmp_path):
            ranks_of_attempt(tmp_path, 0, 2)
        assert any("it cannot take over" in line for line in survivor.stdout)
        with started(first, tmp_path) as returned:
            ranks_of_attempt(tmp_path, 1, 2)
            (tmp_path / "enough").touch()
            results = [finish(returned), finish(survivor)]
    assert [status for status, _ in results] == [0, 0], results


@slow
def test_a_leader_that_has_been_succeeded_kills_its_ranks(tmp_path, node):
    with started([*node, 0, PROGRAMS, "hold_a_lock"], tmp_path) as leader:
        [rank] = ranks_of_attempt(tmp_path, 0, 1)
        [folder] = tmp_path.glob(".dsbackend-*")
        (folder / "term-1").touch()
        wait_until(lambda: not is_running(rank["pid"]), deadline=5)
        ranks_of_attempt(tmp_path, 1, 1)  # Nobody renews that term, so it leads again.
        (tmp_path / "enough").touch()
        status, output = finish(leader)
    assert (status, "could not renew its lease" in output) == (0, True), output


ELASTIC = ["--min_nodes", 1, "--heartbeat_timeout", 4]


@slow
def test_over_ssh_an_elastic_job_ends_with_its_ranks_status(tmp_path):
    status, output = run_command([*run_on_pretend_hosts(tmp_path), *ELASTIC, PROGRAMS, "last_rank_exits", 1], tmp_path)
    assert (status, output.count("failed first")) == (1, 1), output


@slow
def test_over_ssh_three_hosts_outlast_a_leader_that_is_killed_and_one_that_leaves(tmp_path):
    command = [*run_on_pretend_hosts(tmp_path), "--min_nodes", 2, "--heartbeat_timeout", 8, PROGRAMS, "hold_a_lock"]
    with (tmp_path / "hosts").open("a") as hosts:
        hosts.write("203.0.113.203 slots=1\n")
    (tmp_path / "ssh").write_text(
        (tmp_path / "ssh").read_text().replace("HOST=", '[ -e "$2 down" ] && exit 255\nHOST=')
    )

    def stop_leader(ranks, number):
        psutil.Process(ranks[0]["pid"]).parent().send_signal(number)

    with started(command, tmp_path) as launcher:
        ranks = ranks_of_attempt(tmp_path, 0, 3)
        (tmp_path / f"{HOSTS[0]} down").touch()
        stop_leader(ranks, SIGKILL)
        stop_leader(ranks_of_attempt(tmp_path, 1, 2), SIGTERM)
        ranks_of_attempt(tmp_path, 2, 2)
        (tmp_path / "enough").touch()
        status, output = finish(launcher)
    assert (status, output.count("takes over"), (tmp_path / "split").exists()) == (0, 2, False), output


@slow
def test_over_ssh_an_elastic_job_saves_when_its_command_is_stopped(tmp_path):
    (tmp_path / "hold 2").touch()
    with started([*run_on_pretend_hosts(tmp_path), "--min_nodes", 1, JOB, 2], tmp_path) as launcher:
        for rank in (0, 1):
            held_rank(tmp_path, 2, rank)
        launcher.send_signal(SIGTERM)
        status, output = finish(launcher)
    assert (status, "failed" in output) == (99, False), output
    assert_saved(tmp_path, 3)


@slow
def test_over_ssh_an_elastic_job_does_not_outlive_a_silent_launcher(tmp_path):
    with started([*run_on_pretend_hosts(tmp_path), *ELASTIC, PROGRAMS, "linger_alone"], tmp_path) as launcher:
        wait_until(lambda: (tmp_path / "pids1.json").exists())
        nodes = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(SIGSTOP)
        wait_until(lambda: not any(is_running(process.pid) for process in nodes), deadline=40)


@slow
def test_an_elastic_job_counts_its_own_failures_as_restarts(tmp_path, node):
    program = ["--max_restarts", 1, PROGRAMS, "last_rank_exits", 7]
    with started([*node, 0, *program], tmp_path) as first, started([*node, 1, *program], tmp_path) as second:
        results = [finish(first), finish(second)]
    assert [status for status, _ in results] == [7, 7], results
    assert results[0][1].count("failed first, with exit status 7") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min_nodes", "2"], "has only 1 host"),
        (["--heartbeat_timeout", "5"], "needs --min_nodes"),
        (["--rendezvous_dir", "shared"], "needs --min_nodes"),
        (["--min_nodes", "1", "--rendezvous_dir", "s3://runs"], "is a URL"),
        (["--elastic_training"], "no --elastic_training"),
        (["--min_elastic_nodes=2"], "no --min_elastic_nodes"),
    ],
)
def test_elastic_flags_that_could_have_no_effect_are_refused(flags, message):
    result = CliRunner().invoke(run, [*flags, "--hostfile", os.devnull, "train.py"])
    assert message in str(result.exception)
