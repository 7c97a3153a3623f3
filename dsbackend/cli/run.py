"""`dsbackend run`: DeepSpeed's launcher flags, turned into a `Job`."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from dsbackend.environment import refuse_lone_slurm_task, slurm_task
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.launch import devices, resources, variables
from dsbackend.launch.job import DEFAULT_HEARTBEAT_TIMEOUT, DEFAULT_SHUTDOWN_TIMEOUT, Job
from dsbackend.launch.node import run_node
from dsbackend.launch.resources import Node
from dsbackend.launch.signals import Signals
from dsbackend.launch.ssh import Ssh, run_over_ssh
from dsbackend.log import logger
from dsbackend.nccl import LAUNCH_ORDER_VARIABLE

DEFAULT_HOSTFILE = "/job/hostfile"
_OLD_ELASTIC_FLAGS = ("elastic_training", "min_elastic_nodes", "max_elastic_nodes")
_PORT = click.IntRange(1, 65535)
_LOG_LEVELS = click.Choice(["debug", "info", "warning", "error", "critical"])


def _full_flag(typed: str) -> str:
    """As in DeepSpeed, any unambiguous start of a flag will do (`--num_gpu`). A dash may stand for an underscore."""
    typed = typed.replace("-", "_")
    if typed in _OLD_ELASTIC_FLAGS:
        raise UnsupportedError(
            f"dsbackend has no --{typed}, which DeepSpeed has removed too. With --min_nodes N a job goes on while at "
            "least N of its hosts are there."
        )
    flags = [flag[2:] for option in run.params for flag in option.opts if flag.startswith(f"--{typed}")]
    return flags[0] if len(flags) == 1 and len(typed) > 1 else typed


def _count(context: click.Context, option: click.Parameter, number: int | None) -> int | None:
    return number if number and number > 0 else None  # DeepSpeed reads 0 and -1 as "not given".


@click.command(context_settings={"allow_interspersed_args": False, "token_normalize_func": _full_flag})
@click.option("-H", "--hostfile", default=DEFAULT_HOSTFILE, show_default=True, help="Lines of 'HOST slots=N'.")
@click.option("-i", "--include", default="", help="Use only these, such as host1@host2:0,2.")
@click.option("-e", "--exclude", default="", help="Use all but these.")
@click.option("--num_nodes", type=int, callback=_count, help="Use the first N hosts.")
@click.option("--num_gpus", "--num_accelerators", type=int, callback=_count, help="Ranks on each host, on CPU too.")
@click.option("--master_addr", default="", help="The first host's address.  [default: asked of that host]")
@click.option("--master_port", type=_PORT, help="[default: 29500; on one machine, a free port if that is taken]")
@click.option("--max_restarts", type=click.IntRange(0), default=0, help="Start all ranks again after a failure.")
@click.option("--min_nodes", type=click.IntRange(1), help="Go on while this many hosts are left, and take others back.")
@click.option(
    "--heartbeat_timeout",
    type=click.IntRange(3),
    help=f"With --min_nodes: seconds until a silent host counts as lost.  [default: {DEFAULT_HEARTBEAT_TIMEOUT}]",
)
@click.option(
    "--rendezvous_dir",
    metavar="FOLDER",
    help="With --min_nodes: shared storage, through which another host takes over from the first.  [default: .]",
)
@click.option(
    "--shutdown_timeout",
    type=click.IntRange(0),
    default=DEFAULT_SHUTDOWN_TIMEOUT,
    show_default=True,
    help="Seconds that ranks have to save after SIGTERM.",
)
@click.option("--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("--no_python", is_flag=True, help="SCRIPT is a program of its own.")
@click.option("--no_local_rank", is_flag=True, help="Do not pass --local_rank=N to SCRIPT.")
@click.option("--no_ssh", is_flag=True, help="Start only this node. Run the command on each, with its --node_rank.")
@click.option("--node_rank", type=int, default=-1, help="With --no_ssh: this node's place in the hostfile, from 0.")
@click.option("--ssh_port", type=_PORT)
@click.option("--no_ssh_check", is_flag=True, help="Accepted. There is no separate check to skip.")
@click.option("--force_multi", is_flag=True, help="Use ssh even for a single host.")
@click.option("--venv_script", help="A script for each host's shell to source first.")
@click.option("--launcher", default="pdsh", help="pdsh or ssh; both use plain ssh.")
@click.option("--launcher_args", default="", hidden=True)
@click.option("--autotuning", default="", hidden=True)
@click.option("--bind_cores_to_rank", is_flag=True, help="Pin each rank to an equal share of the cores.")
@click.option("--bind_core_list", help="The cores to share out, such as 1,3-5.")
@click.option("--enable_each_rank_log", metavar="FOLDER", help="Write each rank's output to a file there.")
@click.option("--save_pid", is_flag=True, help="Keep the launcher's process id in /tmp/PID.deepspeed.")
@click.option("--log_level", type=_LOG_LEVELS, default="info", help="Of the launcher's own messages.")
@click.option("-q", "--quiet", is_flag=True, help="The same as --log_level error.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(**given: Any) -> None:
    """Run SCRIPT on every rank of a job, with `import deepspeed` giving dsbackend. The flags are DeepSpeed's."""
    flags = SimpleNamespace(**given)
    flags.log_level = "error" if flags.quiet else flags.log_level
    logger.setLevel(flags.log_level.upper())
    if flags.autotuning:
        raise UnsupportedError("dsbackend has no --autotuning. `dsbackend plan` estimates which settings will fit.")
    job = Job(
        program=_program(flags),
        nodes=_nodes(flags),
        arguments=list(flags.arguments),
        master_addr=flags.master_addr,
        master_port=flags.master_port,
        pass_local_rank=not flags.no_local_rank,
        max_restarts=flags.max_restarts,
        min_nodes=flags.min_nodes,
        heartbeat_timeout=flags.heartbeat_timeout or DEFAULT_HEARTBEAT_TIMEOUT,
        rendezvous_dir=os.path.expanduser(flags.rendezvous_dir or "."),
        shutdown_timeout=flags.shutdown_timeout,
        bind_cores=flags.bind_cores_to_rank or bool(flags.bind_core_list),
        cores=resources.read_core_list(flags.bind_core_list) if flags.bind_core_list else None,
        log_folder=None if flags.enable_each_rank_log == "None" else flags.enable_each_rank_log,
        log_level=flags.log_level,
    )
    for name in ("heartbeat_timeout", "rendezvous_dir"):
        if given[name] and not job.min_nodes:
            raise ConfigError(f"--{name} needs --min_nodes. Any other job ends when it loses a host.")
    if "://" in job.rendezvous_dir:
        raise ConfigError("--rendezvous_dir is a URL, but it must be a folder on a file system that all hosts mount.")
    if job.min_nodes and job.min_nodes > len(job.nodes):
        raise ConfigError(f"--min_nodes is {job.min_nodes}, but the job has only {len(job.nodes)} host(s). Lower it.")
    is_alone = len(job.nodes) == 1
    uses_ssh = not flags.no_ssh and (
        not is_alone or flags.force_multi or not resources.is_this_machine(job.nodes[0].name)
    )
    # Over ssh, the first task of srun may start the job for all the others.
    if slurm_task()[0] > 0 if uses_ssh else is_alone:
        refuse_lone_slurm_task()
    with _pid_file() if flags.save_pid else contextlib.nullcontext():
        sys.exit(_run_everywhere(job, flags) if uses_ssh else _run_here(job, flags))


def _program(flags: SimpleNamespace) -> list[str]:
    if flags.module and flags.no_python:
        raise ConfigError("--module and --no_python cannot be combined: only Python can run a module.")
    if not flags.script:
        raise ConfigError("The script's name is empty.")
    if flags.no_python:
        return [flags.script]
    return [sys.executable, "-u", *(["-m"] if flags.module else []), flags.script]


def _nodes(flags: SimpleNamespace) -> list[Node]:
    hostfile = os.path.expanduser(flags.hostfile)  # A shell leaves the tilde of --hostfile=~/hosts.
    if os.path.exists(hostfile) and hostfile != os.devnull:
        nodes = resources.read_hostfile(Path(hostfile))
    else:
        if flags.hostfile not in (DEFAULT_HOSTFILE, os.devnull, "", "None"):  # Accelerate passes "None".
            logger.warning("There is no hostfile at %s, so only this machine is used.", flags.hostfile)
        nodes = [devices.this_machine(flags.include, flags.num_gpus)]
        if flags.no_ssh and flags.num_nodes and flags.num_nodes > 1:
            if not flags.master_addr:
                raise ConfigError("--no_ssh on several nodes needs --master_addr or a --hostfile.")
            nodes = [Node(f"node {index}", nodes[0].slots) for index in range(flags.num_nodes)]
    return resources.select(nodes, flags.include, flags.exclude, flags.num_nodes, flags.num_gpus)


def _run_here(job: Job, flags: SimpleNamespace) -> int:
    alone = len(job.nodes) == 1
    node_rank = max(flags.node_rank, 0) if alone else flags.node_rank
    if not 0 <= node_rank < len(job.nodes):
        given = f"is {node_rank}" if node_rank >= 0 else "is missing"
        raise ConfigError(
            f"--node_rank {given}, and the job has {len(job.nodes)} node(s). Number them from 0, and list them in a "
            "--hostfile or count them with --num_nodes."
        )
    if not (flags.module or flags.no_python or os.path.exists(flags.script)):
        raise ConfigError(
            f"There is no script at {flags.script}. For a module add --module, for a program --no_python."
        )
    # A lone node is its own master, even if the command still has a cluster's address in it.
    address = "127.0.0.1" if alone else job.master_addr or job.nodes[0].name.rpartition("@")[2]
    # Here the shell's own variables are at hand, and they outrank the file's. The default of `dsbackend exec` does not.
    kept = {name for name, value in os.environ.items() if (name, value) != (LAUNCH_ORDER_VARIABLE, "1")}
    added = {name: value for name, value in variables.from_files().items() if name not in kept}
    signals = Signals(job.shutdown_timeout)
    with signals.caught():
        return run_node(replace(job, master_addr=address, variables=added), node_rank, signals)


def _run_everywhere(job: Job, flags: SimpleNamespace) -> int:
    if flags.launcher.lower() not in ("pdsh", "ssh"):
        raise UnsupportedError(
            f"dsbackend has no --launcher {flags.launcher}. Leave the flag out to start over ssh, or let the scheduler "
            f"start the ranks: srun (or mpirun) dsbackend exec python {flags.script}"
        )
    if flags.launcher_args:
        raise UnsupportedError(
            "--launcher_args is for pdsh, which is not used. Put ssh options in PDSH_SSH_ARGS_APPEND."
        )
    if flags.node_rank > 0:
        raise ConfigError(
            f"--node_rank is {flags.node_rank}, but without --no_ssh this command would start every node. "
            "Add --no_ssh on all nodes, or run the command once."
        )
    ssh = Ssh(flags.ssh_port, flags.venv_script)
    job = replace(job, variables=variables.for_other_machines())
    if (granted := devices.granted()) and "CUDA_VISIBLE_DEVICES" not in job.variables:
        job = replace(job, launching_host=socket.gethostname(), launching_devices=",".join(granted))
        for node in job.nodes if devices.are_numbers(granted) else []:
            devices.devices_for(node)  # A conflict is refused here, before any host is started.
    job = replace(job, master_addr=job.master_addr or ssh.address_of(job.nodes[0].name))
    num_ranks = sum(len(node.slots) for node in job.nodes)
    logger.info("Starting %d ranks on %d hosts; the first is at %s.", num_ranks, len(job.nodes), job.master_addr)
    signals = Signals(job.shutdown_timeout)
    with signals.caught():
        return run_over_ssh(job, ssh, signals)


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = Path(f"/tmp/{os.getpid()}.deepspeed")  # What DeepSpeed writes, though its help says ".ds".
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        file.write(str(os.getpid()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
