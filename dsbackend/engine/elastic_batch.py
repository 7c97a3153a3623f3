"""Keeping the global batch of a job that `dsbackend run --min_nodes` has started on fewer than all of its hosts.

The errors here are `ConfigError`s, after which that launcher waits for other hosts.
"""

from torch import nn

from dsbackend.config import Config
from dsbackend.engine.clients import is_lightning_module, is_under_accelerate
from dsbackend.environment import full_world_size
from dsbackend.errors import ConfigError


def micro_batch_and_accumulation(
    config: Config, model: nn.Module, batch_ranks: int, world: int, trains: bool = True
) -> tuple[int, int]:
    """The config describes the job on all of its hosts. Only the accumulation follows the ranks that there are."""
    full_world = full_world_size() or world
    if full_world == world:
        return config.batch_sizes(batch_ranks)[1:]
    if trains and (is_under_accelerate() or is_lightning_module(model) or not config.managed_gradient_accumulation):
        raise ConfigError(
            f"The job has {world} of its {full_world} ranks, and cannot keep its global batch, because the engine does "
            "not count the micro-batches: Accelerate or Lightning does, or managed_gradient_accumulation is false."
        )
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    if total is None or micro is None:
        total, micro, _ = config.batch_sizes(batch_ranks * full_world // world)
    return micro, accumulation_for(total, micro, batch_ranks)


def accumulation_for(total: int, micro: int, batch_ranks: int) -> int:
    steps, rest = divmod(total, micro * batch_ranks)
    if rest:
        raise ConfigError(
            f"The global batch of {total} samples cannot be kept with micro-batches of {micro} on {batch_ranks} "
            f"data-parallel ranks, because it is no multiple of {micro * batch_ranks}."
        )
    return steps
