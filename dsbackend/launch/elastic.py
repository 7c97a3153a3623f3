"""One machine's side of a job with `--min_nodes`, on torch's elastic agent.

The agent and its rendezvous gather the nodes that are there, and number their ranks. The ranks are started, signalled
and judged as in any job of ours. Node 0 hosts the rendezvous on the master port, so the job cannot lose that node.
"""

import math
import os
import sys
from collections.abc import Callable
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
from torch.distributed.elastic.rendezvous.api import RendezvousError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from dsbackend.environment import FULL_WORLD_VARIABLE
from dsbackend.errors import CommunicationError
from dsbackend.launch.failure import Failure, Outcome
from dsbackend.launch.job import Job, NodeRanks
from dsbackend.launch.membership import Membership
from dsbackend.launch.pulse import Pulse
from dsbackend.launch.rendezvous import CheckedBackend
from dsbackend.launch.signals import Signals
from dsbackend.launch.store import host_store, wait_for_node_0
from dsbackend.log import logger

_RUN_ID = "dsbackend"
_ANSWER_TIME = timedelta(seconds=60)
_JOIN_SECONDS = 365 * 24 * 3600  # The job waits for its hosts until it is stopped.
_HEARTBEATS = 3  # How many of the rendezvous' own a node may miss.

RunAttempt = Callable[[int, NodeRanks, Membership, Signals], Failure | None]


class _JobEnded(BaseException):
    """It carries the exit status out of the agent's loop."""

    def __init__(self, status: int) -> None:
        self.status = status


def run_elastic_node(job: Job, node_rank: int, port: int, signals: Signals, run_attempt: RunAttempt) -> int:
    """Take part in every attempt that this node is in time for, and return the job's exit status."""
    os.environ[FULL_WORLD_VARIABLE] = str(sum(len(node.slots) for node in job.nodes))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Rank 0 hosts the ranks' store, on a new port each time.
    server = host_store(job.master_addr, port) if node_rank == 0 else None
    if not (server or wait_for_node_0(job.master_addr, port, signals)):
        return Outcome(stop=signals.stop).exit_status
    lost = (
        f"Lost node 0 ({job.nodes[0].name}), which holds the rendezvous, so this node's ranks were stopped. If that "
        "host is down, the job has ended: start it again with another host first, and it resumes from its checkpoint."
    )

    def connect() -> Store:
        return TCPStore(job.master_addr, port, timeout=_ANSWER_TIME)

    try:
        pulse = Pulse(connect(), job.heartbeat_timeout, lost)
        with pulse.beating():
            return _Agent(job, node_rank, signals, connect(), pulse, run_attempt).run_to_end()
    except (RuntimeError, RendezvousError) as error:
        if signals.stop:
            return Outcome(stop=signals.stop).exit_status
        raise CommunicationError(f"{lost} ({str(error).splitlines()[0]})") from None


class _Backend(CheckedBackend):
    """A node that waits for others reads the state once a second, which is its chance to obey a signal."""

    def __init__(self, store: Store, signals: Signals) -> None:
        super().__init__(store, _RUN_ID)
        self._signals = signals
        self.is_joining = True

    def get_state(self) -> Any:
        if self.is_joining and self._signals.stop:
            raise _JobEnded(Outcome(stop=self._signals.stop).exit_status)
        return super().get_state()


class _Agent(SimpleElasticAgent):
    """To torch, every attempt that another follows has failed. `Membership` decides which count as restarts."""

    def __init__(
        self, job: Job, node_rank: int, signals: Signals, store: Store, pulse: Pulse, run_attempt: RunAttempt
    ) -> None:
        assert job.min_nodes is not None
        self._job = job
        self._node_rank = node_rank
        self._signals = signals
        self._job_store = store
        self._pulse = pulse
        self._run_attempt = run_attempt
        self._backend = _Backend(store, signals)
        self._num_attempts = self._num_restarts = 0
        settings = RendezvousParameters(
            "c10d",
            job.master_addr,
            _RUN_ID,
            job.min_nodes,
            len(job.nodes),
            local_addr=f"node {node_rank:06}",  # The rendezvous sorts the nodes by it. Nothing connects to it.
            join_timeout=_JOIN_SECONDS,
            last_call_timeout=math.ceil(job.heartbeat_timeout),
            keep_alive_interval=math.ceil(job.heartbeat_timeout / _HEARTBEATS),
            keep_alive_max_attempt=_HEARTBEATS,
        )
        self._handler = create_handler(store, self._backend, settings)
        num_ranks = len(job.nodes[node_rank].slots)
        spec = WorkerSpec("rank", num_ranks, self._handler, entrypoint=job.program[0], max_restarts=sys.maxsize)
        super().__init__(spec)

    def run_to_end(self) -> int:
        while True:
            try:
                self.run()
            except _JobEnded as ended:
                return ended.status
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
        board, first = worker_group.store, worker_group.workers[0]
        if worker_group.group_rank == 0:
            self._num_attempts += 1
            board.set("attempt", str(self._num_attempts - 1 if self._node_rank == 0 else -1))
        if (attempt := int(board.get("attempt"))) < 0:  # Node 0 was late for this round.
            return RunResult(WorkerState.FAILED)
        place = (worker_group.group_rank, worker_group.group_world_size)
        ranks = NodeRanks(first.global_rank, first.world_size, worker_group.master_port, *place)
        if self._node_rank == 0:
            logger.info("Starting %d ranks on %d of %d hosts.", ranks.world_size, ranks.num_nodes, len(self._job.nodes))
        membership = Membership(
            self._job,
            self._node_rank,
            self._signals,
            ranks=ranks,
            attempt=attempt,
            board=board,
            pulse=self._pulse,
            count_waiting=self._handler.num_nodes_waiting,
        )
        failure = self._run_attempt(attempt, ranks, membership, self._signals)
        verdict = membership.conclude(failure, may_restart=self._num_restarts < self._job.max_restarts)
        if verdict.exit_status is not None:
            raise _JobEnded(verdict.exit_status)
        self._num_restarts += verdict.is_restart
        self._signals.forget_pending()
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        """They have ended, and the next rendezvous follows."""
        self._backend.is_joining = True

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._backend.is_joining = False
