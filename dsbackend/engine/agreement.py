"""Checking at start-up that the ranks run the same job. If they do not, their collectives would hang or mix data."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn import Parameter

from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.distributed.backends import chosen_transport
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.zero.attributes import full_shape

_LABEL = "`initialize`, which every rank must call"
# What only decides a rank's own logs and files.
_MAY_DIFFER = {
    "nvme_path",
    "pretrained_path",
    "output_path",
    "job_name",
    "output_file",
    "wandb",
    "log_level",
    "steps_per_print",
}


def check_same_config(config: Config, world: Group) -> None:
    facts = {**dict(_flatten(config.model_dump(), "")), "DSBACKEND_TRANSPORT": chosen_transport()}
    if difference := _find_difference(facts, world):
        raise ConfigError(f"The ranks have different configs: {difference}.")


def check_same_model(model: nn.Module, groups: Mapping[Parameter, int], mesh: Mesh) -> None:
    facts = {}
    for position, (name, param) in enumerate(model.named_parameters()):
        role = f"in optimizer group {groups[param]}" if param in groups else "not trained"
        facts[f"parameter {position}"] = f"{name} ({list(full_shape(param))}, {param.dtype}, {role})"
    # Other data-parallel groups, such as other pipeline stages, must stop too.
    if difference := next(
        filter(None, control.all_gather_json(mesh.world, _find_difference(facts, mesh.data), _LABEL)), None
    ):
        raise ConfigError(f"Data-parallel ranks have different models: {difference}.")


def _find_difference(facts: dict[str, str], group: Group) -> str | None:
    digests = control.all_gather_json(group, zlib.crc32(json.dumps(facts, sort_keys=True).encode()), _LABEL)
    odd = next((rank for rank, digest in enumerate(digests) if digest not in (digests[0], None)), None)
    if odd is None:
        return None
    shared = control.all_gather_json(group, facts if group.rank in (0, odd) else None, _LABEL)
    first = shared[0]
    other = shared[odd]
    key = next(key for key in {**first, **other} if first.get(key) != other.get(key))
    return (
        f"{key} is {first.get(key, 'absent')} on rank {group.global_ranks[0]}, "
        f"but {other.get(key, 'absent')} on rank {group.global_ranks[odd]}"
    )


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if key in _MAY_DIFFER:
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, default=lambda other: type(other).__name__)
