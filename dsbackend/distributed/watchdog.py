"""A thread on each rank that reports a hang, long before the timeout. It only looks, and never ends or holds up a job.

A rank that has waited in one collective for too long posts a request in the job's store, and logs the answers. Ranks
look for requests only while they make no progress, so a healthy job sends nothing.
"""

import atexit
import math
import os
import secrets
import threading
import time
import weakref
from contextlib import closing, suppress
from dataclasses import dataclass

import torch.distributed as dist

from dsbackend._torch_private import default_process_group, timeout_of, unfinished_collectives
from dsbackend.device.current import device_in_use, module_of
from dsbackend.distributed.hang_board import Board
from dsbackend.distributed.hang_report import RankState, format_report, torch_collective_in
from dsbackend.distributed.local_ranks import Registration, local_ranks
from dsbackend.distributed.waits import waits
from dsbackend.errors import ConfigError
from dsbackend.log import logger

_ANSWER_SECONDS = 5.0
_TICK_SECONDS = 0.5
_IDLE_SECONDS = 2.0  # Without progress for so long, a rank looks for requests.
_STOP_SECONDS = 10.0
_DEFAULT_PATIENCE = 120.0
_LOOKS = 4  # How often a rank looks at what it waits in, within its patience.
_AUTOMATIC = "automatic"

_running: "Watchdog | None" = None


def watch_for_hangs() -> None:
    """Start the watchdog for torch's default group, unless it runs. Call it from the thread that trains."""
    global _running
    if _running and _running.is_current and _running.training_thread == threading.get_ident():
        return
    stop_watching()
    if patience := _patience():
        _running = Watchdog(patience)


@atexit.register
def stop_watching() -> None:
    global _running
    if _running:
        _running.stop()
    _running = None


def _patience() -> float:
    if not (text := os.environ.get("DSBACKEND_HANG_SECONDS")):
        return min(_DEFAULT_PATIENCE, timeout_of(default_process_group()).total_seconds() / 4)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ConfigError(f'DSBACKEND_HANG_SECONDS is "{text}". It should be a number of seconds, or 0 for no reports.')


@dataclass
class _Stall:
    """One wait that this rank has been seen in."""

    collective: str
    since: float
    is_reported: bool = False


class Watchdog:
    def __init__(self, patience: float) -> None:
        world = default_process_group()
        self._world = weakref.ref(world)  # A destroyed group must be free to go, with its store.
        self._rank, self._size = world.rank(), world.size()
        self._pid = os.getpid()
        self._device = device_in_use()
        self.training_thread = threading.get_ident()
        self._patience = patience
        self._max_patience = max(patience, timeout_of(world).total_seconds() / 2)
        self._board = Board()
        self._count = waits.count
        self._progressed_at = self._looked_at = time.monotonic()
        self._stall: _Stall | None = None
        self._asked = self._answered = ""  # The latest requests.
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

    def _run(self) -> None:
        try:
            self._own = Registration(self._board.job, self._rank, self._size, self.training_thread)
            with closing(self._own):
                self._own.handle_signal()
                while self._sleep(_TICK_SECONDS) and self.is_current:
                    self._tick()
        except OSError as error:
            logger.warning(f"Rank {self._rank} cannot report a hang: {error}")

    def _sleep(self, seconds: float) -> bool:
        self._own.beat()
        return not self._stopping.wait(seconds)

    def _tick(self) -> None:
        now = time.monotonic()
        if self._count != waits.count:
            self._count = waits.count
            self._progressed_at = self._looked_at = now
            self._end_stall(now)
        is_idle = now - self._progressed_at >= _IDLE_SECONDS
        if self._own.is_asked:
            self._own.answer(self._report_on_request(is_idle))
        if now - self._looked_at >= self._patience / _LOOKS:
            self._look(now)
        if not is_idle:
            return
        if self._size > 1:
            self._poll()
        stall = self._stall
        if stall and not stall.is_reported and self._looked_at - stall.since >= self._patience:
            self._report_hang(stall)

    def _look(self, now: float) -> None:
        """The program's own collectives do not count as waits, but the flight recorder numbers them."""
        self._looked_at = now
        collective = self._state().collective
        if self._stall is None or self._stall.collective != collective:
            self._end_stall(now)
            self._stall = _Stall(collective, now) if collective else None

    def _end_stall(self, now: float) -> None:
        if self._stall and self._stall.is_reported:
            # The pause was healthy and may well recur, as an evaluation on one rank does.
            self._patience = min(max(self._patience, 2 * (now - self._stall.since)), self._max_patience)
        self._stall = None

    def _report_hang(self, stall: _Stall) -> None:
        states = self._gather(_AUTOMATIC)
        if states is None:  # Another rank is asking.
            return
        stall.is_reported = True
        if self._count == waits.count and not self._stopping.is_set():
            seconds = time.monotonic() - stall.since
            head = f"The job has made no progress for {seconds:.0f} s. If this pause is expected, ignore this report."
            logger.warning(f"{head}\n{format_report(states, self._size)}")

    def _report_on_request(self, is_idle: bool) -> str:
        if not is_idle:
            return f"The job is making progress: rank {self._rank} has just finished a collective."
        while (states := self._gather("asked")) is None:
            self._poll()
            if not self._sleep(_TICK_SECONDS):
                return "The job is ending."
        seconds = time.monotonic() - self._progressed_at
        head = f"Rank {self._rank} has finished none of dsbackend's collectives for {seconds:.0f} s."
        return f"{head}\n{format_report(states, self._size)}"

    def _gather(self, kind: str) -> list[RankState] | None:
        """The states of all ranks that answer. None while another rank's request is open."""
        self._asked = request = f"{kind} {secrets.token_hex(8)}"
        states = [self._state()]
        if self._size == 1:
            return states
        try:
            if self._board.request(request) != request:
                return None
            self._answer(request)
            deadline = time.monotonic() + _ANSWER_SECONDS
            while len({state.rank for state in states}) < self._size and time.monotonic() < deadline:
                if not self._sleep(_TICK_SECONDS):
                    break
                states = self._board.answers(request)
            self._board.withdraw(request)
        except ConnectionError:  # The rank that hosts the store may be the one at fault.
            states += self._silent_neighbours()
        return states

    def _poll(self) -> None:
        with suppress(ConnectionError):
            request = self._board.request()
            if request and request == self._asked:  # The store failed while this rank was asking.
                self._board.withdraw(request)
            else:
                self._answer(request)

    def _answer(self, request: str) -> None:
        if not request or request == self._answered:
            return
        self._answered = request
        if request.startswith(_AUTOMATIC):
            self._look(time.monotonic())
            if self._stall:
                self._stall.is_reported = True
        self._board.answer(request, [*self._silent_neighbours(), self._state()])

    def _silent_neighbours(self) -> list[RankState]:
        """Of a host's ranks that can answer, the first does so for those that cannot."""
        ranks = [rank for rank in local_ranks() if rank.job == self._board.job and rank.rank != self._rank]
        if any(rank.rank < self._rank and not rank.is_silent for rank in ranks):
            return []
        return [state for rank in ranks if self._sleep(0) and (state := rank.state_if_silent())]

    def _state(self) -> RankState:
        stack = self._own.stack()
        # Autograd's threads wait on behalf of the training thread. Ours, as in a background save, do not.
        background = {thread.ident for thread in threading.enumerate() if thread.name.startswith("dsbackend")}
        labels = (label for thread, label in waits.labels.copy().items() if thread not in background)
        on_host = next(labels, "") or torch_collective_in(stack)
        queued = self._oldest_unfinished()
        return self._own.record.state(stack, f"{on_host} ({queued})" if on_host and queued else on_host or queued)

    def _oldest_unfinished(self) -> str:
        """On a GPU the host runs ahead of a collective that hangs, and stops only at its next wait for the device."""
        if self._device.index is not None:
            module_of(self._device).set_device(self._device)  # Else this thread would open a context on device 0.
        for entry in unfinished_collectives():
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            return f"{entry['profiling_name']} number {number} of process group {entry['process_group'][0]}"
        return ""
