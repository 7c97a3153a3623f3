"""Which rank failed first, and why. Once one rank fails, its peers fail too, with errors that would only mislead."""

import json
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from dsbackend.log import logger
from dsbackend.preemption import REQUEUE_STATUS, WARNING_SIGNALS


class Exit(NamedTuple):
    code: int
    time: float


class Failure(NamedTuple):
    who: str
    exit_code: int  # Negative for a signal.
    time: float
    traceback: str = ""

    @property
    def exit_status(self) -> int:
        """What the launcher exits with, as a shell would put it."""
        if self.traceback and _is_from(signal.SIGTERM, self.exit_code):
            return 1  # It had raised, and was stopped before it could exit.
        return self.exit_code if self.exit_code > 0 else 128 - self.exit_code

    @property
    def is_crash(self) -> bool:
        """It is none if a scheduler's warning ended the rank, or if the script chose its status, as after a save."""
        return bool(self.traceback) or (self.exit_code < 0 and -self.exit_code not in WARNING_SIGNALS)

    @property
    def is_preemption(self) -> bool:
        """The ranks have saved after a signal, and it is for the scheduler to start them again."""
        return self.exit_code == REQUEUE_STATUS and not self.traceback

    def describe(self) -> str:
        if self.is_preemption:
            return f"{self.who} exited with status {REQUEUE_STATUS}, which asks for the job to be requeued."
        if self.traceback:
            return f"{self.who} failed first:\n{self.traceback.rstrip()}"
        if self.exit_code > 0:
            return f"{self.who} failed first, with exit status {self.exit_code}."
        hint = " The system does that when memory runs out." if self.exit_code == -signal.SIGKILL else ""
        return f"{self.who} was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)}).{hint}"


class Outcome(NamedTuple):
    """How an attempt ended, on one node or on all."""

    failure: Failure | None = None
    stop: int | None = None  # The signal that told a launcher to end the job.

    @classmethod
    def from_json(cls, text: bytes) -> "Outcome":
        failure, stop = json.loads(text)
        return cls(failure and Failure(*failure), stop)

    def report(self) -> None:
        if self.own_failure:
            logger.error("%s", self.own_failure.describe())

    @property
    def own_failure(self) -> Failure | None:
        """The failure, unless it is only the effect of that signal."""
        if self.failure and self.stop and (self.stop == signal.SIGINT or _is_from(self.stop, self.failure.exit_code)):
            return None
        return self.failure

    @property
    def exit_status(self) -> int:
        if self.own_failure:
            return self.own_failure.exit_status
        return 128 + self.stop if self.stop else 0


def first_of(failures: Iterable[Failure]) -> Failure | None:
    # Losing a peer raises an exception, so a rank that ended without one is a cause and not a consequence.
    return min(failures, key=lambda failure: (bool(failure.traceback), failure.time), default=None)


def first_on_node(exits: Mapping[int, Exit], exception_files: Mapping[int, Path], host: str | None) -> Failure | None:
    """Judge from the ranks that exited with a failure, and from all ranks' records of their uncaught exceptions."""
    failures = []
    first_time = min((ended.time for ended in exits.values()), default=0)
    for rank, file in exception_files.items():
        who = f"Rank {rank} (on {host})" if host else f"Rank {rank}"
        ended = exits.get(rank)
        when, _, traceback = (file.read_text(encoding="utf-8") if file.exists() else "").partition("\n")
        if traceback:
            failures.append(Failure(who, ended.code if ended else 1, float(when), traceback))
        elif ended and _ended_by_itself(ended, first_time):
            failures.append(Failure(who, ended.code, ended.time))
    return first_of(failures)


def _ended_by_itself(ended: Exit, first_time: float) -> bool:
    """After the first exit, the launcher stops the other ranks with SIGTERM."""
    return ended.time == first_time or (ended.time <= first_time + 1 and not _is_from(signal.SIGTERM, ended.code))


def _is_from(signal_number: int, exit_code: int) -> bool:
    return exit_code in (-signal_number, 128 + signal_number)
