"""Schedules, programs and the checker: no ranks and no tensors."""

import subprocess
import sys
from collections import defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.checker import check
from dsbackend.parallel.pipeline.program import MessageKind, Receive, Send, build_programs, receiving_early
from dsbackend.parallel.pipeline.schedules import NAMES, Action, Kind, build_schedule
from dsbackend.parallel.pipeline.timeline import draw, peak_activations, simulate


def prove(name, num_stages, num_micro_batches, chunks_per_stage=2):
    schedule = build_schedule(name, num_stages, num_micro_batches, chunks_per_stage)
    check(schedule, build_programs(schedule))
    check(schedule.forward_only(), build_programs(schedule.forward_only()), is_training=False)


@pytest.mark.parametrize("name", NAMES)
def test_every_small_size_is_complete_and_cannot_deadlock(name):
    for num_stages in range(1, 6):
        for num_micro_batches in range(1, 13):
            prove(name, num_stages, num_micro_batches)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(NAMES), st.integers(1, 12), st.integers(1, 40), st.integers(1, 4))
def test_larger_sizes_are_complete_and_cannot_deadlock(name, num_stages, num_micro_batches, chunks_per_stage):
    prove(name, num_stages, num_micro_batches, chunks_per_stage)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 8), (4, 8), (4, 16), (8, 32)])
def test_bubbles_are_those_of_the_papers(stages, micro_batches):
    def idle(name):
        timeline = simulate(build_schedule(name, stages, micro_batches))
        return timeline.length / timeline.schedule.owners.count(0) - 3 * micro_batches

    assert idle("gpipe") == idle("1f1b") == idle("eager_1f1b") == 3 * (stages - 1)
    assert idle("interleaved") == 3 * (stages - 1) / 2
    assert idle("zero_bubble") == stages - 1
    assert idle("dualpipev") <= stages - 1


@pytest.mark.parametrize("micro_batches", [8, 64])
def test_only_gpipe_holds_more_activations_with_more_micro_batches(micro_batches):
    peaks = {name: peak_activations(build_schedule(name, 4, micro_batches)) for name in NAMES}
    assert peaks["gpipe"] == [micro_batches] * 4
    assert peaks["1f1b"] == [4, 3, 2, 1]
    assert peaks["eager_1f1b"] == [7, 5, 3, 1]
    assert peaks["zero_bubble"] == [4] * 4
    assert peaks["interleaved"] == [5.5, 4.5, 3.5, 2.5]
    assert peaks["dualpipev"] == [4.5] * 4


def test_a_receive_is_posted_an_action_ahead_of_its_use():
    program = build_programs(build_schedule("1f1b", 2, 8))[1]
    for index in range(1, 8):
        posted = program.index(Receive((MessageKind.ACTIVATION, 0, index), 0))
        assert posted < program.index(Action(Kind.BACKWARD, 1, index - 1))


@pytest.mark.parametrize("name", NAMES)
def test_early_receives_keep_their_order_and_hold_few_buffers(name):
    for program in build_programs(build_schedule(name, 3, 7)):
        early = receiving_early(program)
        assert [step for step in early if not is_early(step)] == [step for step in program if not is_early(step)]
        assert most_posted(early) <= max(most_posted(program), 2)


def most_posted(program):
    """The most receives of one kind and link that are not used yet. Actions must use them in the order posted."""
    posted, most = defaultdict(deque), 0
    for step in program:
        if is_early(step):
            kind, link, index = step.message
            posted[kind, link].append(index)
            most = max(most, len(posted[kind, link]))
        elif isinstance(step, Action) and step.kind is not Kind.BACKWARD_WEIGHT:
            is_forward = step.kind is Kind.FORWARD
            key = (MessageKind.ACTIVATION, step.chunk - 1) if is_forward else (MessageKind.GRADIENT, step.chunk)
            assert key not in posted or posted[key].popleft() == step.micro_batch
    assert not any(posted.values())
    return most


def is_early(step):
    return isinstance(step, Receive) and step.message.kind is not MessageKind.LATE_ACTIVATION


def test_a_stage_asks_for_a_gradient_before_its_next_activation_fills_the_link():
    first, last = map(receiving_early, build_programs(build_schedule("1f1b", 2, 8)))
    for index in range(1, 7):
        gradient, activation = (MessageKind.GRADIENT, 0, index), (MessageKind.ACTIVATION, 0, index + 1)
        assert first.index(Receive(gradient, 1)) < first.index(Action(Kind.BACKWARD, 0, index - 1))
        assert last.index(Receive(activation, 0)) < last.index(Action(Kind.FORWARD, 1, index))


def test_the_checker_finds_a_missing_and_a_repeated_action():
    schedule = build_schedule("zero_bubble", 2, 3)
    programs = build_programs(schedule)
    last = schedule.actions[1].pop()
    with pytest.raises(ConfigError, match=r"Stage 1 .* lacks the backward weight of micro-batch 2"):
        check(schedule, programs)
    schedule.actions[1] += [last, last]
    with pytest.raises(ConfigError, match="one too many"):
        check(schedule, programs)


def test_the_checker_finds_sends_that_block_each_other():
    schedule = build_schedule("1f1b", 2, 4)
    programs = build_programs(schedule)
    # Right with buffered sends: stage 1 receives each activation only when it needs it.
    early = Receive((MessageKind.ACTIVATION, 0, 1), 0)
    programs[1].remove(early)
    programs[1].insert(programs[1].index(Receive((MessageKind.LATE_ACTIVATION, 0, 1), 0)), early)
    with pytest.raises(ConfigError, match="deadlocks when a send blocks"):
        check(schedule, programs)


def test_the_checker_finds_a_send_of_what_is_not_yet_made():
    schedule = build_schedule("gpipe", 2, 1)
    programs = build_programs(schedule)
    assert isinstance(programs[0][1], Send)
    programs[0][:2] = programs[0][1::-1]
    with pytest.raises(ConfigError, match="before the forward of micro-batch 0"):
        check(schedule, programs)


def test_actions_that_wait_for_each_other_are_found():
    schedule = build_schedule("gpipe", 2, 2)
    schedule.actions[0][1:3] = schedule.actions[0][2:0:-1]
    with pytest.raises(ConfigError, match="deadlocks: stage 0 before the backward of micro-batch 0"):
        build_programs(schedule)


def test_the_drawing():
    lines = draw("1f1b", 2, 3).splitlines()
    assert lines[1] == "stage 0 | F0 F1 .  .  B0 -  F2 B1 -  .  B2 -"
    assert lines[2] == "stage 1 | .  F0 B0 -  F1 B1 -  F2 B2 -  .  ."
    assert "25.0%" in lines[4]
    assert lines[5].endswith("2, 1")
    assert max(map(len, draw("dualpipev", 16, 200).splitlines()[1:17])) < 130


@pytest.mark.parametrize("arguments", [("1f2b", 2, 2), ("1f1b", 0, 2), ("gpipe", 2, -1), ("gpipe", 1000, 10**6)])
def test_bad_sizes_and_names_are_refused(arguments):
    with pytest.raises(ConfigError):
        draw(*arguments)


def test_drawing_needs_no_torch():
    code = "import sys, dsbackend.parallel.pipeline.timeline; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
