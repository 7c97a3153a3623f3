import os
import shlex
import socket
import sys
import types

import pytest

from dsbackend import environment
from dsbackend.errors import ConfigError
from tests.support.commands import DSBACKEND, run_command
from tests.support.ranks import free_port

PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
SRUN = {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NUM_NODES": 2}
FIRST_TASK = {**SRUN, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4}
MPICH = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}


@pytest.fixture
def discover(monkeypatch):
    def run(variables, port=1234, **options):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        environment.discover(port, **options)
        return " ".join(os.environ[name] for name in PLACE)

    monkeypatch.setattr(environment, "find_spec", lambda name: sys.modules.get(name))
    return run


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"RANK": 2, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "MASTER_ADDR": "a", "MASTER_PORT": 7, **SRUN}, "2 0 4 a 7"),
        ({**SRUN, "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1"}, "5 1 8 gpu07 1234"),
        ({**SRUN, "SLURM_STEP_NODELIST": "r[1-2]n[03,05].ib"}, "5 1 8 r1n03.ib 1234"),
        ({**SRUN, "SLURM_STEP_NODELIST": "a,b[1-2]", "WORLD_SIZE": 8, "MASTER_PORT": " 9\n"}, "5 1 8 a 9"),
        ({**SRUN, "SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_NODES": 1}, "5 1 8 127.0.0.1 1234"),
        ({**SRUN, "RANK": 5, "WORLD_SIZE": 8, "MASTER_ADDR": "a"}, "5 1 8 a 1234"),
        ({**SRUN, "SLURM_PTY_PORT": 1, "MASTER_ADDR": "a"}, "5 1 8 a 1234"),
        ({**FIRST_TASK, "SLURM_PTY_PORT": 1, "MASTER_ADDR": "a"}, "0 0 8 a 1234"),
        ({**OPEN_MPI, **SRUN, "MASTER_ADDR": "a"}, "3 1 4 a 1234"),
        ({**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}, "3 1 4 127.0.0.1 1234"),
        (MPICH, "1 1 2 127.0.0.1 1234"),
        ({**SRUN, "PMI_RANK": 5, "PMI_SIZE": 8, "SLURM_STEP_NODELIST": "a,b"}, "5 1 8 a 1234"),
    ],
)
def test_each_starter_gives_the_place(discover, variables, place):
    assert discover(variables) == place


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"LOCAL_RANK": -1, "RANK": ""},
        {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8},  # A batch script, without srun.
        {**FIRST_TASK, "SLURM_STEP_ID": 4294967290},  # The shell of salloc.
    ],
)
def test_a_plain_python_is_one_rank(discover, variables):
    port = free_port()
    assert discover(variables, port) == f"0 0 1 127.0.0.1 {port}"


@pytest.mark.parametrize(
    ("task", "world_size"),
    [("echo {0} | bash -l", 1), ("bash slurm_script", 1), ("bash job.sh", 8), ("bash -c {0}", 8)],
    ids=["prompt", "batch_script", "script", "command"],
)
def test_a_command_at_an_allocations_prompt_is_told_from_its_first_task(tmp_path, task, world_size):
    show = shlex.join([*DSBACKEND, "exec", "sh", "-c", "echo size ${WORLD_SIZE:-1}"])
    line = f"export SLURM_TASK_PID=$$; {show}; true"
    for name in ("slurm_script", "job.sh"):
        (tmp_path / name).write_text(line)
    command = ["sh", "-c", task.format(shlex.quote(line))]
    _, output = run_command(command, tmp_path, **FIRST_TASK, SLURM_PTY_PORT=1, HOME=tmp_path)
    assert output.splitlines()[-1] == f"size {world_size}"


def test_exec_gives_a_task_the_variables_of_torchrun(tmp_path):
    nodes = {"SLURM_STEP_NODELIST": "n[1-3]", "SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": 1}
    show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR"
    assert run_command([*DSBACKEND, "exec", "sh", "-c", show], tmp_path, **SRUN, **nodes) == (0, "5 1 8 3 n1\n")


def test_one_rank_avoids_a_port_that_is_taken(discover):
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = server.getsockname()[1]
        assert int(discover({}, taken).split()[-1]) not in (0, taken)


def test_mpi4py_gives_the_address_across_machines(discover, monkeypatch):
    world = types.SimpleNamespace(bcast=lambda value, root: "first-host")
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(MPI=types.SimpleNamespace(COMM_WORLD=world)))
    assert discover(OPEN_MPI) == "3 1 4 first-host 1234"


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"RANK": "one"}, {}, "RANK is 'one'"),
        ({"WORLD_SIZE": 2}, {}, "RANK is not set, WORLD_SIZE is 2"),
        ({"RANK": 2, "LOCAL_RANK": 0, "WORLD_SIZE": 2}, {}, "must be below WORLD_SIZE"),
        ({"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2}, {}, "MASTER_ADDR is not set"),
        ({"MASTER_PORT": 70000}, {}, "70000"),
        ({**SRUN, "WORLD_SIZE": 16}, {}, "WORLD_SIZE is 16, but SLURM started 8"),
        ({**SRUN, "RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}, {}, "task 5 of 8"),
        (OPEN_MPI, {}, "mpirun -x MASTER_ADDR"),
        (OPEN_MPI, {"auto_mpi_discovery": False}, "one of 4 MPI ranks, but auto_mpi_discovery is off"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, {}, "MPI_LOCALRANKID is not set"),
    ],
)
def test_an_unclear_place_is_refused_and_nothing_is_changed(discover, variables, options, message):
    with pytest.raises(ConfigError, match=message):
        discover(variables, **options)
    assert os.environ == {name: str(value) for name, value in variables.items()}
