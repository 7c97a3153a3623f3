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
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dsbackend.distributed.hang_report import RankState, describe_rank, parse_stack

_DUMP_SIGNAL = signal.SIGURG  # A process without a handler ignores it.
# A watchdog that can run beats more often, even if the store is slow. The signal may crash a rank that runs Python.
_SILENT_SECONDS = 8.0
_DUMP_SECONDS = 3.0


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
        with suppress(OSError):  # The rank has just ended.
            return time.time() - self.path("json").stat().st_mtime > _SILENT_SECONDS
        return False

    def state_if_silent(self) -> RankState | None:
        """Answer on behalf of a rank that cannot."""
        with suppress(OSError, psutil.Error):
            if not self.is_silent:
                return None
            if psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return describe_rank(self.rank, self.pid, [], remark="is stopped by a signal or a debugger")
            return describe_rank(
                self.rank, self.pid, self._signal_for_stack(), remark="is in C code that holds the GIL"
            )
        return None

    def _signal_for_stack(self) -> list[str]:
        """The dump has no mark at its end, so it is read until it has stopped growing."""
        os.truncate(self.path("stack"), 0)
        os.kill(self.signal_target, _DUMP_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        stack: list[str] = []
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, stack = stack, parse_stack(self.path("stack").read_text(), self.training_thread)
            if stack and stack == before:
                break
        return stack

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
    """This process's own files. The watchdog's thread makes it.

    No method raises. While /tmp is read-only or full the rank cannot be found, but it still reports a hang.
    """

    def __init__(self, job: str, rank: int, world_size: int, training_thread: int) -> None:
        # Linux gives a signal to the thread whose id it is sent to. In another it might interrupt the program's call.
        target = threading.get_native_id() if sys.platform == "linux" else os.getpid()
        process = psutil.Process()
        self._record = LocalRank(job, rank, world_size, process.pid, process.create_time(), training_thread, target)
        self._is_published = False
        self._files = ExitStack()
        self.beat()

    @property
    def is_asked(self) -> bool:
        return self._is_published and os.path.exists(self._record.path("request"))

    def beat(self) -> None:
        """Show that this rank can answer. If a cleaner of /tmp has removed its files, make them again."""
        try:
            if self._is_published and _has_own_folder() and self._record.path("stack").exists():
                os.utime(self._record.path("json"))
            else:
                self._publish()
        except OSError:
            self._is_published = False

    def neighbours(self) -> list[LocalRank]:
        """The job's other ranks on this host."""
        with suppress(OSError):
            return [each for each in local_ranks() if each.job == self._record.job and each.pid != self._record.pid]
        return []

    def answer(self, report: str) -> None:
        with suppress(OSError):
            self._record.path("request").unlink(missing_ok=True)
            self._record.path("new").write_text(report)
            self._record.path("new").replace(self._record.path("report"))

    def close(self) -> None:
        faulthandler.unregister(_DUMP_SIGNAL)
        with self._files, suppress(OSError):
            if self._is_published:
                self._record.remove_files()

    def _publish(self) -> None:
        _folder().mkdir(mode=0o700, exist_ok=True)
        local_ranks()  # This checks the folder, and removes what killed ranks have left.
        stack = self._files.enter_context(self._record.path("stack").open("a"))
        faulthandler.register(_DUMP_SIGNAL, stack, chain=True)
        self._record.path("json").write_text(json.dumps(self._record))  # Last, since others may then send the signal.
        self._is_published = True


def local_ranks() -> list[LocalRank]:
    """This user's live ranks on this host, of all jobs."""
    if not _has_own_folder():
        return []
    found = []
    for path in _folder().glob("*.json"):
        with suppress(OSError, ValueError, TypeError):  # The rank is starting or ending, or runs another release.
            rank = LocalRank(*json.loads(path.read_text()))
            if rank.is_alive:
                found.append(rank)
            elif rank.is_silent:  # Else it lives in a container with process ids of its own.
                rank.remove_files()
    return sorted(found)


def _has_own_folder() -> bool:
    """Whether the folder exists. It raises if another user could have put files there."""
    folder = _folder()
    if not os.path.lexists(folder):
        return False
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only this user can enter. Remove it.")
    return True


def _folder() -> Path:
    """Not under TMPDIR, which schedulers set for each job, so that the user's shell would look elsewhere."""
    return Path(f"/tmp/dsbackend-{os.getuid()}-{socket.gethostname()}")
