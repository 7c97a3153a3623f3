"""One machine's side of a job with `--min_nodes`, on torch's elastic agent.

The agent and its rendezvous gather the nodes that are there, and number their ranks. The ranks are started, signalled
and judged as in any job of ours. The leader hosts the rendezvous, and if it is lost the others choose a new one.
"""

import gc
import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import Store, TCPStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.api import RendezvousConnectionError, RendezvousError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from dsbackend.environment import FULL_WORLD_VARIABLE
from dsbackend.errors import CommunicationError
from dsbackend.launch.failure import Failure, Outcome
from dsbackend.launch.job import Job, NodeRanks
from dsbackend.launch.lease import Leader, Lease
from dsbackend.launch.membership import Membership, Verdict
from dsbackend.launch.pulse import Pulse
from dsbackend.launch.rendezvous import CheckedBackend
from dsbackend.launch.signals import Signals
from dsbackend.launch.store import host_store
from dsbackend.log import logger

_RUN_ID = "dsbackend"
_ANSWER_TIME = timedelta(seconds=60)
_JOIN_SECONDS = 365 * 24 * 3600  # The job waits for its hosts until it is stopped.
_HEARTBEATS = 3  # How many of the rendezvous' own a node may miss.

RunAttempt = Callable[[int, NodeRanks, Membership, Signals], Failure | None]


class _TermEnded(BaseException):
    """It carries the last verdict under one leader out of the agent's loop."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass
class _Node:
    """What outlasts a leader."""

    job: Job
    rank: int
    signals: Signals
    run_attempt: RunAttempt
    num_attempts: int = 0
    num_restarts: int = 0


def run_elastic_node(job: Job, node_rank: int, port: int, signals: Signals, run_attempt: RunAttempt) -> int:
    """Take part in every attempt that this node is in time for, and return the job's exit status."""
    os.environ[FULL_WORLD_VARIABLE] = str(sum(len(node.slots) for node in job.nodes))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Rank 0 hosts the ranks' store, on a new port each time.
    node = _Node(job, node_rank, signals, run_attempt)
    lease = Lease(job, node_rank, port)
    while leader := lease.find_leader(signals):
        verdict = _run_term(node, leader, lease)
        gc.collect()  # That ends the heartbeat thread of its rendezvous.
        if verdict.needs_leader:
            lease.release()
        else:
            lease.remove()
        if verdict.exit_status is not None:
            return verdict.exit_status
        if not (lease.may_lead or signals.stop):
            logger.warning(
                "This host has not seen the leader's writes in %s, so it cannot take over, and waits for the first "
                "host. Name a folder that all hosts share with --rendezvous_dir.",
                lease.folder.absolute(),
            )
    return Outcome(stop=signals.stop).exit_status


def _run_term(node: _Node, leader: Leader, lease: Lease) -> Verdict:
    """Take part in the job for as long as this leader lasts."""
    name, timeout = node.job.nodes[leader.node_rank].name, node.job.heartbeat_timeout
    if leader.node_rank == node.rank:
        server = host_store(leader.address, leader.port)  # It listens until this function returns.
        leader = leader._replace(port=server.port)
        lease.announce(leader)
        if node.rank > 0:
            logger.warning("%s takes over the rendezvous, at %s:%d.", name, leader.address, leader.port)

    def connect() -> Store:
        store = TCPStore(leader.address, leader.port, timeout=timedelta(seconds=timeout))
        store.set_timeout(_ANSWER_TIME)
        return store

    pulse = Pulse(connect, leader.port, lease, timeout)
    try:
        with pulse.beating():
            return _Agent(node, leader, connect(), pulse).run_to_end()
    except (RuntimeError, RendezvousConnectionError) as error:
        if pulse.has_lost_lease:
            logger.warning("%s could not renew its lease in %s, and has stopped its ranks.", name, lease.folder)
        elif leader.node_rank == node.rank:
            raise CommunicationError(f"The rendezvous on this host has failed: {error}") from error
        elif not node.signals.stop:
            logger.warning("Lost %s, which held the rendezvous.", name)
        return Verdict(needs_leader=True)
    except RendezvousError as error:
        raise CommunicationError(f"The rendezvous on {name} has failed: {error}") from error


class _Backend(CheckedBackend):
    """A node that waits for others reads the state once a second, which is its chance to obey a signal."""

    def __init__(self, store: Store, signals: Signals) -> None:
        super().__init__(store, _RUN_ID)
        self._signals = signals
        self.is_joining = True

    def get_state(self) -> Any:
        if self.is_joining and self._signals.stop:
            raise _TermEnded(Verdict(Outcome(stop=self._signals.stop).exit_status, needs_leader=True))
        return super().get_state()


class _Agent(SimpleElasticAgent):
    """To torch, every attempt that another follows has failed. `Membership` decides which count as restarts."""

    def __init__(self, node: _Node, leader: Leader, store: Store, pulse: Pulse) -> None:
        job = node.job
        assert job.min_nodes is not None
        self._node = node
        self._leader = leader
        self._is_leader = leader.node_rank == node.rank
        self._job_store = store
        self._pulse = pulse
        self._backend = _Backend(store, node.signals)
        settings = RendezvousParameters(
            "c10d",
            leader.address,
            _RUN_ID,
            job.min_nodes,
            len(job.nodes),
            # The rendezvous sorts the nodes by this, which puts the leader first. Nothing connects to it.
            local_addr="leader" if self._is_leader else f"node {node.rank:06}",
            join_timeout=_JOIN_SECONDS,
            last_call_timeout=math.ceil(job.heartbeat_timeout),
            keep_alive_interval=math.ceil(job.heartbeat_timeout / _HEARTBEATS),
            keep_alive_max_attempt=_HEARTBEATS,
        )
        self._handler = create_handler(store, self._backend, settings)
        num_ranks = len(job.nodes[node.rank].slots)
        spec = WorkerSpec("rank", num_ranks, self._handler, entrypoint=job.program[0], max_restarts=sys.maxsize)
        super().__init__(spec)

    def run_to_end(self) -> Verdict:
        while True:
            try:
                self.run()
            except _TermEnded as ended:
                return ended.verdict
            except RuntimeError:
                # A node may be lost while the ranks are being numbered. If it is the store, this call raises too.
                self._job_store.num_keys()
                logger.warning("A host was lost just after it had joined. Gathering the hosts again.", exc_info=True)
                self._backend.is_joining = True

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        """The ranks live within `_monitor_workers`, so torch has no processes to keep track of."""
        self._backend.is_joining = False
        return {}

    def _monitor_workers(self, worker_group: Any) -> RunResult:
        """The types of a `WorkerGroup` are those from before its rendezvous."""
        node, board, first = self._node, worker_group.store, worker_group.workers[0]
        place, num_nodes = worker_group.group_rank, worker_group.group_world_size
        if (attempt := self._agree_on_attempt(board, place, num_nodes)) is None:
            return RunResult(WorkerState.FAILED)
        master = self._leader.address, worker_group.master_port
        ranks = NodeRanks(first.global_rank, first.world_size, *master, place, num_nodes)
        if self._is_leader:
            logger.info("Starting %d ranks on %d of %d hosts.", ranks.world_size, num_nodes, len(node.job.nodes))
        membership = Membership(
            node.job,
            node.rank,
            node.signals,
            ranks=ranks,
            attempt=attempt,
            store=self._job_store,
            board=board,
            pulse=self._pulse,
            count_waiting=self._handler.num_nodes_waiting,
        )
        self._pulse.has_all_nodes = num_nodes == len(node.job.nodes)
        try:
            failure = node.run_attempt(attempt, ranks, membership, node.signals)
            verdict = membership.conclude(failure, may_restart=node.num_restarts < node.job.max_restarts)
        finally:
            self._pulse.has_all_nodes = False
            node.signals.forget_pending()
        if verdict.exit_status is not None or verdict.needs_leader:
            raise _TermEnded(verdict)
        node.num_restarts += verdict.is_restart
        return RunResult(WorkerState.FAILED)

    def _agree_on_attempt(self, board: Store, place: int, num_nodes: int) -> int | None:
        """Its number, or None if the leader was late for this round. A leader may be new, so all nodes are asked."""
        node = self._node
        own = [self._is_leader, node.num_attempts, node.num_restarts, node.job.is_relaunch]
        board.set(f"history/{place}", json.dumps(own))
        histories = map(json.loads, board.multi_get([f"history/{each}" for each in range(num_nodes)]))
        are_leaders, attempts, restarts, are_relaunched = zip(*histories, strict=True)
        if not any(are_leaders):
            return None
        attempt: int = max(*attempts, int(all(are_relaunched)))  # Scripts take attempt 0 for a fresh start.
        node.num_attempts, node.num_restarts = attempt + 1, max(restarts)
        return attempt

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        """They have ended, and the next rendezvous follows."""
        self._backend.is_joining = True

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._backend.is_joining = False
