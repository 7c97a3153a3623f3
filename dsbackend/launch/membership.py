"""One attempt of an elastic job: which nodes are still in it, and what follows it. The leader decides for all."""

import json
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from torch.distributed import Store

from dsbackend.errors import ConfigError
from dsbackend.launch.coordination import Coordinator
from dsbackend.launch.failure import Failure, Outcome, first_of
from dsbackend.launch.job import Job, NodeRanks
from dsbackend.launch.pulse import Pulse
from dsbackend.launch.signals import Signals
from dsbackend.launch.store import wait_until
from dsbackend.log import logger

_GOODBYE_SECONDS = 5
_LOOK_SECONDS = 0.25


class Verdict(NamedTuple):
    exit_status: int | None = None  # None if there is another attempt.
    is_restart: bool = False  # Whether that one counts towards --max_restarts.
    needs_leader: bool = False  # Whether the leader has left, so that the job must find another.


class Membership(Coordinator):
    """`board` holds this attempt's keys. Nodes are numbered by their place in the attempt, and the leader is 0."""

    def __init__(
        self,
        job: Job,
        node_rank: int,
        signals: Signals,
        *,
        ranks: NodeRanks,
        attempt: int,
        store: Store,
        board: Store,
        pulse: Pulse,
        count_waiting: Callable[[], int],
    ) -> None:
        super().__init__(job, node_rank, ranks.master_port, signals)
        self._ranks = ranks
        self._is_leader = ranks.node_rank == 0
        self._attempt = attempt
        self._store = store
        self._board = board
        self._pulse = pulse
        self._count_waiting = count_waiting
        self._lost: set[int] = set()
        self._is_regrouping = False
        self._looked_at = 0.0
        pulse.key = self._pulse_key(ranks.node_rank)
        board.set(f"name/{ranks.node_rank}", job.nodes[node_rank].name)

    def failure_elsewhere(self) -> Failure | None:
        self._follow_nodes()
        return self._read("failed").failure if self._board.check(["failed"]) else None

    def conclude(self, own: Failure | None, may_restart: bool) -> Verdict:
        """Called when this node's ranks have ended. Wait for the other nodes, and return what all do next."""
        if self.kill_at == 0:  # Ranks that were killed for a lost node have not finished, and are not to blame.
            own = Failure("A host", 1, time.time(), "It was lost.")
        self._post(own)
        if self._is_leader:
            verdict = self._decide(may_restart)
            self._board.set("verdict", json.dumps(Verdict(needs_leader=True) if verdict.needs_leader else verdict))
            if verdict.exit_status is not None:  # The store ends with this process.
                others = self._ranks.num_nodes - 1 - len(self._lost)
                wait_until(lambda: self._board.add("gone", 0) >= others, _GOODBYE_SECONDS)
            return verdict
        wait_until(lambda: self.signals.stop or self._board.check(["verdict"]))
        if self.signals.stop:
            self._post(own)
            verdict = Verdict(Outcome(own, self.signals.stop).exit_status)
        else:
            verdict = Verdict(*json.loads(self._board.get("verdict")))
        self._board.add("gone", 1)
        return verdict

    def _decide(self, may_restart: bool) -> Verdict:
        wait_until(self._have_all_ended, interval=_LOOK_SECONDS)
        failure = first_of(outcome.failure for outcome in self._outcomes() if outcome.failure)
        if self._is_too_small(failure):
            assert failure is not None
            logger.warning("%s Waiting for the hosts to change.", failure.traceback.splitlines()[-1].partition(": ")[2])
            wait_until(self._have_nodes_changed, interval=_LOOK_SECONDS)
            failure = None
            if not self.signals.stop:
                return Verdict()
        outcome = Outcome(failure, self.signals.stop)
        # Ranks may exit with 0 after a signal of ours or of a node that leaves, and that is not the end of training.
        if not outcome.stop and (self._is_regrouping or self._has_any_left() or (self._lost and failure)):
            return Verdict()
        outcome.report()
        if failure and may_restart and not (outcome.stop or failure.is_preemption):
            logger.warning("Starting every rank again.")
            return Verdict(is_restart=True)
        # SIGTERM takes away only the hosts that get it.
        others_remain = sum(map(self._has_left, range(1, self._ranks.num_nodes))) < len(self.job.nodes) - 1
        return Verdict(outcome.exit_status, needs_leader=outcome.stop == signal.SIGTERM and others_remain)

    def _follow_nodes(self) -> None:
        """Stop this node's ranks if the nodes change: at once if one is lost, and otherwise with time to save."""
        if time.monotonic() < self._looked_at + _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        if self._is_leader:
            self._look_at_nodes()
        elif self._board.check(["stop"]) and not self.signals.stop:
            self.signals.receive(int(self._board.get("stop")))
        if self._board.check(["lost"]):
            self.kill_at = 0
        elif not self._is_regrouping and self._board.check(["regroup"]):
            self._is_regrouping = True
            self.kill_at = self.signals.ask_ranks_to_end()

    def _look_at_nodes(self) -> None:
        if self.signals.stop and self.signals.stop != signal.SIGTERM:
            self._board.set("stop", str(self.signals.stop))
        for node in set(range(1, self._ranks.num_nodes)) - self._lost:
            if self._pulse.is_silent(self._store, self._pulse_key(node)) and not self._has_left(node):
                self._lost.add(node)
                self._board.set("lost", "")
                name = self._board.get(f"name/{node}").decode() if self._board.check([f"name/{node}"]) else "a host"
                logger.warning("Lost %s, which has been silent for %g s.", name, self.job.heartbeat_timeout)
        if not (self._is_regrouping or self.signals.stop) and self._count_waiting():
            logger.warning("A host is waiting to join, so the ranks are asked to end.")
            self._board.set("regroup", "")

    def _has_left(self, node: int) -> bool:
        return self._board.check([f"outcome/{node}"]) and bool(self._read(f"outcome/{node}").stop)

    def _has_any_left(self) -> bool:
        return any(map(self._has_left, range(1, self._ranks.num_nodes)))

    def _have_all_ended(self) -> bool:
        self._follow_nodes()
        return self._board.check([f"outcome/{node}" for node in range(self._ranks.num_nodes) if node not in self._lost])

    def _have_nodes_changed(self) -> bool:
        self._follow_nodes()
        return bool(self.signals.stop or self._lost or self._is_regrouping or self._has_any_left())

    def _is_too_small(self, failure: Failure | None) -> bool:
        """Whether the ranks have refused their number, which a batch or a parallel degree may not allow."""
        error = f"{ConfigError.__module__}.{ConfigError.__name__}: "
        last_line = failure.traceback.splitlines()[-1] if failure and failure.traceback else ""
        return self._ranks.num_nodes < len(self.job.nodes) and last_line.startswith(error)

    def _outcomes(self) -> list[Outcome]:
        keys = (f"outcome/{node}" for node in range(self._ranks.num_nodes))
        return [self._read(key) for key in keys if self._board.check([key])]

    def _post(self, own: Failure | None) -> None:
        text = json.dumps(Outcome(own, self.signals.stop))
        self._board.set(f"outcome/{self._ranks.node_rank}", text)
        if own:
            self._board.set("failed", text)
        elif self.signals.stop:  # The other nodes' ranks cannot go on without these.
            self._board.set("regroup", "")

    def _read(self, key: str) -> Outcome:
        return Outcome.from_json(self._board.get(key))

    def _pulse_key(self, node: int) -> str:
        return f"pulse/{self._attempt}/{node}"
