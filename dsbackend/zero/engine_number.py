"""Tells the engines of one job apart, in the calls that the ranks compare."""

from weakref import WeakKeyDictionary

from torch.distributed import ProcessGroup

_num_made: WeakKeyDictionary[ProcessGroup, int] = WeakKeyDictionary()


class EngineNumber:
    """Every rank calls `initialize`, so all give an engine the same number."""

    def __init__(self, job: ProcessGroup) -> None:
        self._job = job
        self._number = _num_made[job] = _num_made.get(job, 0) + 1

    @property
    def has_siblings(self) -> bool:
        """Whether the job has made another engine. Those that are gone count, as ranks free them at different times."""
        return _num_made[self._job] > 1

    def qualified(self, call: str) -> str:
        """A call's name for the ranks to compare. Two engines of one model would otherwise pass for each other."""
        return f"{call} (engine {self._number})" if self.has_siblings else call
