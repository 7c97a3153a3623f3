"""`comms_logger`: how many collectives the library ran, of what size, and how long they took."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dsbackend import distributed
from dsbackend.config.profiling import CommsLogger
from dsbackend.distributed import control
from dsbackend.distributed.group import Group, listeners
from dsbackend.log import logger
from dsbackend.observe.output import global_rank, show
from dsbackend.observe.units import size_to_string, table

# How many times each rank's link carries the (n - 1) / n of a buffer that other ranks hold, as in NCCL's own tests.
_PASSES_OVER_THE_BUS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
_OPERATIONS = (*_PASSES_OVER_THE_BUS, "broadcast", "send", "receive")
_DEEPSPEED_NAMES = {
    "all_gather_into_tensor": "all_gather",
    "allgather_fn": "all_gather",
    "all_gather_coalesced": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_fn": "reduce_scatter",
    "all_reduce_coalesced": "all_reduce",
    "all_to_all_single": "all_to_all",
    "isend": "send",
    "recv": "receive",
    "irecv": "receive",
}


class _Bin(NamedTuple):
    operation: str
    num_bytes: int
    group_size: int
    caller: str


@dataclass
class _Total:
    count: int = 0
    seconds: float = 0.0


# One log for the process, as `deepspeed.comm.log_summary()` has no engine to ask. The newest settings apply.
_totals: dict[_Bin, _Total] = defaultdict(_Total)
_settings: list[CommsLogger] = []


@contextmanager
def recording(settings: CommsLogger) -> Iterator[None]:
    """Record the operations of every `Group`. The totals stay readable afterwards, until recording starts anew."""
    for name in settings.prof_ops:
        if _DEEPSPEED_NAMES.get(name, name) not in _OPERATIONS and global_rank() == 0:
            logger.warning(f"comms_logger.prof_ops has {name!r}, which never runs. Choose from {_OPERATIONS}.")
    if not _settings:
        _totals.clear()
        listeners.append(_record)
    _settings.append(settings)
    try:
        yield
    finally:
        _settings.remove(settings)
        if not _settings:
            listeners.remove(_record)


def log_summary(show_straggler: bool = False) -> None:
    """Rank 0 prints its totals. With `show_straggler` every rank must call, and the ranks' times are compared."""
    totals = dict(sorted(_totals.items()))
    spreads = _spreads(totals) if show_straggler else {}
    if global_rank() != 0:
        return
    if not totals:
        show("No collectives were recorded. comms_logger.enabled turns the recording on.")
        return
    header = ["operation", "size", "ranks", "count", "total ms", "mean ms", "Gbit/s", "bus Gbit/s"]
    rows = [[*header, "straggler ms"] if show_straggler else header]
    for kind, total in totals.items():
        rows.append([*_cells(kind, total), f"{spreads[kind] * 1000:.2f}"] if show_straggler else _cells(kind, total))
    show("\n".join(table(rows)))


def _record(operation: str, num_bytes: int, group_size: int, seconds: float) -> None:
    settings = _settings[-1]
    if not settings.prof_all and all(_DEEPSPEED_NAMES.get(name, name) != operation for name in settings.prof_ops):
        return
    kind = _Bin(operation, num_bytes, group_size, _caller() if settings.debug else "")
    _totals[kind].count += 1
    _totals[kind].seconds += seconds
    if settings.verbose and global_rank() == 0:
        show(f"comm op: {_name(kind)} | {size_to_string(num_bytes)} | {group_size} ranks | {seconds * 1000:.2f} ms")


def _caller() -> str:
    """The function that waited for the transfer."""
    inner = (__name__, f"{distributed.__name__}.")
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(inner):
        frame = frame.f_back
    return "" if frame is None else frame.f_code.co_name


def _spreads(totals: dict[_Bin, _Total]) -> dict[_Bin, float]:
    """For each kind, the longest total of any rank less the shortest: the time spent waiting for late ranks."""
    ours: list[Any] = [[*kind, total.seconds] for kind, total in totals.items()]
    world = Group.world(torch.device("cpu")) if dist.is_initialized() else None
    seconds_by_kind: dict[_Bin, list[float]] = defaultdict(list)
    for records in control.all_gather_json(world, ours, "the summary of collectives") if world else [ours]:
        for *kind, seconds in records:
            seconds_by_kind[_Bin(*kind)].append(seconds)
    return {kind: max(seconds) - min(seconds) for kind, seconds in seconds_by_kind.items()}


def _name(kind: _Bin) -> str:
    return f"{kind.operation} in {kind.caller}" if kind.caller else kind.operation


def _cells(kind: _Bin, total: _Total) -> list[str]:
    mean = total.seconds / total.count
    rate = kind.num_bytes * 8e-9 / mean if mean else 0.0
    passes = _PASSES_OVER_THE_BUS.get(kind.operation)
    bus_rate = rate * passes * (kind.group_size - 1) / kind.group_size if passes else rate
    figures = [f"{figure:.2f}" for figure in (total.seconds * 1000, mean * 1000, rate, bus_rate)]
    return [_name(kind), size_to_string(kind.num_bytes), str(kind.group_size), str(total.count), *figures]
