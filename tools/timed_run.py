"""What `make gpu-test` and `make gpu-bench` share: a deadline, commands that cannot outlive it, and the report."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

# Under 8 minutes, with room to end the last command and write the report.
LIMIT_SECONDS = 460
REHEARSALS = {"standin": "the stand-in GPU", "cpu": "the CPU"}

_DESCRIBE_MACHINE = """
import platform, sys, torch, dsbackend_kernels.native
from importlib.metadata import version
hardware = "No GPU"
if sys.argv[1] == "cuda":
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. To rehearse without one, set DSBACKEND_TEST_DEVICE=standin.")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL {nccl}"
packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
kernels = "built" if dsbackend_kernels.native.load() else "NOT built"
print(f"{hardware}; Python {platform.python_version()}, {packages}; C++ kernels {kernels}.")
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=float, default=LIMIT_SECONDS, help="seconds in all (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the report and its logs")
    parser.add_argument("--spent", type=float, default=0.0, help=argparse.SUPPRESS)  # On setting up.


def run_command(command: Sequence[str], log: Path, seconds: float, variables: Mapping[str, str] = {}) -> int | None:
    """The exit status, or None if it ran out of time. Either way, whatever it started has been ended."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        _end_with_descendants(process)


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    # A launcher's ranks have left the process group, and a dead worker's ranks are no longer descendants.
    descendants = psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver does not die.
        process.wait(2)


def last_line(text: str, width: int = 200) -> str:
    return text.strip().rpartition("\n")[2].strip()[:width]


class TimedRun:
    """A rehearsal has a title and files of its own, so that it can neither pass for a GPU's report nor replace one."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._start = time.monotonic() - options.spent
        self._end = self._start + options.limit
        self.device = os.environ.get("DSBACKEND_TEST_DEVICE") or "cuda"
        self.is_rehearsal = self.device != "cuda"
        if self.is_rehearsal and self.device not in REHEARSALS:
            sys.exit(f'DSBACKEND_TEST_DEVICE is "{self.device}". It should be one of: cuda, {", ".join(REHEARSALS)}.')
        self._title = f"{name}: REHEARSAL on {REHEARSALS[self.device]}, not on a GPU" if self.is_rehearsal else name
        self.logs: Path = options.out / (f"{name}-{self.device}" if self.is_rehearsal else name)
        self.logs.mkdir(parents=True, exist_ok=True)
        self.report = self.logs.with_suffix(".md")
        for earlier in [self.report, *self.logs.glob("*.log"), *self.logs.glob("*.jsonl")]:
            earlier.unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that running commands are ended too.
        os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
        self._machine = self._describe_machine()

    def _describe_machine(self) -> str:
        log = self.logs / "machine.log"
        status = run_command([sys.executable, "-W", "ignore", "-c", _DESCRIBE_MACHINE, self.device], log, self.left())
        if status != 0:
            sys.exit(log.read_text().strip() or f"torch did not start within the time limit. See {log}.")
        return last_line(log.read_text())

    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def write_report(self, sections: Sequence[str]) -> None:
        """Call it after each part, so that a run that is killed leaves what it had."""
        ending = f"It took {time.monotonic() - self._start:.0f} s. The logs are in {self.logs}/."
        self.report.write_text("\n\n".join([f"# {self._title}", self._machine, *sections, ending]) + "\n")

    def finish(self, sections: Sequence[str], succeeded: bool) -> None:
        self.write_report(sections)
        print(f"\n{self.report.read_text()}Saved as {self.report}")
        sys.exit(0 if succeeded else 1)
