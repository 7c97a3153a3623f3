"""Cutting a sequence into runs of a bounded size."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def bounded_runs(items: Iterable[T], size_of: Callable[[T], int], limit: float | None) -> list[list[T]]:
    """Keep the order. An item that is over the limit is alone in its run, and one of size 0 never starts a run."""
    runs: list[list[T]] = []
    total = 0
    for item in items:
        size = size_of(item)
        if not runs or (size and limit is not None and total + size > limit):
            runs.append([])
            total = 0
        runs[-1].append(item)
        total += size
    return runs
