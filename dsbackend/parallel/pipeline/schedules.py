"""Schedules as data: pure functions from stages and micro-batches to each stage's list of actions."""

from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from dsbackend.errors import ConfigError


class Kind(Enum):
    FORWARD = "F"
    BACKWARD = "B"  # Backward-input and backward-weight at once.
    BACKWARD_INPUT = "I"  # The gradient of the chunk's input, which the chunk before it is waiting for.
    BACKWARD_WEIGHT = "W"  # The gradients of the weights, which nobody needs before the update.


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int

    def __str__(self) -> str:
        return f"the {self.kind.name.lower().replace('_', ' ')} of micro-batch {self.micro_batch} in chunk {self.chunk}"


class Schedule(NamedTuple):
    owners: tuple[int, ...]  # The stage of each chunk.
    num_micro_batches: int
    actions: list[list[Action]]  # By stage.

    def forward_only(self) -> "Schedule":
        return self._replace(
            actions=[[action for action in own if action.kind is Kind.FORWARD] for own in self.actions]
        )


NAMES = ("gpipe", "1f1b", "eager_1f1b", "interleaved", "zero_bubble", "dualpipev")
DEFAULT_INTERLEAVING = 2


def build_schedule(
    name: str, num_stages: int, num_micro_batches: int, chunks_per_stage: int = DEFAULT_INTERLEAVING
) -> Schedule:
    """Every schedule takes any number of micro-batches. Only "interleaved" reads `chunks_per_stage`."""
    if name not in NAMES:
        raise ConfigError(f"There is no pipeline schedule {name!r}. Choose one of {', '.join(NAMES)}.")
    sizes = {"stages": num_stages, "micro-batches": num_micro_batches, "chunks per stage": chunks_per_stage}
    for what, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ConfigError(f"A pipeline needs a positive whole number of {what}, and got {size!r}.")
    if name == "interleaved":
        owners = round_robin(num_stages, chunks_per_stage)
        actions = [_interleaved(stage, num_stages, num_micro_batches, chunks_per_stage) for stage in range(num_stages)]
    else:
        owners = v_placement(num_stages) if name == "dualpipev" else round_robin(num_stages, 1)
        order = {
            "gpipe": _gpipe,
            "1f1b": _one_f_one_b,
            "eager_1f1b": _eager_one_f_one_b,
            "zero_bubble": _zero_bubble,
            "dualpipev": _dual_pipe_v,
        }[name]
        actions = [order(stage, num_stages, num_micro_batches) for stage in range(num_stages)]
    return Schedule(owners, num_micro_batches, [list(own) for own in actions])


def round_robin(num_stages: int, chunks_per_stage: int) -> tuple[int, ...]:
    return tuple(range(num_stages)) * chunks_per_stage


def v_placement(num_stages: int) -> tuple[int, ...]:
    return (*range(num_stages), *reversed(range(num_stages)))


def _gpipe(stage: int, num_stages: int, num_micro_batches: int) -> Iterator[Action]:
    for kind in (Kind.FORWARD, Kind.BACKWARD):
        yield from (Action(kind, stage, index) for index in range(num_micro_batches))


def _one_f_one_b(stage: int, num_stages: int, num_micro_batches: int) -> Iterator[Action]:
    """At most `num_stages - stage` micro-batches hold activations at once."""
    actions = list(_gpipe(stage, num_stages, num_micro_batches))
    return _alternate(actions[:num_micro_batches], actions[num_micro_batches:], lead=num_stages - stage)


def _eager_one_f_one_b(stage: int, num_stages: int, num_micro_batches: int) -> Iterator[Action]:
    """1F1B with one more forward ahead for each later stage, so that a stage has work while its messages travel."""
    actions = list(_gpipe(stage, num_stages, num_micro_batches))
    return _alternate(actions[:num_micro_batches], actions[num_micro_batches:], lead=2 * (num_stages - stage) - 1)


def _zero_bubble(stage: int, num_stages: int, num_micro_batches: int) -> Iterator[Action]:
    """ZB-H1 (Qi et al., 2023): 1F1B in which backward-weight lags by `stage` micro-batches, to fill the last bubble.

    No stage holds more micro-batches than the first does under 1F1B.
    """
    deferred: deque[Action] = deque()
    for action in _one_f_one_b(stage, num_stages, num_micro_batches):
        if action.kind is Kind.FORWARD or stage == 0:  # Nobody waits for the first stage's backward-input.
            yield action
            continue
        yield action._replace(kind=Kind.BACKWARD_INPUT)
        deferred.append(action._replace(kind=Kind.BACKWARD_WEIGHT))
        if len(deferred) > stage:
            yield deferred.popleft()
    yield from deferred


def _interleaved(stage: int, num_stages: int, num_micro_batches: int, chunks_per_stage: int) -> Iterator[Action]:
    """Narayanan et al., 2021: micro-batches go in rounds, and a round passes through one chunk after another."""
    num_rounds = max(1, num_micro_batches // num_stages)
    bounds = [-(-num_micro_batches * number // num_rounds) for number in range(num_rounds + 1)]
    rounds = [range(bounds[number], bounds[number + 1]) for number in range(num_rounds)]
    chunks = range(stage, num_stages * chunks_per_stage, num_stages)
    forwards = [Action(Kind.FORWARD, chunk, index) for batch in rounds for chunk in chunks for index in batch]
    backwards = [Action(Kind.BACKWARD, chunk, index) for batch in rounds for chunk in chunks[::-1] for index in batch]
    lead = (chunks_per_stage - 1) * len(rounds[0]) + 2 * (num_stages - 1 - stage) + 1
    return _alternate(forwards, backwards, lead)


def _dual_pipe_v(stage: int, num_stages: int, num_micro_batches: int) -> Iterator[Action]:
    """DeepSeek's DualPipeV. With too few micro-batches to fill it, the missing ones' actions are left out."""
    down, up = stage, 2 * num_stages - 1 - stage  # The chunks on the two arms of the V.
    later, so_far = num_stages - 1 - stage, stage + 1
    f_down, f_up = (Kind.FORWARD, down), (Kind.FORWARD, up)
    b_down, b_up = (Kind.BACKWARD, down), (Kind.BACKWARD, up)
    i_down, i_up = (Kind.BACKWARD_INPUT, down), (Kind.BACKWARD_INPUT, up)
    oldest_w = (Kind.BACKWARD_WEIGHT, -1)
    moves = [
        *[f_down] * (2 * later),
        *[f_down, f_up] * so_far,
        *[i_up, oldest_w, f_up] * later,
        *[f_down, b_up, f_up, b_down] * (max(num_micro_batches - 2 * num_stages, 0) + so_far),
        *[b_up, f_up, b_down] * later,
        *([b_up, b_down] * so_far)[:so_far],
        *([i_up, i_down] * so_far)[so_far:],
        *[oldest_w, i_down] * later,
        *[oldest_w] * so_far,
    ]
    counts = dict.fromkeys([(True, down), (True, up), (False, down), (False, up)], 0)
    deferred: deque[Action] = deque()
    for kind, chunk in moves:
        if kind is Kind.BACKWARD_WEIGHT:
            action = deferred.popleft()
        else:
            action = Action(kind, chunk, counts[kind is Kind.FORWARD, chunk])
            counts[kind is Kind.FORWARD, chunk] += 1
        if kind is Kind.BACKWARD_INPUT:
            deferred.append(action._replace(kind=Kind.BACKWARD_WEIGHT))
        if action.micro_batch < num_micro_batches:
            yield action


def _alternate(forwards: Sequence[Action], backwards: Sequence[Action], lead: int) -> Iterator[Action]:
    yield from forwards[:lead]
    for position, backward in enumerate(backwards):
        yield backward
        yield from forwards[lead + position : lead + position + 1]
