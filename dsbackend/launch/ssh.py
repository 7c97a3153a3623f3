"""Starts a job's nodes over ssh, and stops them together. Run as a module, it is the far end.

The job travels as a line of JSON on ssh's standard input, so no shell reads the user's arguments and no process list
shows their variables. The pipe then stays open and carries signals, a number to a line. When it closes, for whatever
reason, the node stops its ranks.
"""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

from dsbackend.errors import CommunicationError, ConfigError, DsbackendError
from dsbackend.launch.devices import inherit_devices
from dsbackend.launch.job import NODE_STOP_SECONDS, POLL_SECONDS, Job
from dsbackend.launch.node import run_node
from dsbackend.launch.signals import Signals
from dsbackend.log import logger
from dsbackend.preemption import PREEMPTION_SIGNALS, REQUEUE_STATUS

_SSH_FAILED = 255
_RANK_GAVE_255 = 199  # What a node exits with in place of ssh's own status. No shell or signal gives this one.
_SETTLE_SECONDS = 2  # Nodes that have agreed on a failure exit at about the same time, and node 0 reports it.
# Python itself may need these in order to start and to find dsbackend.
_START_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")


@dataclass(frozen=True)
class Ssh:
    port: int | None = None
    venv_script: str | None = None

    def start(self, host: str, shell_command: str, *, capture: bool = False) -> subprocess.Popen[bytes]:
        try:
            options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
        except ValueError as error:
            raise ConfigError(f"PDSH_SSH_ARGS_APPEND cannot be split into words: {error}.") from None
        # ssh keeps the first value of an option, so the user's go first.
        options += ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"]
        options += ["-p", str(self.port)] if self.port else []
        try:
            return subprocess.Popen(
                ["ssh", *options, "--", host, shell_command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if capture else None,
                start_new_session=True,  # Ctrl-C must not cut the connection before the ranks have stopped.
                preexec_fn=None if capture else _ignore_preemption,
            )
        except FileNotFoundError:
            raise ConfigError("There is no ssh on PATH. Install it, or start each node with --no_ssh.") from None

    def address_of(self, host: str) -> str:
        """Asked of the host itself, because its name may be an alias that only ssh knows."""
        process = self.start(host, "hostname -I", capture=True)
        lines = process.communicate()[0].decode(errors="replace").strip().splitlines()
        if process.returncode == _SSH_FAILED:
            raise CommunicationError(_unreachable(host))
        if process.returncode or not lines:
            raise CommunicationError(f"`hostname -I` on {host} gave no address. Give its address with --master_addr.")
        return lines[-1].split()[0]  # A login script may print first.

    def node_command(self, job: Job, node_rank: int) -> str:
        variables = [f"{name}={job.variables[name]}" for name in _START_VARIABLES if name in job.variables]
        steps = [["cd", os.getcwd()], ["exec", "env", *variables, sys.executable, "-m", __name__, str(node_rank)]]
        if self.venv_script:
            steps.insert(0, [".", os.path.abspath(self.venv_script)])
        return " && ".join(map(shlex.join, steps))


def _ignore_preemption() -> None:
    """A scheduler that signals every process must not cut the connection while the ranks save. ssh respects this."""
    for number in PREEMPTION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_over_ssh(job: Job, ssh: Ssh, signals: Signals) -> int:
    """Run every node to the job's end, and return the exit status."""
    processes: dict[str, subprocess.Popen[bytes]] = {}
    start_at = dict.fromkeys(range(len(job.nodes)), 0.0)  # By node. An elastic job keeps trying those that have ended.
    try:
        while time.monotonic() < signals.kill_at + NODE_STOP_SECONDS:
            for node_rank in [node_rank for node_rank, due in start_at.items() if due <= time.monotonic()]:
                host = job.nodes[node_rank].name
                processes[host] = ssh.start(host, ssh.node_command(job, node_rank))
                _tell({host: processes[host]}, job.to_json())
                del start_at[node_rank]
            for number, _ in signals.take():
                _tell(processes, str(int(number)))
            for node_rank, node in enumerate(job.nodes if job.min_nodes else []):
                if node_rank > 0 and node.name in processes and processes[node.name].poll() is not None:
                    _stop({node.name: processes.pop(node.name)})
                    start_at[node_rank] = math.inf if signals.stop else time.monotonic() + job.heartbeat_timeout / 2
            needed = [node.name for node in (job.nodes[:1] if job.min_nodes else job.nodes)]
            statuses = {host: processes[host].poll() for host in needed}
            for host, status in statuses.items():
                if status:
                    _wait_for(processes, _SETTLE_SECONDS)
                    if status != REQUEUE_STATUS and not (signals.stop and status == 128 + signals.stop):
                        logger.error("%s", _unreachable(host) if status == _SSH_FAILED else _ended(processes))
                    return _node_status(status)
            if None not in statuses.values():
                break
            time.sleep(POLL_SECONDS)
        return 128 + signals.stop if signals.stop else 0
    finally:
        _stop(processes)


def _tell(processes: dict[str, subprocess.Popen[bytes]], line: str) -> None:
    for process in processes.values():
        with contextlib.suppress(BrokenPipeError):  # Its exit status says why.
            process.stdin.write(f"{line}\n".encode())  # type: ignore[union-attr]
            process.stdin.flush()  # type: ignore[union-attr]


def _node_status(returncode: int) -> int:
    if returncode == _RANK_GAVE_255:
        return 255
    return returncode if returncode > 0 else 128 - returncode


def _stop(processes: dict[str, subprocess.Popen[bytes]]) -> None:
    for process in processes.values():
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()  # type: ignore[union-attr]
    _wait_for(processes, NODE_STOP_SECONDS)
    for host, process in processes.items():
        if process.poll() is None:
            logger.warning("%s has not answered for %d s. Check that its ranks have ended.", host, NODE_STOP_SECONDS)
            process.kill()
            process.wait()


def _wait_for(processes: dict[str, subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _ended(processes: dict[str, subprocess.Popen[bytes]]) -> str:
    ended = [f"{host} ({_node_status(code)})" for host, process in processes.items() if (code := process.returncode)]
    return f"The job failed. Hosts and their exit statuses: {', '.join(ended)}."


def _unreachable(host: str) -> str:
    return (
        f"ssh could not reach {host}, or lost it. Check that `ssh {host} true` works without a password or a question, "
        "or start each node yourself with --no_ssh."
    )


def _serve(node_rank: int) -> int:
    lifeline = os.fdopen(os.dup(0), "rb", buffering=0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # The ranks must not read from the pipe.
    if not (line := lifeline.readline()):
        return 1
    job = Job.from_json(line)
    signals = Signals(job.shutdown_timeout)

    def listen() -> None:
        for number in lifeline:
            signals.receive(int(number))
        signals.abort()

    inherit_devices(job.launching_host, job.launching_devices)
    with signals.caught():
        threading.Thread(target=listen, daemon=True).start()
        try:
            status = run_node(job, node_rank, signals, reports=node_rank == 0)
        except DsbackendError as error:
            logger.error("%s: %s", job.nodes[node_rank].name, error)
            return 1
    return _RANK_GAVE_255 if status == _SSH_FAILED else status


if __name__ == "__main__":
    sys.exit(_serve(int(sys.argv[1])))
