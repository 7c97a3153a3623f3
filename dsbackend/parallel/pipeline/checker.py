"""Checks, by simulation, that a schedule is complete and that its programs cannot deadlock."""

from collections import Counter, deque
from collections.abc import Sequence

from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.program import Message, MessageKind, Receive, Send, Step
from dsbackend.parallel.pipeline.schedules import Action, Kind, Schedule


def check(schedule: Schedule, programs: Sequence[Sequence[Step]], is_training: bool = True) -> None:
    """Raise a ConfigError that says what is wrong, if anything is."""
    _check_complete(schedule, is_training)
    for stage, program in enumerate(programs):
        if [step for step in program if isinstance(step, Action)] != schedule.actions[stage]:
            raise ConfigError(f"The program of stage {stage} does not follow the pipeline schedule.")
        _check_inputs_exist(schedule, stage, program)
    _check_no_deadlock(programs)


def _check_complete(schedule: Schedule, is_training: bool) -> None:
    counts = Counter((stage, action) for stage, own in enumerate(schedule.actions) for action in own)
    wanted: Counter[tuple[int, Action]] = Counter()
    for chunk, stage in enumerate(schedule.owners):
        for micro_batch in range(schedule.num_micro_batches):
            is_split = (stage, Action(Kind.BACKWARD_INPUT, chunk, micro_batch)) in counts
            backward = [Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT] if is_split else [Kind.BACKWARD]
            kinds = [Kind.FORWARD, *backward] if is_training else [Kind.FORWARD]
            wanted.update((stage, Action(kind, chunk, micro_batch)) for kind in kinds)
    for fault, difference in (("lacks", wanted - counts), ("has one too many of", counts - wanted)):
        for stage, action in difference:
            raise ConfigError(f"Stage {stage} of the pipeline schedule {fault} {action}.")


def _check_inputs_exist(schedule: Schedule, stage: int, program: Sequence[Step]) -> None:
    done: set[Action | Message] = set()
    for step in program:
        for need in _needs(step, stage, schedule.owners):
            if need not in done:
                raise ConfigError(f"Stage {stage} of the pipeline schedule comes to {step} before {need}.")
        done.add(step if isinstance(step, Action) else step.message)
        if isinstance(step, Action) and step.kind is Kind.BACKWARD_INPUT:
            done.add(step._replace(kind=Kind.BACKWARD))  # To the chunk before, it is as good as a backward.


def _needs(step: Step, stage: int, owners: Sequence[int]) -> list[Action | Message]:
    """What the stage must have computed, sent or received before this step."""
    if not isinstance(step, Action):
        message_kind, link, index = step.message
        if message_kind is MessageKind.LATE_ACTIVATION:
            return [Message(MessageKind.ACTIVATION, link, index)]
        if message_kind is MessageKind.ACTIVATION:
            return [Action(Kind.FORWARD, link, index)] if isinstance(step, Send) else []
        return [Action(Kind.BACKWARD, link + 1, index) if isinstance(step, Send) else Action(Kind.FORWARD, link, index)]
    kind, chunk, index = step
    if kind is Kind.BACKWARD_WEIGHT:
        return [Action(Kind.BACKWARD_INPUT, chunk, index)]
    if kind is Kind.FORWARD:
        if chunk == 0:
            return []
        is_local = owners[chunk - 1] == stage
        return [Action(kind, chunk - 1, index) if is_local else Message(MessageKind.LATE_ACTIVATION, chunk - 1, index)]
    if chunk == len(owners) - 1:
        return [Action(Kind.FORWARD, chunk, index)]
    is_local = owners[chunk + 1] == stage
    return [Action(Kind.BACKWARD, chunk + 1, index) if is_local else Message(MessageKind.GRADIENT, chunk, index)]


def _check_no_deadlock(programs: Sequence[Sequence[Step]]) -> None:
    """Simulate the strictest transport, where a send or a receive blocks until the peer reaches its counterpart.

    If that does not deadlock, a transport that lets a stage go on sooner cannot either. Programs have no branches, so
    one simulation covers all runs.
    """
    waiting = [deque(program) for program in programs]
    movable = list(range(len(programs)))
    while movable:
        stage = movable.pop()
        queue = waiting[stage]
        while queue and isinstance(queue[0], Action):
            queue.popleft()
        if not queue:
            continue
        step = queue[0]
        assert not isinstance(step, Action)
        theirs = waiting[step.peer]
        counterpart = Receive if isinstance(step, Send) else Send
        if theirs and isinstance(theirs[0], counterpart) and theirs[0] == (step.message, stage):
            queue.popleft()
            theirs.popleft()
            movable += [stage, step.peer]
    if stuck := "; ".join(f"stage {stage} at {queue[0]}" for stage, queue in enumerate(waiting) if queue):
        raise ConfigError(f"The pipeline schedule deadlocks when a send blocks until its receive is posted: {stuck}.")
