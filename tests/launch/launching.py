"""What the launcher's tests share."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.commands import DSBACKEND, wait_until
from tests.support.ranks import free_port

PROGRAMS = Path(__file__).with_name("rank_programs.py")
RUN = [*DSBACKEND, "run"]
# Addresses that are reserved for documentation. They are only names here: nothing connects to them.
HOSTS = ("203.0.113.201", "203.0.113.202")

_SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
HOST=$2 exec sh -c "$3"
"""


def left_by(folder, name, count):
    return [json.loads((folder / f"{name}{rank}.json").read_text()) for rank in range(count)]


def run_on_pretend_hosts(folder):
    """The start of a command for a rank on each of HOSTS, with an `ssh` that runs its command on this machine."""
    (folder / "ssh").write_text(_SSH)
    (folder / "ssh").chmod(0o755)
    (folder / "hosts").write_text("".join(f"{host} slots=1\n" for host in HOSTS))
    flags = ["--hostfile", "hosts", "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return ["env", f"PATH={folder}:{os.environ['PATH']}", f"HOME={folder}", *RUN, *flags]


def ranks_of_attempt(folder, attempt, count):
    """Wait until these ranks of `hold_a_lock` run, and return what each has left."""
    wait_until(lambda: len(list(folder.glob(f"attempt {attempt} rank *.json"))) == count, deadline=90)
    return left_by(folder, f"attempt {attempt} rank ", count)


def signal_every_process(launcher, number):
    """As a batch system does."""
    top = psutil.Process(launcher.pid)
    for process in [top, *top.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
