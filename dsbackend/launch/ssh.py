"""Starts a job's nodes over ssh, and stops them together. Run as a module, it is the far end.

The job travels as a line of JSON on ssh's standard input, so no shell reads the user's arguments and no process list
shows their variables. The pipe then stays open and carries signals, a number to a line. When it closes, for whatever
reason, the node stops its ranks. An elastic job would outlive a launching machine that has lost power, so its pipes
also carry a heartbeat of empty lines.
"""

import contextlib
import math
import os
import select
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from dsbackend.errors import CommunicationError, ConfigError, DsbackendError
from dsbackend.launch.devices import inherit_devices
from dsbackend.launch.failure import Outcome
from dsbackend.launch.job import NODE_STOP_SECONDS, POLL_SECONDS, Job
from dsbackend.launch.node import run_node
from dsbackend.launch.signals import Signals
from dsbackend.log import logger
from dsbackend.preemption import REQUEUE_STATUS, WARNING_SIGNALS, ignore_preemption

_SSH_FAILED = 255
_START_FAILED = (1, 2, 126, 127)  # What a shell or Python gives if it cannot start a node.
_SILENT_HEARTBEATS = 3  # After this many --heartbeat_timeout, a node gives its launcher up.
_SETTLE_SECONDS = 2  # Nodes that have agreed on a failure exit at about the same time, and one reports it.
# Python itself may need these in order to start and to find dsbackend.
_START_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")

_Processes = dict[str, subprocess.Popen[bytes]]  # The ssh of each host.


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
                # Nor must a scheduler that signals every process. ssh leaves alone the signals that it finds ignored.
                preexec_fn=None if capture else ignore_preemption,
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


def run_over_ssh(job: Job, ssh: Ssh, signals: Signals) -> int:
    """Run every node to the job's end, and return the exit status."""
    processes: _Processes = {}
    try:
        for node_rank, node in enumerate(job.nodes):
            processes[node.name] = _start_node(job, ssh, node_rank)
        if job.min_nodes:
            return _supervise_elastic(job, ssh, processes, signals)
        return _supervise(job, processes, signals)
    finally:
        _stop(processes)


def _start_node(job: Job, ssh: Ssh, node_rank: int) -> subprocess.Popen[bytes]:
    process = ssh.start(job.nodes[node_rank].name, ssh.node_command(job, node_rank))
    _tell([process], job.to_json())
    return process


def _polls(processes: _Processes, signals: Signals) -> Iterator[dict[str, int]]:
    """Pass signals on until the nodes' time is up. Yields the return codes of those that have ended."""
    while time.monotonic() < signals.kill_at + NODE_STOP_SECONDS:
        for number, _ in signals.take():
            _tell(processes.values(), str(int(number)))
        yield {host: code for host, process in processes.items() if (code := process.poll()) is not None}
        time.sleep(POLL_SECONDS)


def _supervise(job: Job, processes: _Processes, signals: Signals) -> int:
    for ended in _polls(processes, signals):
        for host, code in ended.items():
            if code:
                return _report(job, processes, host, signals)
        if len(ended) == len(processes):
            break
    return Outcome(stop=signals.stop).exit_status


def _supervise_elastic(job: Job, ssh: Ssh, processes: _Processes, signals: Signals) -> int:
    """Keep starting the nodes that are gone, until one exits with the job's status."""
    start_at: dict[int, float] = {}
    relaunched: set[int] = set()
    beat_at = 0.0
    for ended in _polls(processes, signals):
        now = time.monotonic()
        if now >= beat_at:
            beat_at = now + 1
            _tell(processes.values(), "")
        finished = [host for host, code in ended.items() if code >= 0 and code not in _stand_ins(job)]
        if signals.stop:  # Each node then exits by itself. One that had no ranks knows nothing of a save.
            if len(ended) < len(processes):
                continue
            if not (finished := [host for host in finished if ended[host] != 128 + signals.stop]):
                break
        if finished:
            return _report(job, processes, finished[0], signals)
        for node_rank, node in enumerate(job.nodes):
            if node.name in ended:
                if node_rank == 0 and 0 not in relaunched and ended[node.name] in _START_FAILED:
                    return _report(job, processes, node.name, signals)
                _stop({node.name: processes.pop(node.name)})
                start_at[node_rank] = now + job.heartbeat_timeout / 2
            elif now >= start_at.get(node_rank, math.inf):
                del start_at[node_rank]
                relaunched.add(node_rank)
                processes[node.name] = _start_node(replace(job, is_relaunch=True), ssh, node_rank)
    return Outcome(stop=signals.stop).exit_status


def _report(job: Job, processes: _Processes, host: str, signals: Signals) -> int:
    """The job's status is that of this host's node."""
    _wait_for(processes, _SETTLE_SECONDS)
    code = processes[host].returncode
    if code == _SSH_FAILED:
        logger.error("%s", _unreachable(host))
    elif code not in (0, REQUEUE_STATUS, Outcome(stop=signals.stop).exit_status):
        ended = [f"{name} ({_status(job, each.returncode)})" for name, each in processes.items() if each.returncode]
        logger.error("The job failed. Hosts and their exit statuses: %s.", ", ".join(ended))
    return _status(job, code)


def _stand_ins(job: Job) -> dict[int, int]:
    """What a node exits with in place of a status that would mean that it is gone. No shell or signal gives these."""
    statuses = [_SSH_FAILED, *(_START_FAILED if job.min_nodes else ())]
    return {status: 199 - index for index, status in enumerate(statuses)}


def _status(job: Job, returncode: int) -> int:
    statuses = {stand_in: status for status, stand_in in _stand_ins(job).items()}
    return statuses.get(returncode, returncode) if returncode >= 0 else 128 - returncode


def _tell(processes: Iterable[subprocess.Popen[bytes]], line: str) -> None:
    for process in processes:
        with contextlib.suppress(BrokenPipeError):  # Its exit status says why.
            process.stdin.write(f"{line}\n".encode())  # type: ignore[union-attr]
            process.stdin.flush()  # type: ignore[union-attr]


def _stop(processes: _Processes) -> None:
    for process in processes.values():
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()  # type: ignore[union-attr]
    _wait_for(processes, NODE_STOP_SECONDS)
    for host, process in processes.items():
        if process.poll() is None:
            logger.warning("%s has not answered for %d s. Check that its ranks have ended.", host, NODE_STOP_SECONDS)
            process.kill()
            process.wait()


def _wait_for(processes: _Processes, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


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
    is_told_to_stop = threading.Event()

    def listen() -> None:
        silence = 0  # It is added up, so that the time for which a scheduler suspends the job does not count.
        while not job.min_nodes or silence < _SILENT_HEARTBEATS * job.heartbeat_timeout:
            silence += 1
            if select.select([lifeline], [], [], 1)[0]:
                silence = 0
                if not (line := lifeline.readline()):
                    break
                if line.strip():
                    if int(line) not in WARNING_SIGNALS:
                        is_told_to_stop.set()
                    signals.receive(int(line))
        signals.abort()

    inherit_devices(job.launching_host, job.launching_devices)
    with signals.caught():
        threading.Thread(target=listen, daemon=True).start()
        try:
            status = run_node(job, node_rank, signals, reports=node_rank == 0)
        except DsbackendError as error:
            logger.error("%s: %s", job.nodes[node_rank].name, error)
            return 1
    if job.min_nodes and signals.stop and not is_told_to_stop.is_set():  # The host has left, and the job goes on.
        return _SSH_FAILED
    return _stand_ins(job).get(status, status)


if __name__ == "__main__":
    sys.exit(_serve(int(sys.argv[1])))
