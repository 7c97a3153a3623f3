"""DeepSpeed's mixture-of-experts layout: a file per expert, and optimizer state under each rank's local numbers."""

import re
from collections import defaultdict
from typing import Any

from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.model import Weights
from dsbackend.checkpoint.deepspeed_format.tag_folder import TagFolder
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Shape

_EXPERT = re.compile(r"(?P<layer>.*deepspeed_moe\.)experts\.deepspeed_experts\.(?P<number>\d+)\.")


def add_experts(folder: TagFolder, model: Archive, model_rank: int, weights: Weights) -> None:
    """Add all experts, each layer's after its gate, which is the order of the model's parameters."""
    counts = model["num_experts"]
    if isinstance(counts, list):
        files = (f"layer_{layer}_expert_{number}" for layer, count in enumerate(counts) for number in range(count))
    else:
        files = (f"expert_{number}" for number in range(counts))
    buffers = {_without_number(name) for name in model.get("buffer_names") or ()}
    dense = list(weights.tensors)
    for file in files:
        expert = folder.open(f"{file}_mp_rank_{model_rank:02d}_model_states.pt")
        weights.add(expert, expert.content, [name for name in expert.content if _without_number(name) in buffers])

    position: dict[str, float] = {name: index for index, name in enumerate(dense)}
    layers = {name: match["layer"] for name in weights.tensors if (match := _EXPERT.match(name))}
    gates = {
        layer: max((position[key] for key in dense if key.startswith(layer)), default=0)
        for layer in set(layers.values())
    }
    position |= {name: gates[layer] + 0.5 for name, layer in layers.items()}
    weights.tensors = dict(sorted(weights.tensors.items(), key=lambda item: position.get(item[0], len(dense))))


def experts_of_rank(weights: Weights, rank: int, degree: int) -> Weights:
    """The dense tensors and one expert-parallel rank's experts. The tensors are shared with `weights`, not copied."""
    counts = _count(weights.tensors)

    def is_held(name: str) -> bool:
        match = _EXPERT.match(name)
        return not match or int(match["number"]) * degree // counts[match["layer"]] == rank

    return Weights({name: tensor for name, tensor in weights.tensors.items() if is_held(name)}, weights.stored)


def expert_shards(
    shapes: dict[str, Shape], shards: list[Archive], num_replicas: int, config: Any
) -> list[tuple[dict[str, Shape], list[Archive]]]:
    """For each expert-parallel rank of one ZeRO group: the parameters under their global names, and their shards."""
    degree = len(shards) // num_replicas
    if degree == 1:
        return [(shapes, shards)]
    per_rank = _count(shapes)
    if not per_rank:
        raise CheckpointError(
            f"{shards[0].path} has a group over {num_replicas} of {len(shards)} ranks, but no experts."
        )
    is_data_first = isinstance(config, dict) and config.get("use_data_before_expert_parallelism")

    def renumber(name: str, rank: int) -> str:
        match = _EXPERT.match(name)
        assert match is not None
        number = rank * per_rank[match["layer"]] + int(match["number"])
        return f"{name[: match.start('number')]}{number}{name[match.end('number') :]}"

    return [
        (
            {renumber(name, rank): shape for name, shape in shapes.items()},
            shards[rank * num_replicas : (rank + 1) * num_replicas] if is_data_first else shards[rank::degree],
        )
        for rank in range(degree)
    ]


def _count(names: dict[str, Any]) -> dict[str, int]:
    counts: dict[str, int] = defaultdict(int)
    for name in names:
        if match := _EXPERT.match(name):
            counts[match["layer"]] = max(counts[match["layer"]], int(match["number"]) + 1)
    return counts


def _without_number(name: str) -> str:
    return re.sub(r"deepspeed_experts\.\d+\.", "", name)
