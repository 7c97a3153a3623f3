"""When each action of a schedule runs if transfers take no time, and a drawing of that."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.schedules import Action, Kind, Schedule, build_schedule

_MAX_COLUMNS = 110
_MAX_ACTIONS_DRAWN = 200_000


class TimedAction(NamedTuple):
    stage: int
    action: Action
    start: float
    end: float


class Timeline(NamedTuple):
    schedule: Schedule
    timed_actions: list[TimedAction]  # Each comes after all that it depends on.

    @property
    def length(self) -> float:
        return max(timed.end for timed in self.timed_actions)

    @property
    def bubble(self) -> float:
        """The share of all stages' time in which they are idle."""
        busy = sum(timed.end - timed.start for timed in self.timed_actions)
        return 1 - busy / (self.length * len(self.schedule.actions))


def nominal_cost(action: Action) -> float:
    """Forward, backward-input and backward-weight each take one matrix product per weight."""
    return 2 if action.kind is Kind.BACKWARD else 1


def simulate(schedule: Schedule, cost: Callable[[Action], float] = nominal_cost) -> Timeline:
    """Start every action as soon as its stage is free and its inputs exist."""
    waiting = [deque(own) for own in schedule.actions]
    clocks: list[float] = [0] * len(waiting)
    ends: dict[Action, float] = {}
    timed_actions: list[TimedAction] = []
    while any(waiting):
        done_before = len(timed_actions)
        for stage, queue in enumerate(waiting):
            while queue and all(need in ends for need in _needs(queue[0], schedule)):
                action = queue.popleft()
                start = max([clocks[stage], *(ends[need] for need in _needs(action, schedule))])
                clocks[stage] = ends[_result(action)] = start + cost(action)
                timed_actions.append(TimedAction(stage, action, start, clocks[stage]))
        if len(timed_actions) == done_before:
            stuck = "; ".join(f"stage {stage} before {queue[0]}" for stage, queue in enumerate(waiting) if queue)
            raise ConfigError(f"The pipeline schedule deadlocks: {stuck}.")
    return Timeline(schedule, timed_actions)


def peak_activations(schedule: Schedule) -> list[float]:
    """By stage, the most that it holds at once. The unit is one micro-batch in all of the stage's layers."""
    change = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.BACKWARD_INPUT: 0, Kind.BACKWARD_WEIGHT: -1}
    peaks = []
    for stage, actions in enumerate(schedule.actions):
        held = peak = 0
        for action in actions:
            held += change[action.kind]
            peak = max(peak, held)
        peaks.append(peak / schedule.owners.count(stage))
    return peaks


def draw(schedule: str, num_stages: int, num_micro_batches: int) -> str:
    """The timeline as text, with its bubble and each stage's peak activations."""
    if num_stages * num_micro_batches > _MAX_ACTIONS_DRAWN:
        raise ConfigError(
            f"{num_stages} stages x {num_micro_batches} micro-batches is too many to simulate. The limit is "
            f"{_MAX_ACTIONS_DRAWN:,}."
        )
    timeline = simulate(build_schedule(schedule, num_stages, num_micro_batches))
    owners = timeline.schedule.owners
    width = len(str(num_micro_batches - 1)) + 2
    rows = [[".".ljust(width)] * int(timeline.length) for _ in range(num_stages)]
    for stage, action, start, end in timeline.timed_actions:
        letter = action.kind.value if action.chunk == owners.index(stage) else action.kind.value.lower()
        cells = [f"{letter}{action.micro_batch}", *["-"] * int(end - start - 1)]
        rows[stage][int(start) : int(end)] = [cell.ljust(width) for cell in cells]

    lines = [f"{schedule}: {num_stages} stages, {num_micro_batches} micro-batches"]
    for stage, row in enumerate(rows):
        half = _MAX_COLUMNS // width // 2
        shown = row if len(row) <= 2 * half else [*row[:half], "~ ", *row[-half:]]
        lines.append(f"stage {stage:<{len(str(num_stages - 1))}} | {''.join(shown).rstrip()}")
    kinds = {timed.action.kind for timed in timeline.timed_actions}
    legend = [f"{kind.value} {kind.name.lower().replace('_', ' ')}" for kind in Kind if kind in kinds]
    legend.append(". idle")
    if len(owners) > num_stages:
        legend.append("lower case: a stage's second chunk")
    peaks = ", ".join(f"{peak:g}" for peak in peak_activations(timeline.schedule))
    lines += [
        ", ".join(legend),
        f"bubble: {timeline.bubble:.1%} of the time, if backward takes twice as long as forward",
        f"peak activations by stage, in micro-batches: {peaks}",
    ]
    return "\n".join(lines)


def _result(action: Action) -> Action:
    """The chunk before needs only the input's gradient, so a backward-input counts as a backward."""
    return action._replace(kind=Kind.BACKWARD) if action.kind is Kind.BACKWARD_INPUT else action


def _needs(action: Action, schedule: Schedule) -> list[Action]:
    kind, chunk, micro_batch = action
    if kind is Kind.FORWARD:
        return [Action(kind, chunk - 1, micro_batch)] if chunk else []
    if kind is Kind.BACKWARD_WEIGHT:
        return [Action(Kind.BACKWARD, chunk, micro_batch)]
    if chunk == len(schedule.owners) - 1:
        return [Action(Kind.FORWARD, chunk, micro_batch)]
    return [Action(Kind.BACKWARD, chunk + 1, micro_batch)]
