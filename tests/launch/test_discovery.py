import os
import socket
import sys
import types

import pytest

from dsbackend.comm import environment
from dsbackend.errors import ConfigError
from tests.support.ranks import free_port

PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
SRUN = {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NUM_NODES": 2}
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
        {**SRUN, "SLURM_PTY_PORT": 1},
    ],
)
def test_a_plain_python_is_one_rank(discover, variables):
    port = free_port()
    assert discover(variables, port) == f"0 0 1 127.0.0.1 {port}"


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
        (OPEN_MPI, {}, "mpirun -x MASTER_ADDR"),
        (OPEN_MPI, {"auto_mpi_discovery": False}, "one of 4 MPI ranks, but auto_mpi_discovery is off"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, {}, "MPI_LOCALRANKID is not set"),
    ],
)
def test_an_unclear_place_is_refused_and_nothing_is_changed(discover, variables, options, message):
    with pytest.raises(ConfigError, match=message):
        discover(variables, **options)
    assert os.environ == {name: str(value) for name, value in variables.items()}
