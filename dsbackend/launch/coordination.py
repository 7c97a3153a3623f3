"""What a node needs to know of the job's other nodes."""

import math

from dsbackend.launch.failure import Failure, Outcome
from dsbackend.launch.job import Job, NodeRanks
from dsbackend.launch.signals import Signals


class Coordinator:
    """For a job of one node. `StoreCoordinator` does the same for several."""

    def __init__(self, job: Job, node_rank: int, master_port: int, signals: Signals) -> None:
        self.job = job
        self.node_rank = node_rank
        self.master_port = master_port
        self.signals = signals
        self.num_ranks = len(job.nodes[node_rank].slots)
        self.kill_at = math.inf  # When a change of nodes leaves this node's ranks no more time.

    def join(self) -> NodeRanks | None:
        """Wait until every node is ready for the next attempt. None if a signal has stopped the job first."""
        return None if self.signals.stop else NodeRanks(0, self.num_ranks, self.job.master_addr, self.master_port, 0, 1)

    def failure_elsewhere(self) -> Failure | None:
        """Asked while the ranks run. A signal that has stopped another node is added to this node's `signals`."""
        return None

    def agree_on_outcome(self, own: Failure | None) -> Outcome:
        """Wait until every node's ranks have ended, and return how the attempt did."""
        return Outcome(own, self.signals.stop)
