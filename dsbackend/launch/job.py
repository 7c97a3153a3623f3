"""The plan of a job. Every node gets the same one, as JSON where it has to cross machines."""

import json
from dataclasses import asdict, dataclass, field

from dsbackend.launch.resources import Node

DEFAULT_PORT = 29500
STOP_SECONDS = 45  # The agent gives a rank 30 s to end before it kills it.


@dataclass(frozen=True)
class Job:
    nodes: list[Node]
    program: list[str]  # What starts a rank, such as ["python", "-u", "train.py"].
    arguments: list[str]  # The user's, which follow `--local_rank=N`.
    master_addr: str
    master_port: int | None = None  # None: the default port or, on one machine, a free one if that is taken.
    pass_local_rank: bool = True
    max_restarts: int = 0
    bind_cores: bool = False
    cores: list[int] | None = None  # Those to share out; None means all.
    log_folder: str | None = None
    log_level: str = "info"
    variables: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields = json.loads(text)
        return cls(**{**fields, "nodes": [Node(name, tuple(slots)) for name, slots in fields["nodes"]]})
