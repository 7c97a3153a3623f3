"""The report on a hang: which ranks wait in which collective, and where the others are."""

import contextlib
import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from dsbackend.distributed.failure import name_ranks

_Key = TypeVar("_Key")

_MAX_FRAMES = 12
_MAX_GROUPS = 6  # Of each kind, so that a large job's report stays short too.
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_LIBRARIES = (_TORCH, f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)
_THREAD = re.compile(r"^(?:Current t|T)hread (0x[0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\S+) in (.*)')


class RankState(NamedTuple):
    """What a rank, or a neighbour on its behalf, answers. It travels as JSON."""

    rank: int
    host: str
    pid: int
    stack: list[str]  # The innermost frame comes last.
    collective: str = ""  # The one that it waits in.
    remark: str = ""


def describe_rank(rank: int, pid: int, stack: list[str], collective: str = "", remark: str = "") -> RankState:
    """Of a rank on this host. Only the frames that a report shows are kept, since all ranks' pass through the store."""
    frames = [_call_site(stack)] if collective else _shortened(stack)
    return RankState(rank, socket.gethostname(), pid, frames, collective, remark)


def parse_stack(dump: str, thread: int) -> list[str]:
    """From faulthandler's dump, the frames of the training `thread`, and of autograd's threads, which work for it.

    Those are started from C++, so unlike Python's own they do not begin in threading.py.
    """
    own: list[str] = []
    autograd: list[str] = []
    for ident, text in _THREAD.findall(dump):
        frames = [f"{file}:{line} in {function}" for file, line, function in reversed(_FRAME.findall(text))]
        if int(ident, 16) == thread:
            own = frames
        elif frames and not frames[0].endswith((" in _bootstrap", " in <module>", " in _run_module_as_main")):
            autograd += frames
    return own + autograd


def torch_collective_in(stack: list[str]) -> str:
    """The function of `torch.distributed` that the program itself has called, if the stack ends in one."""
    prefix = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
    if not (stack and stack[-1].startswith(prefix)):
        return ""
    outermost = next(frame for frame in stack if frame.startswith(prefix))
    return f"torch.distributed.{outermost.rpartition(' in ')[2]}"


def format_report(states: Iterable[RankState], asked: Iterable[int] = ()) -> str:
    """Ranks that are in the same place share an entry. Those that were `asked` and have no state are named last."""
    by_rank = {state.rank: state for state in states}
    waiting: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    elsewhere: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, state in sorted(by_rank.items()):
        if state.collective:
            waiting[state.collective, state.stack[-1]].append(rank)
        else:
            elsewhere[state.remark, tuple(state.stack)].append(rank)

    lines = []
    for (collective, site), ranks in _rarest(waiting):
        lines += [f"{_subject(ranks, 'waits', 'wait')} in {collective}, at", f"  {site}"]
    for (remark, stack), ranks in _rarest(elsewhere):
        first = by_rank[ranks[0]]
        what = ("has not arrived", "have not arrived") if waiting else ("is in no collective", "are in no collective")
        example = f"Rank {first.rank}" if len(ranks) > 1 else "It"
        process = f"{example} is process {first.pid} on {first.host}" + (f", and {remark}" if remark else "")
        lines.append(f"{_subject(ranks, *what)}. {process}.")
        lines += [f"  {frame}" for frame in stack]
    for groups in (waiting, elsewhere):
        if left_out := [rank for ranks in sorted(groups.values(), key=len)[_MAX_GROUPS:] for rank in ranks]:
            lines.append(f"{_subject(left_out, 'is', 'are')} in yet other places.")
    if silent := [rank for rank in asked if rank not in by_rank]:
        lines.append(
            f"{_subject(silent, 'does', 'do')} not answer, being lost, stuck in C code or busy with other collectives. "
            "Run `dsbackend stacks` on that host, if it is still up."
        )
    return "\n".join(lines)


def _rarest(groups: dict[_Key, list[int]]) -> list[tuple[_Key, list[int]]]:
    """The odd ones out are the likely cause."""
    return sorted(groups.items(), key=lambda item: len(item[1]))[:_MAX_GROUPS]


def _subject(ranks: list[int], singular: str, plural: str) -> str:
    return f"{name_ranks(ranks).capitalize()} {singular if len(ranks) == 1 else plural}"


def _call_site(stack: list[str]) -> str:
    return next((frame for frame in reversed(stack) if not frame.startswith(_LIBRARIES)), "an unknown place")


def _shortened(stack: list[str]) -> list[str]:
    frames = [frame for frame in stack if not frame.startswith(os.path.join(_TORCH, "nn", "modules", "module.py"))]
    return frames if len(frames) <= _MAX_FRAMES else ["...", *frames[-_MAX_FRAMES:]]
