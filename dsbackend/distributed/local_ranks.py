"""How a rank is found and asked from its own host: through files in a folder that only its user can enter.

A rank that is stuck in C code with the GIL runs no Python, so it cannot answer. But faulthandler's signal handler needs
no GIL. So a neighbour, or `dsbackend stacks`, sends that signal and reads the stack from the rank's file.
"""

import faulthandler
import json
import os
import signal
import socket
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dsbackend.distributed.hang_report import RankState, parse_stack

_DUMP_SIGNAL = signal.SIGURG  # A process without a handler ignores it.
_SILENT_SECONDS = 3.0  # A rank's watchdog beats more often than this, unless it cannot run.
_DUMP_SECONDS = 0.5


class LocalRank(NamedTuple):
    """A rank's record, which it keeps in `PID.json`."""

    job: str
    rank: int
    world_size: int
    pid: int
    started: float  # Tells the process from a later one with its id.
    training_thread: int
    signal_target: int

    def path(self, suffix: str) -> Path:
        return _folder() / f"{self.pid}.{suffix}"

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def is_silent(self) -> bool:
        return time.time() - self.path("json").stat().st_mtime > _SILENT_SECONDS

    def state(self, stack: list[str], collective: str = "", remark: str = "") -> RankState:
        return RankState(self.rank, socket.gethostname(), self.pid, stack, collective, remark)

    def state_if_silent(self) -> RankState | None:
        """Answer on behalf of a rank that cannot."""
        with suppress(OSError, psutil.Error):
            if not self.is_silent:
                return None
            if psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return self.state([], remark="is stopped by a signal or a debugger")
            os.truncate(self.path("stack"), 0)
            os.kill(self.signal_target, _DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
            return self.state(self.read_stack(), remark="is in C code that holds the GIL")
        return None

    def read_stack(self) -> list[str]:
        return parse_stack(self.path("stack").read_text(), self.training_thread)

    def ask(self, seconds: float) -> str | None:
        """The report that this rank makes on its job, unless that takes too long."""
        report = self.path("report")
        report.unlink(missing_ok=True)
        self.path("request").touch()
        deadline = time.monotonic() + seconds
        while not report.exists() and self.is_alive and time.monotonic() < deadline:
            time.sleep(0.05)
        return report.read_text() if report.exists() else None

    def remove_files(self) -> None:
        for path in _folder().glob(f"{self.pid}.*"):
            path.unlink(missing_ok=True)


class Registration:
    """This process's own files. The watchdog's thread makes it."""

    def __init__(self, job: str, rank: int, world_size: int, training_thread: int) -> None:
        # Linux gives a signal to the thread whose id it is sent to. In another it might interrupt the program's call.
        target = threading.get_native_id() if sys.platform == "linux" else os.getpid()
        process = psutil.Process()
        self.record = LocalRank(job, rank, world_size, process.pid, process.create_time(), training_thread, target)
        _folder().mkdir(mode=0o700, exist_ok=True)
        local_ranks()  # This checks the folder, and removes what killed ranks have left.
        self._stack = self.record.path("stack").open("a")
        self._write("json", json.dumps(self.record))

    @property
    def is_asked(self) -> bool:
        return self.record.path("request").exists()

    def handle_signal(self) -> None:
        faulthandler.register(_DUMP_SIGNAL, self._stack, chain=True)

    def beat(self) -> None:
        os.utime(self.record.path("json"))

    def stack(self) -> list[str]:
        self._stack.truncate(0)
        faulthandler.dump_traceback(self._stack)
        return self.record.read_stack()

    def answer(self, report: str) -> None:
        self.record.path("request").unlink(missing_ok=True)
        self._write("report", report)

    def close(self) -> None:
        faulthandler.unregister(_DUMP_SIGNAL)
        self._stack.close()
        self.record.remove_files()

    def _write(self, suffix: str, text: str) -> None:
        self.record.path("new").write_text(text)
        self.record.path("new").replace(self.record.path(suffix))


def local_ranks() -> list[LocalRank]:
    """This user's live ranks on this host, of all jobs."""
    folder = _folder()
    if not os.path.lexists(folder):
        return []
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only this user can enter. Remove it.")
    found = []
    for path in folder.glob("*.json"):
        with suppress(OSError, ValueError, TypeError):  # The rank has just ended, or runs another release.
            rank = LocalRank(*json.loads(path.read_text()))
            if rank.is_alive:
                found.append(rank)
            elif rank.is_silent:  # Else it lives in a container with process ids of its own.
                rank.remove_files()
    return sorted(found)


def _folder() -> Path:
    """Not under TMPDIR, which schedulers set for each job, so that the user's shell would look elsewhere."""
    return Path(f"/tmp/dsbackend-{os.getuid()}-{socket.gethostname()}")
