"""Runs the `dsbackend` command as a user would: in a new process, with a deadline, outside any job."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

DSBACKEND = [sys.executable, "-m", "dsbackend"]

_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "PYTHONPATH")


def shell_environment(**changes):
    """This process's variables, less those of a job, on CPU and loopback. A value of None removes a variable."""
    environment = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
    environment.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    environment.update(changes)
    return {name: str(value) for name, value in environment.items() if value is not None}


@contextlib.contextmanager
def started(command, cwd, **variables):
    """A running command whose two outputs are joined. It is killed, with its descendants, when the block ends."""
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=shell_environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.kill()


def finish(process, deadline=120):
    """Wait for a `started` command. Returns its exit status and its output."""
    output, _ = process.communicate(timeout=deadline)
    return process.returncode, output


def run_command(command, cwd, deadline=120, **variables):
    with started(command, cwd, **variables) as process:
        return finish(process, deadline)


def wait_until(condition, deadline=60):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"still waiting after {deadline} s"
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
