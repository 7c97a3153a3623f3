"""What a caller can tell the reader of DeepSpeed's files."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dsbackend.sharding.layout import TensorShard

ParameterGroups = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Hints:
    """What a job knows about itself and DeepSpeed's files may not record."""

    groups: ParameterGroups | None = None  # The names of the optimizer's parameters.
    tensor_rank: int = 0
    tensor_degree: int = 1
    tp_shards: dict[str, TensorShard] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    tied_layers: dict[int, str] = field(default_factory=dict)  # The keys of a pipeline's tied layers, by index.
    needs_masters: bool = False  # If so, masters that cannot be named are an error and are not left out.
