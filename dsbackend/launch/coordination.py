"""What a job's nodes tell each other, through the store that node 0 hosts on the master port.

torch's static rendezvous keeps the hostfile's order of nodes, but its nodes restart one by one, on a store that still
holds the last attempt's addresses. This one adds what restarts need: all nodes stop together, agree on the first
failure, and start the next attempt on an empty store.
"""

import json
import math
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from dsbackend.errors import CommunicationError
from dsbackend.launch.failure import Failure, first_of
from dsbackend.launch.job import DEFAULT_PORT, STOP_SECONDS, Job

JOIN_SECONDS = 900
_POLL_SECONDS = 0.05


class OtherNodeFailed(Exception):
    """Raised through the agent, which then stops this node's ranks."""


class Coordinator(StaticTCPRendezvous):
    def __init__(self, job: Job, node_rank: int) -> None:
        self.job = job
        self.control = _open_store(job, node_rank)
        super().__init__(job.master_addr, self.control.port, node_rank, len(job.nodes), "dsbackend", JOIN_SECONDS)
        self.attempt = -1
        self.ranks_store = self.control

    @property
    def board(self) -> PrefixStore:
        """The keys of the present attempt."""
        return PrefixStore(f"dsbackend/attempt {self.attempt}", self.control)

    def next_rendezvous(self) -> RendezvousInfo:
        self.attempt += 1
        if self.rank == 0:
            if self.attempt > 0:
                self.ranks_store = _host_store(self.master_addr, port=0)
            self.board.set("port", str(self.ranks_store.port))
        if self.board.add(f"joined/{self.rank}", 1) > 1:
            raise CommunicationError(
                f"Node {self.rank} has already joined the job at {self.master_addr}:{self.master_port}. "
                "Give each machine its own --node_rank, and each job its own --master_port."
            )
        if not _wait_until(lambda: self._all_have("joined"), JOIN_SECONDS):
            absent = [node.name for rank, node in enumerate(self.job.nodes) if not self.board.check([f"joined/{rank}"])]
            raise CommunicationError(f"These nodes have not joined after {JOIN_SECONDS} s: {', '.join(absent)}.")
        ranks_address = RendezvousStoreInfo(self.master_addr, int(self.board.get("port")))
        return RendezvousInfo(self.board, self.rank, self.world_size, ranks_address)

    def num_nodes_waiting(self) -> int:
        """The agent asks this at every look at its healthy ranks."""
        if self.board.check(["failed"]):
            raise OtherNodeFailed
        return 0

    def agree_on_outcome(self, own: Failure | None) -> Failure | None:
        """Wait until every node's ranks have ended, and return the job's first failure, if any."""
        self.board.set(f"outcome/{self.rank}", json.dumps(own))
        if own:
            self.board.set("failed", "")
        _wait_until(lambda: self._all_have("outcome") or self.board.check(["failed"]), math.inf)
        _wait_until(lambda: self._all_have("outcome"), STOP_SECONDS)

        keys = [key for key in self._keys("outcome") if self.board.check([key])]
        outcomes = [json.loads(self.board.get(key)) for key in keys]
        self.board.add("outcomes read", 1)
        if self.rank == 0:  # The store ends with this process.
            _wait_until(lambda: self.board.add("outcomes read", 0) >= len(keys), STOP_SECONDS)
        return first_of(Failure(*outcome) for outcome in outcomes if outcome)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{rank}" for rank in range(self.world_size)]

    def _all_have(self, kind: str) -> bool:
        return self.board.check(self._keys(kind))


def _open_store(job: Job, node_rank: int) -> TCPStore:
    port = job.master_port or DEFAULT_PORT
    try:
        if node_rank == 0:
            return _host_store(job.master_addr, port)
        return TCPStore(job.master_addr, port, timeout=timedelta(seconds=JOIN_SECONDS))
    except DistError as error:
        if len(job.nodes) == 1 and job.master_port is None:
            return _host_store(job.master_addr, port=0)
        problem = "Cannot listen on" if node_rank == 0 else "Cannot reach node 0 at"
        raise CommunicationError(
            f"{problem} {job.master_addr}:{port}. Check --master_addr, or pick another --master_port. "
            f"({str(error).splitlines()[0]})"
        ) from None


def _host_store(address: str, port: int) -> TCPStore:
    return TCPStore(address, port, is_master=True, timeout=timedelta(seconds=JOIN_SECONDS), wait_for_workers=False)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, because a blocking wait in the store would not let Ctrl-C through."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return met
