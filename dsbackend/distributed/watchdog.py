"""A thread on each rank that reports a hang, long before the timeout. It only looks, and never ends or holds up a job.

A rank that has waited in one collective for too long posts a request in the job's store, and logs the answers. Ranks
look for requests only during a pause, so a job in full flow sends nothing.
"""

import atexit
import faulthandler
import math
import os
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Container
from contextlib import closing, suppress
from typing import NamedTuple

import torch.distributed as dist

from dsbackend._torch_private import count_collectives, default_process_group, timeout_of
from dsbackend.distributed import flight_recorder
from dsbackend.distributed.flight_recorder import GroupStatus
from dsbackend.distributed.hang_board import Board
from dsbackend.distributed.hang_report import RankState, describe_rank, format_report, parse_stack, torch_collective_in
from dsbackend.distributed.local_ranks import Registration
from dsbackend.distributed.waits import waits
from dsbackend.errors import ConfigError
from dsbackend.log import logger

_ANSWER_SECONDS = 5.0
_TICK_SECONDS = 0.5
_IDLE_SECONDS = 2.0  # Without progress for so long, a rank looks for requests.
_POLLS_PER_SECOND = 250  # Of all ranks together.
_STOP_SECONDS = 10.0
_DEFAULT_PATIENCE = 120.0
_LOOKS = 8  # How often a rank looks at what it waits in, within its first patience.
_AUTOMATIC = "automatic"

_running: "Watchdog | None" = None


def watch_for_hangs() -> None:
    """Start the watchdog for torch's default group, unless it runs. Call it from the thread that trains."""
    global _running
    if _running and _running.is_current and _running.training_thread == threading.get_ident():
        return
    stop_watching()
    try:
        if patience := _patience():
            _running = Watchdog(patience)
    except RuntimeError as error:  # A program's own store or backend may lack what this needs.
        logger.warning(f"Rank {dist.get_rank()} cannot report a hang: {error}")


@atexit.register
def stop_watching() -> None:
    global _running
    if _running:
        _running.stop()
    _running = None


def answer_seconds(world_size: int) -> float:
    """How long a request stays open."""
    return _ANSWER_SECONDS + world_size / _POLLS_PER_SECOND


def _patience() -> float:
    if not (text := os.environ.get("DSBACKEND_HANG_SECONDS")):
        return min(_DEFAULT_PATIENCE, timeout_of(default_process_group()).total_seconds() / 4)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ConfigError(f'DSBACKEND_HANG_SECONDS is "{text}". It should be a number of seconds, or 0 for no reports.')


class Position(NamedTuple):
    """How far a rank has come in its collectives, which include the program's own. It stands still in a hang."""

    collective: str  # The one that the host waits in.
    counts: tuple[int | None, ...]
    statuses: list[GroupStatus]

    @property
    def is_waiting(self) -> bool:
        return bool(self.collective) or any(status.is_pending for status in self.statuses)


class Stall:
    """Decides from a rank's positions when a report is due."""

    def __init__(self, patience: float, timeout: float) -> None:
        self.since = 0.0
        self.is_reported = False
        self._patience = patience
        self._timeout = timeout
        self._position: Position | None = None

    def see(self, position: Position | None, now: float) -> None:
        """None stands for progress."""
        if position and position == self._position:
            return
        if self.is_reported:
            # The pause was healthy and may well recur, as an evaluation on one rank does.
            pause = now - self.since
            self._patience = max(self._patience, min(2 * pause, (pause + self._timeout) / 2))
        self._position = position
        self.since = now
        self.is_reported = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._position and self._position.is_waiting)

    def is_due(self, now: float) -> bool:
        return self.is_waiting and not self.is_reported and now - self.since >= self._patience


class Watchdog:
    def __init__(self, patience: float) -> None:
        world = default_process_group()
        self._world = weakref.ref(world)  # A destroyed group must be free to go, with its store.
        self._rank, self._size = world.rank(), world.size()
        self._pid = os.getpid()
        self.training_thread = threading.get_ident()
        self._look_seconds = patience / _LOOKS
        self._stall = Stall(patience, timeout_of(world).total_seconds())
        self._board = Board()
        self._count = waits.count
        self._progressed_at = self._looked_at = self._polled_at = self._answered_at = time.monotonic()
        self._answered = ""  # The latest request.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dsbackend watchdog", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return self._pid == os.getpid() and dist.is_initialized() and self._world() is dist.group.WORLD

    def stop(self) -> None:
        """It waits, because a thread that returns from torch's C++ while Python exits aborts the process."""
        if self._pid == os.getpid():
            self._stopping.set()
            self._thread.join(_STOP_SECONDS)
            self._board.finish_call(_STOP_SECONDS)

    def position(self) -> Position:
        counts = (waits.count, count_collectives(self._world()))
        return Position(_collective_on_host(self._stack()), counts, flight_recorder.statuses())

    def _run(self) -> None:
        try:
            self._own = Registration(self._board.job, self._rank, self._size, self.training_thread)
            with closing(self._own):
                while self._sleep(_TICK_SECONDS) and self.is_current:
                    self._tick(time.monotonic())
        except Exception as error:
            logger.warning(f"Rank {self._rank} cannot report a hang: {error!r}")

    def _sleep(self, seconds: float) -> bool:
        self._own.beat()
        return not self._stopping.wait(seconds)

    def _tick(self, now: float) -> None:
        if self._count != waits.count:
            self._count = waits.count
            self._progressed_at = self._looked_at = self._polled_at = now
            self._stall.see(None, now)
        is_idle = now - self._progressed_at >= _IDLE_SECONDS
        if self._own.is_asked:
            self._own.answer(self._report_on_request(is_idle))
        if is_idle and self._size > 1 and now - self._polled_at >= self._size / _POLLS_PER_SECOND:
            self._polled_at = now
            with suppress(ConnectionError):
                self._answer(self._board.request())
        if now - self._looked_at >= self._look_seconds:
            self._look()
            if is_idle and self._stall.is_due(now):
                self._report_hang()

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        self._stall.see(self.position(), self._looked_at)

    def _report_hang(self) -> None:
        own, since = self._state(), self._stall.since
        if own.collective and (report := self._gather(_AUTOMATIC, own)) and not self._stopping.is_set():
            self._stall.is_reported = True
            self._look()
            if self._stall.since == since:  # An error, since the Trainer may hide the warnings of all ranks but one.
                logger.error(
                    f"The job has made no progress for {time.monotonic() - since:.0f} s. "
                    f"If this pause is expected, ignore this report.\n{report}"
                )

    def _report_on_request(self, is_idle: bool) -> str:
        if not is_idle:
            return f"The job is making progress: rank {self._rank} has just finished a collective."
        while (report := self._gather("asked", self._state())) is None:
            if not self._sleep(_TICK_SECONDS):
                return "The job is ending."
        seconds = time.monotonic() - self._progressed_at
        return f"Rank {self._rank} has finished none of dsbackend's collectives for {seconds:.0f} s.\n{report}"

    def _gather(self, kind: str, own: RankState) -> str | None:
        """The report on all ranks. None if it is another rank's turn."""
        if self._size == 1:
            return format_report([own])
        request = f"{kind} {secrets.token_hex(8)}"
        try:
            opened = self._board.request(request)
            self._answer(opened)
            if opened != request:
                return None
            states = self._await_answers(request)
            self._board.withdraw(request)
            return format_report(states, range(self._size))
        except ConnectionError:  # The rank that hosts the store may be the one at fault.
            if kind == _AUTOMATIC and not self._speaks_for_host():
                return None
            report = format_report([own, *self._silent_neighbours()])
            return f"{report}\nThe other ranks cannot be asked: the job's store, usually on rank 0, does not answer."

    def _await_answers(self, request: str) -> list[RankState]:
        states: dict[int, RankState] = {}
        deadline = time.monotonic() + answer_seconds(self._size)
        while len(states) < self._size and time.monotonic() < deadline and self._sleep(_TICK_SECONDS):
            states |= {state.rank: state for state in self._board.answers(request)}
            states |= {state.rank: state for state in self._silent_neighbours(known=states)}
        return list(states.values())

    def _answer(self, request: str) -> None:
        now = time.monotonic()
        if request and request != self._answered:
            self._answered, self._answered_at = request, now
            silent = self._silent_neighbours() if self._speaks_for_host() else []
            self._board.answer(request, [*silent, self._state()])
            if request.startswith(_AUTOMATIC):
                self._look()
                self._stall.is_reported = self._stall.is_waiting
        elif request and now - self._answered_at > 3 * answer_seconds(self._size):
            self._board.withdraw(request)  # Its rank has been lost, and has reported nothing.
            self._stall.is_reported &= not request.startswith(_AUTOMATIC)

    def _speaks_for_host(self) -> bool:
        """Of a host's ranks that can answer, the first does so for those that cannot."""
        return all(other.rank > self._rank or other.is_silent for other in self._own.neighbours())

    def _silent_neighbours(self, known: Container[int] = ()) -> list[RankState]:
        others = [other for other in self._own.neighbours() if other.rank not in known]
        return [state for other in others if self._sleep(0) and (state := other.state_if_silent())]

    def _state(self) -> RankState:
        queued = ""
        before = flight_recorder.statuses()
        is_pending = any(status.is_pending for status in before)
        if is_pending and self._sleep(_TICK_SECONDS) and flight_recorder.statuses() == before:
            queued = flight_recorder.oldest_unfinished()
        stack = self._stack()
        on_host = _collective_on_host(stack)
        collective = f"{on_host} ({queued})" if on_host and queued else on_host or queued
        return describe_rank(self._rank, self._pid, stack, collective)

    def _stack(self) -> list[str]:
        """faulthandler keeps no frame alive, and so no tensor. It needs a file, and /tmp may be read-only."""
        has_memfd = hasattr(os, "memfd_create")
        with open(os.memfd_create("stack"), "w+") if has_memfd else tempfile.TemporaryFile("w+") as file:
            faulthandler.dump_traceback(file)
            file.seek(0)
            return parse_stack(file.read(), self.training_thread)


def _collective_on_host(stack: list[str]) -> str:
    # Autograd's threads wait on behalf of the training thread. Ours, as in a background save, do not.
    background = {thread.ident for thread in threading.enumerate() if thread.name.startswith("dsbackend")}
    labels = (label for thread, label in waits.labels.copy().items() if thread not in background)
    return next(labels, "") or torch_collective_in(stack)
