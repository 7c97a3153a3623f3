"""Turning a failed operation into a message that says which rank is to blame."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from dsbackend._torch_private import default_store
from dsbackend.distributed.waits import Waiting
from dsbackend.errors import CommunicationError

_REPORTS_SECONDS = 2.0
_INFORM_SECONDS = 10.0
_MAX_RANKS_NAMED = 8
_CAUSE_KEY = "dsbackend/cause"
_INFORMED_KEY = "dsbackend/informed"
_REPORTS_KEY = "dsbackend/reports"


def explain(operation: str, cause: Exception) -> CommunicationError:
    """Word the error for a failed operation.

    The transport does not say which rank is at fault. So each rank whose operation fails reports to the job's store,
    and those that do not report within a few seconds have died or are stuck.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    reports: dict[int, str] = {}
    with suppress(RuntimeError):  # The store goes down with the rank that hosts it. Each try then prints a C++ stack.
        if announced := _read_cause():
            return CommunicationError(f"{announced} So rank {rank} could not finish {operation}.")
        _collect_reports(reports, size, operation)
    lines = [f"Rank {rank} could not finish {operation}."]
    silent = [other for other in range(size) if other != rank and other not in reports]
    if not reports and rank and size > 2:
        lines.append("Rank 0 died or did not respond in time. Without its store, nothing is known of the others.")
    elif silent:
        lines.append(f"{name_ranks(silent).capitalize()} died or did not respond in time.")
    elsewhere = defaultdict(list)
    for other, doing in reports.items():
        if doing != operation:
            elsewhere[doing].append(other)
    lines += [f"{name_ranks(others).capitalize()} waited in {doing}." for doing, others in elsewhere.items()]
    if elsewhere and not silent:
        lines.append("The ranks have diverged: every rank must make the same calls to the model and the engine.")
    return CommunicationError(f"{' '.join(lines)} The transport said: {cause}")


@contextmanager
def explained(operation: str) -> Iterator[None]:
    """A context around a wait for other ranks."""
    try:
        with Waiting(operation):
            yield
    except RuntimeError as error:
        raise explain(operation, error) from error


def report(operation: str) -> None:
    """Tell the other ranks, for their messages, which operation has failed on this one."""
    with suppress(RuntimeError):
        _post_report(operation)


def announce(cause: str) -> None:
    """Tell the other ranks why this one gives up, before it aborts its groups. Only the first cause is kept."""
    with suppress(RuntimeError):
        default_store().compare_set(_CAUSE_KEY, "", cause)


def announced_cause() -> str | None:
    with suppress(RuntimeError):
        return _read_cause()
    return None


def wait_until_all_informed() -> None:
    """Wait a little for all ranks to have read the cause, because the store may go down with this one."""
    deadline = time.monotonic() + _INFORM_SECONDS
    with suppress(RuntimeError):
        store = default_store()
        count = store.add(_INFORMED_KEY, 1)
        while count < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
            count = store.add(_INFORMED_KEY, 0)


def name_ranks(ranks: Iterable[int]) -> str:
    first, *others = sorted(ranks)
    if not others:
        return f"rank {first}"
    more = len(others) + 1 - _MAX_RANKS_NAMED
    named = ", ".join(map(str, [first, *others][:_MAX_RANKS_NAMED]))
    return f"ranks {named}" + (f" and {more} more" if more > 0 else "")


def _read_cause() -> str | None:
    store = default_store()
    return store.get(_CAUSE_KEY).decode() if store.check([_CAUSE_KEY]) else None


def _post_report(operation: str) -> None:
    default_store().append(_REPORTS_KEY, f"{dist.get_rank()} {operation}\n")


def _collect_reports(reports: dict[int, str], size: int, operation: str) -> None:
    """It fills `reports` in place, so that what has been read is kept if the store fails."""
    _post_report(operation)
    deadline = time.monotonic() + _REPORTS_SECONDS
    while len(reports) < size and time.monotonic() < deadline:
        time.sleep(0.1)
        for line in default_store().get(_REPORTS_KEY).decode().splitlines():
            other, _, doing = line.partition(" ")
            reports[int(other)] = doing
