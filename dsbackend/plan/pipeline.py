"""A pipeline's stages and what its schedule costs, from the engine's own partition and timeline."""

from functools import cache
from typing import NamedTuple

from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.partition import partition_balanced
from dsbackend.parallel.pipeline.schedules import Kind, build_schedule
from dsbackend.parallel.pipeline.timeline import simulate
from dsbackend.plan.parts import Part


class Timing(NamedTuple):
    owners: tuple[int, ...]
    idle: float  # In micro-batches, each through all of a stage's layers.
    # By stage, at the moments at which it may be fullest: the micro-batches that await backward, and backward-weight.
    held: list[set[tuple[float, float]]]


def timing_of(schedule: str, num_stages: int, num_micro_batches: int) -> Timing:
    """Once a pipeline is full, more micro-batches change neither its bubble nor, except in GPipe, what it holds."""
    if num_stages == 1:
        return Timing((0,), 0, [{(1, 0)}])
    timing = _simulated(schedule, num_stages, min(num_micro_batches, 2 * num_stages))
    return timing._replace(held=[{(num_micro_batches, 0)}] * num_stages) if schedule == "gpipe" else timing


@cache
def _simulated(name: str, num_stages: int, num_micro_batches: int) -> Timing:
    schedule = build_schedule(name, num_stages, num_micro_batches)
    chunks = len(schedule.owners) // num_stages
    changes = {
        Kind.FORWARD: (1, 0),
        Kind.BACKWARD: (-1, 0),
        Kind.BACKWARD_INPUT: (-1, 1),
        Kind.BACKWARD_WEIGHT: (0, -1),
    }
    held = []
    for actions in schedule.actions:
        moments = [(0.0, 0.0)]
        for action in actions:
            (waiting, deferred), (more_waiting, more_deferred) = moments[-1], changes[action.kind]
            moments.append((waiting + more_waiting / chunks, deferred + more_deferred / chunks))
        held.append({max(moments), max(moments, key=lambda moment: moment[::-1])})
    return Timing(schedule.owners, simulate(schedule).length / (3 * chunks) - num_micro_batches, held)


def stages_of(row: list[Part], owners: tuple[int, ...]) -> list[list[Part]]:
    """Each stage's parts, when `PipelineModule` balances their trained parameters."""
    if len(owners) > len(row):
        raise ConfigError(
            f"This pipeline needs {len(owners)} layers, but the model has only {len(row)} layers to share out. "
            "Use fewer stages or another schedule."
        )
    weights = tuple(part.trained_numel for part in row)
    bounds = _bounds(weights, len(owners))
    stages: list[list[Part]] = [[] for _ in range(max(owners) + 1)]
    for chunk, owner in enumerate(owners):
        stages[owner] += row[bounds[chunk] : bounds[chunk + 1]]
    return stages


@cache
def _bounds(weights: tuple[int, ...], num_chunks: int) -> list[int]:
    return partition_balanced(weights, num_chunks) if num_chunks > 1 else [0, len(weights)]
