"""One machine's side of a job: it starts the ranks, passes signals on, and starts them again after a failure."""

import math
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from dsbackend.environment import usable_cores
from dsbackend.errors import ConfigError
from dsbackend.launch.coordination import Coordinator
from dsbackend.launch.devices import devices_for
from dsbackend.launch.failure import Exit, Failure, Outcome, first_on_node
from dsbackend.launch.job import DEFAULT_PORT, POLL_SECONDS, Job, NodeRanks
from dsbackend.launch.ports import reserve_master_port
from dsbackend.launch.process import RankProcess
from dsbackend.launch.signals import SPREAD_SECONDS, STOP_SECONDS, Signals
from dsbackend.log import logger
from dsbackend.nccl import order_nccl_launches
from dsbackend.redirect import redirect_variables


def run_node(job: Job, node_rank: int, signals: Signals, *, reports: bool = True) -> int:
    """Run this node's ranks to the job's end, and return the exit status. With `reports`, say why an attempt failed."""
    logger.setLevel(job.log_level.upper())
    os.environ.update(job.variables)
    order_nccl_launches()
    node = _LocalNode(job, node_rank)
    with ExitStack() as held:
        port = held.enter_context(reserve_master_port(job)) if node_rank == 0 else job.master_port or DEFAULT_PORT
        if job.min_nodes:
            from dsbackend.launch.elastic import run_elastic_node  # It imports torch, which takes seconds.

            return run_elastic_node(job, node_rank, port, signals, node.run_attempt)
        coordinator = _coordinator(job, node_rank, port, signals)
        for attempt in range(job.max_restarts + 1):
            if not (node_ranks := coordinator.join()):
                return Outcome(stop=signals.stop).exit_status
            outcome = coordinator.agree_on_outcome(node.run_attempt(attempt, node_ranks, coordinator, signals))
            if reports:
                outcome.report()
            if outcome.stop or not outcome.failure or outcome.failure.is_preemption:
                break
            if reports and attempt < job.max_restarts:
                logger.warning("Starting every rank again (restart %d of %d).", attempt + 1, job.max_restarts)
    return outcome.exit_status


def _coordinator(job: Job, node_rank: int, port: int, signals: Signals) -> Coordinator:
    if len(job.nodes) == 1:
        return Coordinator(job, node_rank, port, signals)
    from dsbackend.launch.store import StoreCoordinator  # It imports torch, which takes seconds.

    return StoreCoordinator(job, node_rank, port, signals)


class _LocalNode:
    def __init__(self, job: Job, node_rank: int) -> None:
        self.job = job
        self.node = job.nodes[node_rank]
        self.variables = _node_variables(job, node_rank)
        self.cores = _share_cores(job, len(self.node.slots))
        self.log_prefix = _log_prefix(job)

    def run_attempt(
        self, attempt: int, node_ranks: NodeRanks, coordinator: Coordinator, signals: Signals
    ) -> Failure | None:
        with tempfile.TemporaryDirectory(prefix="dsbackend-run-") as folder:
            return self._run_ranks(attempt, node_ranks, coordinator, signals, Path(folder))

    def _run_ranks(
        self, attempt: int, node_ranks: NodeRanks, coordinator: Coordinator, signals: Signals, folder: Path
    ) -> Failure | None:
        ranks: dict[int, RankProcess] = {}
        is_success = False
        try:
            for local_rank in range(len(self.node.slots)):
                ranks[node_ranks.first_rank + local_rank] = self._start(local_rank, attempt, node_ranks, folder)
            failure = self._supervise(ranks, coordinator, signals)
            is_success = not (failure or signals.stop or any(rank.exit_code != 0 for rank in ranks.values()))
        finally:
            if not is_success:
                for rank in ranks.values():
                    rank.kill()
        if not all(rank.wait(STOP_SECONDS / 3) for rank in ranks.values()):
            return Failure(f"A rank on {self.node.name}", 1, time.time(), "It is stuck inside the kernel or a driver.")
        return failure

    def _start(self, local_rank: int, attempt: int, node_ranks: NodeRanks, folder: Path) -> RankProcess:
        job = self.job
        rank = node_ranks.first_rank + local_rank
        variables = {
            **self.variables,
            **dict.fromkeys(["RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(node_ranks.world_size)),
            **dict.fromkeys(["CROSS_RANK", "GROUP_RANK"], str(node_ranks.node_rank)),
            **dict.fromkeys(["CROSS_SIZE", "GROUP_WORLD_SIZE"], str(node_ranks.num_nodes)),
            "LOCAL_RANK": str(local_rank),
            "MASTER_ADDR": node_ranks.master_addr,
            "MASTER_PORT": str(node_ranks.master_port),
            "TORCHELASTIC_RESTART_COUNT": str(attempt),
        }
        return RankProcess(
            [*job.program, *([f"--local_rank={local_rank}"] if job.pass_local_rank else []), *job.arguments],
            {**os.environ, **variables},
            cores=self.cores[local_rank] if self.cores else None,
            log_file=f"{self.log_prefix}_rank{rank}.log" if self.log_prefix else None,
            records_folder=folder / str(rank),
        )

    def _supervise(self, ranks: dict[int, RankProcess], coordinator: Coordinator, signals: Signals) -> Failure | None:
        """Return this node's first failure, when the ranks have ended or their time is up."""
        host = self.node.name if len(self.job.nodes) > 1 else None
        exception_files = {number: rank.exception_file for number, rank in ranks.items()}
        exits: dict[int, Exit] = {}
        cause = None
        kill_at = math.inf
        while True:
            running = [number for number, rank in ranks.items() if rank.poll(is_stopping=bool(signals.stop))]
            if exits or kill_at == math.inf:  # Ranks that were stopped for another node's failure are not to blame.
                now = time.time()
                exits = {number: Exit(rank.exit_code, now) for number, rank in ranks.items() if rank.exit_code} | exits
            if running and time.monotonic() >= min(kill_at, signals.kill_at, coordinator.kill_at):
                logger.warning("Killing the ranks that have not ended in time: %s.", ", ".join(map(str, running)))
                running = []
            if not running:
                return first_on_node(exits, exception_files, host)

            for signal_number, arrival in signals.take(min_age=SPREAD_SECONDS):
                for rank in ranks.values():
                    if not rank.has_caught(signal_number, since=arrival - SPREAD_SECONDS):
                        rank.send(signal_number)
            elsewhere = coordinator.failure_elsewhere()
            cause = cause or (first_on_node(exits, exception_files, host) if exits else elsewhere)
            may_be_saving = signals.stop or (cause and not cause.is_crash and time.monotonic() < signals.saving_until)
            if cause and not may_be_saving and kill_at == math.inf:
                kill_at = time.monotonic() + STOP_SECONDS
                for rank in ranks.values():
                    rank.send(signal.SIGTERM)
            time.sleep(POLL_SECONDS)


def _node_variables(job: Job, node_rank: int) -> dict[str, str]:
    """DeepSpeed's variables and torchrun's."""
    node = job.nodes[node_rank]
    variables = {
        **dict.fromkeys(["LOCAL_SIZE", "LOCAL_WORLD_SIZE"], str(len(node.slots))),
        "ROLE_NAME": "rank",
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        "TORCHELASTIC_RUN_ID": "dsbackend",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 hosts the store, wherever the script chooses.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if devices := devices_for(node):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    if "OMP_NUM_THREADS" not in os.environ and (len(node.slots) > 1 or job.cores):
        # Otherwise every rank starts a thread for each core of the machine.
        variables["OMP_NUM_THREADS"] = str(max(1, len(job.cores or usable_cores()) // len(node.slots)))
    return {**variables, **redirect_variables(os.environ)}


def _share_cores(job: Job, num_ranks: int) -> list[list[int]] | None:
    if not job.bind_cores:
        return None
    if sys.platform != "linux":
        raise ConfigError("--bind_cores_to_rank works only on Linux.")
    usable = usable_cores()
    cores = job.cores or usable
    if unusable := sorted(set(cores) - set(usable)):
        raise ConfigError(f"--bind_core_list names core {unusable[0]}, but this process may use only {usable}.")
    if not (share := len(cores) // num_ranks):
        raise ConfigError(f"--bind_cores_to_rank needs a core for each of {num_ranks} ranks, and has {len(cores)}.")
    return [cores[index * share : (index + 1) * share] for index in range(num_ranks)]


def _log_prefix(job: Job) -> str | None:
    if not job.log_folder:
        return None
    try:
        Path(job.log_folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--enable_each_rank_log cannot make {job.log_folder}: {error.strerror}.") from None
    return os.path.join(job.log_folder, time.strftime("%Y%m%d%H%M%S"))
