"""`dsbackend run` with real processes, on this machine."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch

from dsbackend.redirect import compat_folder
from tests.launch.launching import PROGRAMS, RUN, left_by
from tests.support.commands import DSBACKEND, finish, is_running, run_command, started, wait_until
from tests.support.ranks import free_port

AWKWARD = ["two words", "", "$HOME $$ ${local_rank}", "'; touch x #", "--", "--help", "--num_gpus=9", "é\n"]


def test_ranks_get_their_place_their_arguments_and_the_redirect(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("FROM_FILE=a b\nFROM_SHELL=file\nNCCL_LAUNCH_ORDER_IMPLICIT=0\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os; os.environ['SITE_RAN_IN'] = str(os.environ.get('RANK'))"
    )
    port = free_port()
    flags = ["--num_gpu", 2, f"--master-port={port}", "--enable_each_rank_log", "logs"]
    command = [*DSBACKEND, "exec", "deepspeed", *flags, PROGRAMS, "describe", *AWKWARD]
    status, output = run_command(command, tmp_path, FROM_SHELL="shell", PYTHONPATH=tmp_path / "site")

    assert status == 0, output
    for rank, seen in enumerate(left_by(tmp_path, "rank", 2)):
        assert seen["argv"] == [f"--local_rank={rank}", "describe", *AWKWARD]
        assert compat_folder() in Path(seen["deepspeed"]).parents
        expected = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": 2,
            "LOCAL_SIZE": 2,
            "CROSS_RANK": 0,
            "CROSS_SIZE": 1,
            "LOCAL_WORLD_SIZE": 2,
            "NCCL_LAUNCH_ORDER_IMPLICIT": 0,
        }
        expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "FROM_FILE": "a b", "FROM_SHELL": "shell"}
        expected |= {"SITE_RAN_IN": rank, "PYTHONPATH": f"{compat_folder()}:{tmp_path / 'site'}"}
        assert {name: seen["env"][name] for name in expected} == {name: str(value) for name, value in expected.items()}
        (log,) = tmp_path.glob(f"logs/*_rank{rank}.log")
        assert log.read_text() == f"hello from rank {rank}\n"


def test_a_module_on_a_chosen_slot_and_core(tmp_path):
    core = max(os.sched_getaffinity(0))
    (tmp_path / "hosts").write_text("localhost slots=4")
    flags = ["-H", "hosts", "-i", "localhost:3", "--module", "--no_local_rank", "--bind_core_list", core]
    command = [*RUN, *flags, PROGRAMS.stem, "describe"]
    variables = {"PYTHONPATH": PROGRAMS.parent, "CUDA_VISIBLE_DEVICES": None, "DS_ACCELERATOR": None}
    status, output = run_command(command, tmp_path, **variables)

    assert status == 0, output
    (seen,) = left_by(tmp_path, "rank", 1)
    assert (seen["argv"], seen["cores"], seen["env"]["CUDA_VISIBLE_DEVICES"]) == (["describe"], [core], "3")


@pytest.mark.parametrize(
    ("how", "expected_status", "verdict"),
    [
        ("raises", 1, "Rank 2 failed first:\nTraceback"),
        ("exits", 7, "Rank 2 failed first, with exit status 7"),
        ("killed", 137, "Rank 2 was ended by signal 9"),
    ],
)
def test_the_first_failure_is_the_one_reported(tmp_path, how, expected_status, verdict):
    command = [
        *RUN,
        "--num_gpus",
        3,
        "--no_python",
        "--no_local_rank",
        sys.executable,
        PROGRAMS,
        "last_rank_fails",
        how,
    ]
    status, output = run_command(command, tmp_path)

    assert status == expected_status, output
    before, found, after = output.partition(verdict)
    assert found, output
    if how == "raises":
        assert before.index("ValueError: the real cause") < before.index("ConnectionError: an echo")
        assert after.endswith("ValueError: the real cause\n")


@pytest.mark.parametrize(("stop", "program"), [(signal.SIGINT, "linger"), (signal.SIGKILL, "linger_alone")])
def test_no_process_outlives_the_launcher(tmp_path, stop, program):
    with started([*RUN, "--num_gpus", 2, "--save_pid", PROGRAMS, program], tmp_path, TMPDIR=tmp_path) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("pids*.json"))) == 2)
        pid_file = Path(f"/tmp/{launcher.pid}.deepspeed")
        assert pid_file.read_text() == str(launcher.pid)
        launcher.send_signal(stop)
        status, output = finish(launcher, deadline=30)

    if stop == signal.SIGKILL:
        pid_file.unlink()
    else:
        assert (status, pid_file.exists()) == (130, False), output
    pids = [pid for pids in left_by(tmp_path, "pids", 2) for pid in pids]
    wait_until(lambda: not any(map(is_running, pids)), deadline=5)


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        status, output = run_command([*RUN, "--master_port", port, PROGRAMS, "describe"], tmp_path)
    assert status == 1
    assert f"Cannot listen on 127.0.0.1:{port}" in output
    assert "Traceback" not in output


def test_jobs_that_start_together_do_not_share_a_port(tmp_path):
    with started(
        [*RUN, "--no_python", "--no_local_rank", "sh", "-c", "echo $MASTER_PORT; exec sleep 60"], tmp_path
    ) as first:
        port = first.stdout.readline().strip()
        status, output = run_command([*RUN, "--master_port", port, PROGRAMS, "describe"], tmp_path)
        assert (status, f"Cannot listen on 127.0.0.1:{port}" in output) == (1, True)
        assert run_command([*RUN, PROGRAMS, "describe"], tmp_path)[0] == 0
    assert left_by(tmp_path, "rank", 1)[0]["env"]["MASTER_PORT"] != port


def test_a_script_chooses_where_its_ranks_meet_and_joins_anew(tmp_path):
    flags = ["--num_gpus", 2, "--master_port", free_port()]
    status, output = run_command([*RUN, *flags, PROGRAMS, "meet_elsewhere", free_port()], tmp_path)
    assert status == 0, output
    assert left_by(tmp_path, "rank", 2) == [[3, 3, 3, 3]] * 2


def test_nodes_started_by_hand_restart_together(tmp_path):
    flags = [
        "--no_ssh",
        "--num_nodes",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
        "--max_restarts",
        1,
    ]
    with (
        started([*RUN, *flags, "--node_rank", 0, PROGRAMS, "sum_ranks"], tmp_path) as first,
        started([*RUN, *flags, "--node_rank", 1, PROGRAMS, "sum_ranks"], tmp_path) as second,
    ):
        for status, output in [finish(first), finish(second)]:
            assert status == 0, output
            assert "Rank 1 (on node 1) failed first" in output
    seen = left_by(tmp_path, "rank", 2)
    assert [(rank["total"], rank["attempt"], rank["env"]["CROSS_RANK"]) for rank in seen] == [(3, 1, "0"), (3, 1, "1")]


def test_a_killed_job_restarts_and_ends_on_the_weights_of_plain_torch(tmp_path):
    status, output = run_command([*RUN, "--num_gpus", 2, "--max_restarts", 1, PROGRAMS, "train_and_resume"], tmp_path)
    assert status == 0, output

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.tensor([[step + 1.0] * 4, [step + 2.0] * 4])).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    for seen in left_by(tmp_path, "rank", 2):
        assert seen["first_step"] == 3
        torch.testing.assert_close(torch.tensor(seen["weight"]), model.weight.detach())
