"""The plan of a job. Every node gets the same one, as JSON where it has to cross machines."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from dsbackend.launch.resources import Node

DEFAULT_PORT = 29500
DEFAULT_SHUTDOWN_TIMEOUT = 600
DEFAULT_HEARTBEAT_TIMEOUT = 30
POLL_SECONDS = 0.05
NODE_STOP_SECONDS = 45  # For a node to end: the time that it gives its ranks, and some to spare.


@dataclass(frozen=True)
class Job:
    nodes: list[Node]
    program: list[str]  # What starts a rank, such as ["python", "-u", "train.py"].
    arguments: list[str]  # The user's, which follow `--local_rank=N`.
    master_addr: str
    master_port: int | None = None  # None: the default port or, on one machine, a free one if that is taken.
    pass_local_rank: bool = True
    max_restarts: int = 0
    min_nodes: int | None = None  # None: the job needs all of its nodes.
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT  # With `min_nodes`: seconds until a silent node is lost.
    rendezvous_dir: str = "."  # With `min_nodes`: where the nodes settle which of them leads.
    is_relaunch: bool = False  # With `min_nodes` and ssh: this node has been started before.
    shutdown_timeout: float = DEFAULT_SHUTDOWN_TIMEOUT  # Seconds from SIGTERM to SIGKILL.
    bind_cores: bool = False
    cores: list[int] | None = None  # Those to share out; None means all.
    log_folder: str | None = None
    log_level: str = "info"
    variables: dict[str, str] = field(default_factory=dict)
    launching_host: str = ""  # With ssh: the machine where the command was given, and the devices granted there.
    launching_devices: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields = json.loads(text)
        nodes = [Node(name, tuple(slots), by_number) for name, slots, by_number in fields["nodes"]]
        return cls(**{**fields, "nodes": nodes})


class NodeRanks(NamedTuple):
    """Where one node's ranks stand in the job."""

    first_rank: int
    world_size: int
    master_addr: str
    master_port: int
    node_rank: int  # Among the nodes that take part.
    num_nodes: int
