"""`dsbackend run` with a pretend ssh. test_two_hosts.py has the real one."""

from tests.launch.launching import HOSTS, PROGRAMS, left_by, run_on_pretend_hosts
from tests.support.commands import run_command


def test_a_job_for_one_other_host_runs_there_on_the_granted_device(tmp_path):
    command = [*run_on_pretend_hosts(tmp_path), "--include", HOSTS[1], PROGRAMS, "describe"]
    variables = {"CUDA_VISIBLE_DEVICES": 3, "DS_ACCELERATOR": None, "NCCL_LAUNCH_ORDER_IMPLICIT": None}
    status, output = run_command(command, tmp_path, **variables)
    assert status == 0, output
    seen = left_by(tmp_path, "rank", 1)[0]["env"]
    assert (seen["HOST"], seen["CUDA_VISIBLE_DEVICES"], seen["NCCL_LAUNCH_ORDER_IMPLICIT"]) == (HOSTS[1], "3", "1")


def test_a_ranks_status_of_255_is_not_blamed_on_ssh(tmp_path):
    command = [*run_on_pretend_hosts(tmp_path), "--num_nodes", 1, PROGRAMS, "last_rank_exits", -1]
    status, output = run_command(command, tmp_path)
    assert (status, "ssh could not" in output) == (255, False), output
    assert f"{HOSTS[0]} (255)" in output


def test_sshs_own_failure_is_named(tmp_path):
    command = [*run_on_pretend_hosts(tmp_path), PROGRAMS, "describe"]
    (tmp_path / "ssh").write_text("#!/bin/sh\nexit 255\n")
    status, output = run_command(command, tmp_path)
    assert (status, "ssh could not reach 203.0.113." in output) == (255, True), output
