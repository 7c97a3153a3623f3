"""A schedule with its sends and receives put in: the steps that each stage takes.

On NCCL a send blocks until its receive is posted, and a rank's operations run in order, so two stages that order their
transfers differently deadlock. Therefore all actions and transfers of all stages are put in one order, by when they end
on the schedule's timeline, and each stage takes its own steps in that order. A receive thereby comes before the action
that is running when its message is made, and overlaps it.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from dsbackend.parallel.pipeline.schedules import Action, Kind, Schedule
from dsbackend.parallel.pipeline.timeline import simulate


class MessageKind(Enum):
    """An activation appears twice in a program. See Note [Activations of unknown size]."""

    ACTIVATION = auto()  # As soon as it is made, if it has the size that both stages expect.
    LATE_ACTIVATION = auto()  # Otherwise just before it is needed, when the receiver has read its description.
    GRADIENT = auto()


class Message(NamedTuple):
    kind: MessageKind
    link: int  # Link n joins chunk n to chunk n + 1.
    micro_batch: int


class Send(NamedTuple):
    message: Message
    peer: int


class Receive(NamedTuple):
    message: Message
    peer: int


Step = Action | Send | Receive


class _Position(NamedTuple):
    """A step's position in the order of all steps. Both ends of a transfer have the same position."""

    time: float
    precedes_start: bool  # What an action needs comes after all that ends at the time of its start.
    stage: int
    follows_end: bool  # What an action has made is sent right after it.


def build_programs(schedule: Schedule) -> list[list[Step]]:
    """Each stage's steps. Chunks that follow one another on one stage need no transfer."""
    owners = schedule.owners
    ordered: list[list[tuple[_Position, Step]]] = [[] for _ in schedule.actions]

    def transfer(position: _Position, message: Message, source: int, target: int) -> None:
        if owners[source] != owners[target]:
            ordered[owners[source]].append((position, Send(message, owners[target])))
            ordered[owners[target]].append((position, Receive(message, owners[source])))

    for stage, action, start, end in simulate(schedule).timed_actions:
        kind, chunk, micro_batch = action
        before, after = _Position(start, True, stage, False), _Position(end, False, stage, True)
        ordered[stage].append((_Position(end, False, stage, False), action))
        if kind is Kind.FORWARD and chunk + 1 < len(owners):
            transfer(after, Message(MessageKind.ACTIVATION, chunk, micro_batch), chunk, chunk + 1)
        if kind is Kind.FORWARD and chunk > 0:
            transfer(before, Message(MessageKind.LATE_ACTIVATION, chunk - 1, micro_batch), chunk - 1, chunk)
        if kind in (Kind.BACKWARD, Kind.BACKWARD_INPUT) and chunk > 0:
            transfer(after, Message(MessageKind.GRADIENT, chunk - 1, micro_batch), chunk, chunk - 1)
    return [[step for _, step in sorted(own, key=lambda pair: pair[0])] for own in ordered]


def receiving_early(program: Sequence[Step]) -> list[Step]:
    """The program with each receive moved up, to before the wait for the previous message of its kind and link.

    Gloo sends nothing until the receiver says that it is ready, and on a slow link that word queues behind the
    receiver's own sends. So a stage says it a whole micro-batch ahead, for one more buffer. Only a transport that
    matches messages by their tags allows this, because the two ends no longer post them in one order.
    """
    places = {step: index for index, step in enumerate(program)}

    def place(step: Step) -> float:
        if not isinstance(step, Receive) or step.message.kind is MessageKind.LATE_ACTIVATION:
            return places[step]
        kind, link, micro_batch = step.message
        if kind is MessageKind.ACTIVATION:
            previous = Receive(Message(MessageKind.LATE_ACTIVATION, link, micro_batch - 1), step.peer)
            earliest = places.get(previous, 0) - 0.5
        else:
            backwards = (Action(each, link, micro_batch - 1) for each in (Kind.BACKWARD, Kind.BACKWARD_INPUT))
            has_size = places[Action(Kind.FORWARD, link, micro_batch)] + 0.5
            earliest = max(has_size, *(places.get(action, 0) - 0.5 for action in backwards))
        return min(earliest, places[step])

    return sorted(program, key=place)
