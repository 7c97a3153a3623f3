"""One machine's side of a job: its ranks under torch's elastic agent, started again after a failure if allowed."""

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException

from dsbackend.errors import CommunicationError, ConfigError
from dsbackend.launch import rank, startup
from dsbackend.launch.coordination import Coordinator, OtherNodeFailed
from dsbackend.launch.failure import Failure, first_on_node
from dsbackend.launch.job import Job
from dsbackend.launch.resources import gpus_are_hidden
from dsbackend.log import logger
from dsbackend.swap import swap_variables


class _Agent(LocalElasticAgent):
    def _exit_barrier(self) -> None:
        """`Coordinator.agree_on_outcome` takes its place: it also notices a node that fails after this one is done."""


def run_node(job: Job, node_rank: int, *, reports: bool = True) -> int:
    """Run this node's ranks to the job's end, and return the exit status. With `reports`, say why an attempt failed."""
    _set_log_level(job.log_level)
    os.environ.update(job.variables)
    os.environ.update(_node_variables(job, node_rank))
    # Until there are ranks to stop, Ctrl-C ends this process at once, even while it waits inside torch for node 0.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cores = _share_cores(job, len(job.nodes[node_rank].slots))
    log_prefix = _log_prefix(job)
    coordinator = Coordinator(job, node_rank)
    try:
        for attempt in range(job.max_restarts + 1):
            with tempfile.TemporaryDirectory(prefix="dsbackend-run-") as folder:
                own = _run_attempt(coordinator, attempt, cores, log_prefix, Path(folder))
            if not (failure := coordinator.agree_on_outcome(own)):
                return 0
            if reports:
                logger.error("%s", failure.describe())
                if attempt < job.max_restarts:
                    logger.warning("Starting every rank again (restart %d of %d).", attempt + 1, job.max_restarts)
    except SignalException as stop:
        return 128 + stop.sigval
    except DistError:
        raise CommunicationError(
            f"Lost the launcher on node 0 ({job.nodes[0].name}), so this node's ranks were stopped."
        ) from None
    return failure.exit_status if failure else 0


def _run_attempt(
    coordinator: Coordinator, attempt: int, cores: list[list[int]] | None, log_prefix: str | None, folder: Path
) -> Failure | None:
    job, node = coordinator.job, coordinator.job.nodes[coordinator.rank]
    first_rank = sum(len(earlier.slots) for earlier in job.nodes[: coordinator.rank])
    notes = {first_rank + index: folder / f"exception-{index}" for index in range(len(node.slots))}
    plans = [
        rank.RankPlan(
            command=[*job.program, *([f"--local_rank={index}"] if job.pass_local_rank else []), *job.arguments],
            variables={
                "TORCHELASTIC_RESTART_COUNT": str(attempt),
                "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
                "PYTHONPATH": os.pathsep.join([*startup.__path__, os.environ["PYTHONPATH"]]),
                "DSBACKEND_EXCEPTION_NOTE": str(note),
            },
            cores=cores[index] if cores else None,
            log_file=f"{log_prefix}_rank{global_rank}.log" if log_prefix else None,
        )
        for index, (global_rank, note) in enumerate(notes.items())
    ]
    (folder / "ranks.json").write_text(json.dumps(plans))

    spec = WorkerSpec(
        role="rank",
        local_world_size=len(node.slots),
        entrypoint=sys.executable,
        args=("-I", "-S", rank.__file__, str(folder / "ranks.json")),
        rdzv_handler=coordinator,
        max_restarts=0,
    )
    agent = _Agent(spec, logs_specs=DefaultLogsSpecs(log_dir=str(folder)))
    host = node.name if len(job.nodes) > 1 else None
    result = None
    try:
        result = agent.run()
    except OtherNodeFailed:
        return first_on_node({}, notes, host)
    finally:
        if result is None or result.is_failed():
            _kill_leftovers(agent)
    if not result.is_failed():
        return None
    if not result.failures:  # The agent gives up on a rank that no signal can reach.
        return Failure(f"A rank on {node.name}", 1, time.time(), "It is stuck inside the kernel or a driver.")
    return first_on_node(result.failures, notes, host)


def _kill_leftovers(agent: _Agent) -> None:
    """A rank leads a process group. Its children may outlive it, and a second Ctrl-C cuts the clean-up short."""
    for worker in agent.get_worker_group().workers:
        if worker.id:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.id, signal.SIGKILL)


def _node_variables(job: Job, node_rank: int) -> dict[str, str]:
    slots = job.nodes[node_rank].slots
    variables = {"LOCAL_SIZE": str(len(slots)), "CROSS_RANK": str(node_rank), "CROSS_SIZE": str(len(job.nodes))}
    if not gpus_are_hidden():
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
    if "OMP_NUM_THREADS" not in os.environ and (len(slots) > 1 or job.cores):
        # Otherwise every rank starts a thread for each core of the machine.
        variables["OMP_NUM_THREADS"] = str(max(1, len(job.cores or _usable_cores()) // len(slots)))
    return {**variables, **swap_variables(os.environ)}


def _usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def _share_cores(job: Job, num_ranks: int) -> list[list[int]] | None:
    if not job.bind_cores:
        return None
    if sys.platform != "linux":
        raise ConfigError("--bind_cores_to_rank works only on Linux.")
    usable = _usable_cores()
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


def _set_log_level(level: str) -> None:
    logger.setLevel(level.upper())
    # The agent's own account of a failure blames whichever rank it saw end first.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.INFO if level == "debug" else logging.CRITICAL)
