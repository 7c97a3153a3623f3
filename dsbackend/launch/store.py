"""Coordinates several nodes through a store that node 0 hosts.

All nodes stop together, agree on the first failure, and start the next attempt together. The master port belongs to
the ranks, so the nodes use it only before the first attempt, to learn the port of their own store.
"""

import json
import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch.distributed import PrefixStore, TCPStore

from dsbackend.errors import CommunicationError
from dsbackend.launch.coordination import Coordinator
from dsbackend.launch.failure import Failure, Outcome, first_of
from dsbackend.launch.job import NODE_STOP_SECONDS, POLL_SECONDS, NodeRanks

JOIN_SECONDS = 900
_ANSWER_SECONDS = 60
_PORT_KEY = "dsbackend/launcher port"
_ADVICE = "Give each machine its own --node_rank, and each job its own --master_port."
_StoreError = RuntimeError  # torch 2.6 does not always raise its subclass, DistError.


class StoreCoordinator(Coordinator):
    _store: TCPStore
    _attempt = -1
    _has_lost_store = False

    @property
    def _board(self) -> PrefixStore:
        """The keys of the present attempt."""
        return PrefixStore(f"attempt {self._attempt}", self._store)

    def join(self) -> NodeRanks | None:
        self._attempt += 1
        bootstrap = None
        if self._attempt == 0 and self.node_rank == 0:
            bootstrap = self._host()
        elif self._attempt == 0 and not self._connect():
            return None
        with self._needs_node_0():
            if self._board.add(f"joined/{self.node_rank}", self.num_ranks) > self.num_ranks:
                raise CommunicationError(
                    f"Node {self.node_rank} has already joined the job at {self.job.master_addr}:{self.master_port}. "
                    + _ADVICE
                )
            self._wait_for_keys(self._keys("joined"))
            del bootstrap  # This closes the master port, where no rank may connect before.
            if self.node_rank == 0 and not self.signals.stop:
                self._board.set("start", "")
            self._wait_for_keys(["start"])
            if self.signals.stop:
                self._post(Outcome(stop=self.signals.stop))
                return None
            # Without a hostfile, each node has counted only its own GPUs.
            counts = [int(count) for count in self._board.multi_get(self._keys("joined"))]
        master = self.job.master_addr, self.master_port
        return NodeRanks(sum(counts[: self.node_rank]), sum(counts), *master, self.node_rank, len(counts))

    def failure_elsewhere(self) -> Failure | None:
        if not self._has_lost_store:
            try:
                return self._early_outcome().failure
            except _StoreError:
                self._has_lost_store = True
        return Failure("The launcher on node 0", 1, time.time(), "It was lost.")

    def agree_on_outcome(self, own: Failure | None) -> Outcome:
        with self._needs_node_0():
            self._post(Outcome(own, self.signals.stop))
            wait_until(lambda: self._have_all_ended() or any(self._early_outcome()) or self.signals.stop, math.inf)
            self._post(Outcome(own, self.signals.stop))  # A signal may have come since.
            began = time.monotonic()
            wait_until(
                lambda: (
                    self._have_all_ended()
                    or time.monotonic() > max(began, self.signals.saving_until) + NODE_STOP_SECONDS
                ),
                math.inf,
            )
            outcomes = [self._read(key) for key in self._keys("outcome") if self._board.check([key])]
            self._board.add("outcomes read", 1)
            if self.node_rank == 0:  # The store ends with this process.
                wait_until(lambda: self._board.add("outcomes read", 0) >= len(outcomes), NODE_STOP_SECONDS)
        failure = first_of(outcome.failure for outcome in outcomes if outcome.failure)
        return Outcome(failure, next((outcome.stop for outcome in outcomes if outcome.stop), None))

    def _host(self) -> TCPStore:
        """Open the nodes' store, and return the one on the master port that leads to it."""
        self._store, bootstrap = (host_store(self.job.master_addr, port) for port in (0, self.master_port))
        bootstrap.set(_PORT_KEY, str(self._store.port))
        return bootstrap

    def _connect(self) -> bool:
        """False if a signal came first."""
        address = self.job.master_addr
        port = self.master_port
        timeout = timedelta(seconds=_ANSWER_SECONDS)
        if not wait_until(lambda: self.signals.stop or is_listening(address, port), JOIN_SECONDS, interval=0.5):
            raise node_0_is_unreachable(address, port)
        if self.signals.stop:
            return False
        try:
            own_port = int(TCPStore(address, port, timeout=timeout).get(_PORT_KEY))
            self._store = TCPStore(address, own_port, timeout=timeout)
        except _StoreError as error:
            raise CommunicationError(
                f"No launcher at {address}:{port} is waiting for this node. {_ADVICE} ({str(error).splitlines()[0]})"
            ) from None
        return True

    @contextmanager
    def _needs_node_0(self) -> Iterator[None]:
        try:
            yield
        except CommunicationError:
            raise
        except _StoreError:
            raise CommunicationError(
                f"Lost the launcher on node 0 ({self.job.nodes[0].name}), so this node's ranks were stopped."
            ) from None

    def _wait_for_keys(self, keys: list[str]) -> None:
        if not wait_until(
            lambda: self._board.check(keys) or self.signals.stop or self._early_outcome().stop, JOIN_SECONDS
        ):
            joined = [self._board.check([key]) for key in self._keys("joined")]
            absent = [node.name for node, has_joined in zip(self.job.nodes, joined, strict=True) if not has_joined]
            raise CommunicationError(f"These nodes have not joined after {JOIN_SECONDS} s: {', '.join(absent)}.")

    def _post(self, outcome: Outcome) -> None:
        self._board.set(f"outcome/{self.node_rank}", json.dumps(outcome))
        if any(outcome):
            self._board.set("ended early", json.dumps(outcome))

    def _read(self, key: str) -> Outcome:
        return Outcome.from_json(self._board.get(key))

    def _early_outcome(self) -> Outcome:
        """That of a node which has failed or been stopped. A signal that stopped it stops this node too."""
        outcome = self._read("ended early") if self._board.check(["ended early"]) else Outcome()
        if outcome.stop and not self.signals.stop:
            self.signals.receive(outcome.stop)
        return outcome

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{node_rank}" for node_rank in range(len(self.job.nodes))]

    def _have_all_ended(self) -> bool:
        return self._board.check(self._keys("outcome"))


def host_store(address: str, port: int) -> TCPStore:
    try:
        timeout = timedelta(seconds=_ANSWER_SECONDS)
        return TCPStore(address, port, is_master=True, timeout=timeout, wait_for_workers=False)
    except _StoreError as error:
        raise CommunicationError(
            f"Cannot listen on {address}:{port}. Check --master_addr, or pick another --master_port. "
            f"({str(error).splitlines()[0]})"
        ) from None


def node_0_is_unreachable(address: str, port: int) -> CommunicationError:
    return CommunicationError(
        f"Cannot reach node 0 at {address}:{port} after {JOIN_SECONDS} s. Check --master_addr and --master_port."
    )


def is_listening(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


def wait_until(condition: Callable[[], object], seconds: float = math.inf, interval: float = POLL_SECONDS) -> bool:
    """Polls, because a blocking wait inside torch would not let a signal through."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(interval)
    return bool(met)
