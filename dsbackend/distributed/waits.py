"""What this rank waits for other ranks in, for the report on a hang, and for how long, for the report on speed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident


@dataclass
class Waits:
    count: int = 0  # Of those that have ended. It stands still in a hang.
    labels: dict[int, str] = field(default_factory=dict)  # By thread, the wait that it is in.
    timers: list[Callable[[], None]] = field(default_factory=list)  # Each is called before and after a timed wait.


waits = Waits()


class Waiting:
    """A context around one wait for other ranks."""

    __slots__ = ("_label", "_timers")

    def __init__(self, label: str, is_timed: bool = True) -> None:
        self._label = label
        self._timers = tuple(waits.timers) if is_timed else ()

    def __enter__(self) -> None:
        waits.labels[get_ident()] = self._label
        for mark in self._timers:
            mark()

    def __exit__(self, *_: object) -> None:
        waits.labels.pop(get_ident(), None)
        waits.count += 1
        for mark in self._timers:
            mark()
