"""Which rank failed first, and why. Once one rank fails, its peers fail too, with errors that only mislead."""

import signal
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

_ENDED_BY_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


class Failure(NamedTuple):
    who: str
    exit_code: int  # Negative for a signal.
    time: float
    traceback: str = ""

    @property
    def exit_status(self) -> int:
        """What the launcher exits with, as a shell would put it."""
        if self.traceback and self.exit_code in _ENDED_BY_SIGTERM:
            return 1  # It had raised, and was stopped before it could exit.
        return self.exit_code if self.exit_code > 0 else 128 - self.exit_code

    def describe(self) -> str:
        if self.traceback:
            return f"{self.who} failed first:\n{self.traceback.rstrip()}"
        if self.exit_code > 0:
            return f"{self.who} failed first, with exit status {self.exit_code}."
        hint = " The system does that when memory runs out." if self.exit_code == -signal.SIGKILL else ""
        return f"{self.who} was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)}).{hint}"


def first_of(failures: Iterable[Failure]) -> Failure | None:
    # Losing a peer raises an exception, so a rank that ended without one is a cause and not an echo.
    return min(failures, key=lambda failure: (bool(failure.traceback), failure.time), default=None)


def first_on_node(exits: Mapping[int, ProcessFailure], notes: Mapping[int, Path], host: str | None) -> Failure | None:
    """Judge from the agent's `exits`, in the order it saw them, and the ranks' notes of their uncaught exceptions."""
    failures = []
    seen_first = next(iter(exits.values()), None)
    for rank, note in notes.items():
        who, ended = f"Rank {rank} (on {host})" if host else f"Rank {rank}", exits.get(rank)
        when, _, traceback = (note.read_text(encoding="utf-8") if note.exists() else "").partition("\n")
        if traceback:
            failures.append(Failure(who, ended.exitcode if ended else 1, float(when), traceback))
        elif ended and seen_first and _ended_by_itself(ended, seen_first):
            failures.append(Failure(who, ended.exitcode, time.time()))
    return first_of(failures)


def _ended_by_itself(ended: ProcessFailure, seen_first: ProcessFailure) -> bool:
    """The agent also lists the ranks that it stopped: with SIGTERM, and much later with SIGKILL."""
    at_once = ended.timestamp <= seen_first.timestamp + 1  # In whole seconds.
    return ended is seen_first or (at_once and ended.exitcode not in _ENDED_BY_SIGTERM)
