"""One rank's process, as its launcher sees it."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from dsbackend.launch import rank, startup
from dsbackend.launch.signals import TERMINAL_SIGNALS


class RankProcess:
    """It leads a session, so a signal from the terminal reaches it only through the launcher."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        *,
        cores: list[int] | None,
        log_file: str | None,
        records_folder: Path,
    ) -> None:
        records_folder.mkdir()
        self.exception_file = records_folder / "exception"
        self._signal_file = records_folder / "signals"
        self._signal_file.touch()
        self._num_signals_read = 0
        self._caught_at: dict[int, float] = {}
        self._may_be_wrapper = command[0] != sys.executable
        self._orphans: list[psutil.Process] | None = None
        variables = variables | {
            "PYTHONPATH": os.pathsep.join([*startup.__path__, variables["PYTHONPATH"]]),
            "DSBACKEND_EXCEPTION_FILE": str(self.exception_file),
            "DSBACKEND_SIGNAL_FILE": str(self._signal_file),
        }
        with open(log_file, "a") if log_file else nullcontext() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", rank.__file__, json.dumps(cores), *command],
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def poll(self, *, is_stopping: bool) -> bool:
        """Whether the rank is still running. A shell script that a signal has ended may leave its Python saving."""
        self._read_signal_file()
        if self._process.poll() is None:
            return True
        if self._orphans is None:
            self._orphans = self._wrapped_scripts() if self.exit_code or is_stopping else []
        return any(map(_is_alive, self._orphans))

    def has_caught(self, number: int, since: float) -> bool:
        return self._caught_at.get(number, -math.inf) >= since

    def send(self, number: int) -> None:
        """A terminal's signals go to the whole group. Others spare the children, which the script needs for saving."""
        if number in TERMINAL_SIGNALS:
            self._send_to_group(number)
            return
        scripts = self._wrapped_scripts()
        for script in scripts:
            with suppress(psutil.Error):
                script.send_signal(number)
        is_among_them = any(script.pid == self._process.pid for script in scripts)
        if not scripts or (number == signal.SIGTERM and not is_among_them):  # A wrapper must not start its next line.
            self._process.send_signal(number)

    def kill(self) -> None:
        """With its children, which may have outlived it."""
        self._send_to_group(signal.SIGKILL)

    def wait(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.exit_code is not None

    def _send_to_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _read_signal_file(self) -> None:
        with suppress(OSError), self._signal_file.open("rb") as file:  # Cleaners of /tmp remove old files.
            file.seek(self._num_signals_read)
            self._caught_at |= dict.fromkeys(file.read(), time.monotonic())
            self._num_signals_read = file.tell()

    def _wrapped_scripts(self) -> list[psutil.Process]:
        """With --no_python: the Python processes in the rank's session that no other Python started."""
        parents = {}
        for process in psutil.process_iter() if self._may_be_wrapper else []:
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self._process.pid and Path(process.exe()).name.startswith("python"):
                    parents[process] = set(process.parents())
        return [process for process, ancestors in parents.items() if ancestors.isdisjoint(parents)]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
