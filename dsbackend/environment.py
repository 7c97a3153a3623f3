"""Works out this process's rank and its job's size from whatever started it, and sets torchrun's variables.

It does not import torch, so that `dsbackend exec` can use it.
"""

import os
import re
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import psutil

from dsbackend.errors import ConfigError

LOOPBACK = "127.0.0.1"
FULL_WORLD_VARIABLE = "DSBACKEND_FULL_WORLD_SIZE"

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's ids for a batch script and for the shell of `salloc` lie above.


class _Starter(NamedTuple):
    """The variables in which a launcher tells each process its rank."""

    name: str
    rank: str
    world_size: str
    local_rank: str
    local_world_size: str | None = None

    def is_present(self) -> bool:
        return all(os.environ.get(variable) for variable in (self.rank, self.world_size, self.local_rank))


def _named_by_prefix(name: str, prefix: str) -> _Starter:
    return _Starter(name, f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE")


_MPI = (
    _named_by_prefix("Open MPI", "OMPI_COMM_WORLD"),
    _named_by_prefix("MVAPICH", "MV2_COMM_WORLD"),
    _Starter("MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Not SLURM_NTASKS: a batch script has that too, and a plain `python` inside one is a single rank.
_SLURM = _Starter("SLURM", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


def discover(port: int, auto_mpi_discovery: bool = True) -> None:
    """Fill in RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in `os.environ`.

    Values that are already there win. The rest come from MPI (unless `auto_mpi_discovery` is false) or from `srun`.
    With neither, this process is the whole job. On an error the environment is left as it was.
    """
    starter = _find_starter(auto_mpi_discovery)
    found = _read_ranks(starter)
    alone = found["WORLD_SIZE"] == 1
    address = os.environ.get("MASTER_ADDR") or (LOOPBACK if alone else _first_rank_address(starter, found))

    if (chosen_port := _integer("MASTER_PORT")) is None:
        chosen_port = _this_or_free_port(port) if alone else port
    if not (0 if alone else 1) <= chosen_port <= 65535:
        raise ConfigError(f"The master port is {chosen_port}. Set MASTER_PORT to a number from 1 to 65535.")

    os.environ.update({name: str(value) for name, value in found.items()})
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(chosen_port))


def rank_variables() -> dict[str, str]:
    """For one of several tasks of srun or mpirun, the variables that torchrun would have set and that are missing.

    Libraries such as Accelerate read only those, and would take each task for a job of its own.
    """
    found: dict[str, int | str] = {}
    with suppress(ConfigError):  # User code may yet set what is missing. If it does not, `discover` raises this.
        if (starter := _find_starter(auto_mpi_discovery=True)) and _integer(starter.world_size) != 1:
            ranks = _read_ranks(starter)
            found.update(ranks)
            if starter is _SLURM or ranks.get("LOCAL_WORLD_SIZE") == ranks["WORLD_SIZE"]:  # MPI starts only once.
                found["MASTER_ADDR"] = _first_rank_address(starter, ranks)
    return {name: str(value) for name, value in found.items() if os.environ.get(name, "") in ("", "-1")}


def local_world_size() -> int | None:
    """The ranks on this node, if whatever started them says so."""
    if (size := _integer("LOCAL_WORLD_SIZE")) is not None:
        return size
    starter = _find_starter(auto_mpi_discovery=True)
    # If the sizes differ, each task has started ranks of its own.
    is_rank = starter and _integer("WORLD_SIZE") in (None, _integer(starter.world_size))
    return _tasks_on_this_node(starter) if starter and is_rank else None


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def slurm_task() -> tuple[int, int]:
    """This process's number among the tasks of `srun`, and how many they are. Outside `srun` it is (0, 1)."""
    if _find_starter(auto_mpi_discovery=True) is not _SLURM:
        return 0, 1
    return _integer(_SLURM.rank) or 0, _integer(_SLURM.world_size) or 1


def refuse_lone_slurm_task() -> None:
    """Called where this process is about to train without the other tasks of `srun`, if there are any."""
    task, num_tasks = slurm_task()
    if num_tasks > 1:
        raise ConfigError(
            f"This is task {task} of {num_tasks} that srun started, and it would train without the others. Make each "
            "task a rank (srun dsbackend exec python SCRIPT, with RANK and WORLD_SIZE unset), or give each node one "
            "launcher (dsbackend run --no_ssh --num_nodes N --node_rank $SLURM_NODEID --master_addr HOST). "
            f"If the tasks are separate jobs, unset {_SLURM.world_size} in each."
        )


def _find_starter(auto_mpi_discovery: bool) -> _Starter | None:
    # MPI comes first: inside an allocation mpirun starts its daemons with srun, so SLURM's variables describe those.
    mpi = next((starter for starter in _MPI if starter.is_present()), None)
    if mpi:
        return mpi if auto_mpi_discovery else None
    return _SLURM if _SLURM.is_present() and not _is_run_once_in_allocation() else None


def _is_run_once_in_allocation() -> bool:
    """Whether this command was typed at a prompt of `srun --pty` or `salloc`, or stands in a batch script.

    Variables do not tell: such a shell has a task's, and the tasks and batch jobs that it starts inherit its own.
    """
    if _integer(_SLURM.rank):
        return False
    step = os.environ.get("SLURM_STEP_ID", "")
    if step.isdigit() and int(step) >= _FIRST_SPECIAL_STEP:
        return True
    if task_pid := _integer("SLURM_TASK_PID"):
        with suppress(psutil.Error):
            for process in (psutil.Process(), *psutil.Process().parents()):
                if _is_prompt_or_batch_script(process.cmdline()):
                    return True
                if process.pid == task_pid:
                    break
    return False


def _is_prompt_or_batch_script(command: list[str]) -> bool:
    names = [os.path.basename(word).lstrip("-") for word in command]  # A login shell's name starts with a dash.
    if not names or names[0] not in _SHELLS:
        return False
    return "slurm_script" in names or all(word.startswith("-") for word in command[1:])


def _tasks_on_this_node(starter: _Starter) -> int | None:
    if starter.local_world_size:
        return _integer(starter.local_world_size)
    # "4(x2),1" means four tasks on each of two nodes, and one on the third.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return dict(enumerate(counts)).get(_integer("SLURM_NODEID") or 0)


def _read_ranks(starter: _Starter | None) -> dict[str, int]:
    rank, world_size, local_rank = _integer("RANK"), _integer("WORLD_SIZE"), _integer("LOCAL_RANK")
    if local_rank == -1:  # Hugging Face's way to say "not launched".
        local_rank = None
    local_size = _integer("LOCAL_WORLD_SIZE")

    if starter and None in (rank, world_size, local_rank):
        started = _integer(starter.world_size)
        if world_size not in (None, started) and rank is None:
            raise ConfigError(
                f"WORLD_SIZE is {world_size}, but {starter.name} started {started} ranks ({starter.world_size}). "
                "Unset WORLD_SIZE, or start as many ranks as it says."
            )
        rank = _integer(starter.rank) if rank is None else rank
        world_size = started if world_size is None else world_size
        local_rank = _integer(starter.local_rank) if local_rank is None else local_rank
        local_size = local_world_size()

    if world_size is None and not rank:
        _refuse_unread_mpi_job()
        world_size = 1
    if world_size == 1:
        refuse_lone_slurm_task()
        rank, local_rank, local_size = rank or 0, local_rank or 0, 1

    if rank is None or world_size is None or local_rank is None:
        values = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank}
        seen = ", ".join(f"{name} is {'not set' if value is None else value}" for name, value in values.items())
        raise ConfigError(
            f"This process's place in the job is incomplete: {seen}. Set all three, or unset them and start the job "
            "with `dsbackend run`, torchrun, srun or mpirun."
        )
    if not 0 <= rank < world_size or local_rank < 0:
        raise ConfigError(
            f"RANK is {rank}, LOCAL_RANK is {local_rank} and WORLD_SIZE is {world_size}. "
            "Ranks count from 0, and RANK must be below WORLD_SIZE."
        )
    ranks = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank}
    return ranks if local_size is None else {**ranks, "LOCAL_WORLD_SIZE": local_size}


def _refuse_unread_mpi_job() -> None:
    """Each of an MPI job's processes would otherwise train alone, with no sign that anything is wrong."""
    for starter in _MPI:
        if (size := _integer(starter.world_size) or 1) > 1:
            cause = "auto_mpi_discovery is off" if starter.is_present() else f"{starter.local_rank} is not set"
            raise ConfigError(
                f"{starter.world_size} says that this is one of {size} MPI ranks, but {cause}. "
                "Set RANK, LOCAL_RANK and WORLD_SIZE in each process."
            )


def _first_rank_address(starter: _Starter | None, ranks: dict[str, int]) -> str:
    if ranks.get("LOCAL_WORLD_SIZE") == ranks["WORLD_SIZE"]:
        return LOOPBACK
    if starter is _SLURM and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return LOOPBACK if _integer("SLURM_STEP_NUM_NODES") == 1 else _first_slurm_host(nodes)
    if starter in _MPI and find_spec("mpi4py"):
        from mpi4py import MPI

        return MPI.COMM_WORLD.bcast(socket.gethostname(), root=0)
    hint = " (with Open MPI: mpirun -x MASTER_ADDR=...), or install mpi4py" if starter in _MPI else ""
    raise ConfigError(
        f"The job has {ranks['WORLD_SIZE']} ranks, but MASTER_ADDR is not set. "
        f"Set it to the address of rank 0's machine in every process{hint}."
    )


def _first_slurm_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _this_or_free_port(port: int) -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except (OSError, OverflowError):
            probe.bind(("", 0))
        return probe.getsockname()[1]


def _integer(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    try:
        return int(text)
    except ValueError:
        raise ConfigError(f"The environment variable {variable} is {text!r}. It must be a whole number.") from None


def full_world_size() -> int | None:
    """Under `dsbackend run --min_nodes`, the ranks that the job has when no host is missing."""
    return int(os.environ.get(FULL_WORLD_VARIABLE, 0)) or None


def address_towards(peer: str) -> str:
    """This machine's address on the route to `peer`. Raises `OSError` if there is none."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It only looks the route up, and sends nothing.
        return str(probe.getsockname()[0])
