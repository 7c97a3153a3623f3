"""Finding a rank that is steadily slower than the rest.

Collectives make an update equally long on all ranks. So the slow one is that which computes while the others wait.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_low

from dsbackend.log import logger
from dsbackend.observe.wait_timer import Sample

_RATIO = 1.1  # To the time that its peers compute for.
_MIN_SHARE = 0.05  # Of an update. A smaller lead costs too little to be worth a warning.
_MIN_SECONDS = 0.002
_MIN_REPORTS = 3
_MIN_UPDATES = 10


class Stragglers:
    """`stages` has each rank's pipeline stage. Only ranks of one stage do the same work, and are compared."""

    def __init__(self, stages: Sequence[int]) -> None:
        self.slowest: int | None = None
        self._stages = stages
        self._slow_at: dict[int, list[int]] = {}  # By rank, the latest reports in a row in which it was slow.
        self._named: set[int] = set()

    def compare(self, samples: Mapping[int, Sample], update: int) -> None:
        """Take one report's samples, and warn once of each rank that has become steadily slow."""
        busy = {rank: sample.seconds - sample.waiting for rank, sample in samples.items()}
        by_stage = defaultdict(list)
        for rank, seconds in busy.items():
            by_stage[self._stages[rank]].append(seconds)
        usual_of_stage = {stage: median_low(times) for stage, times in by_stage.items()}
        usual = {rank: usual_of_stage[self._stages[rank]] for rank in busy}
        lead = {rank: busy[rank] - usual[rank] for rank in busy}

        self._slow_at = {
            rank: [*self._slow_at.get(rank, ())[-_MIN_UPDATES:], update]
            for rank, sample in samples.items()
            if lead[rank] > max((_RATIO - 1) * usual[rank], _MIN_SHARE * sample.seconds, _MIN_SECONDS)
        }
        steady = [
            rank for rank, at in self._slow_at.items() if len(at) >= _MIN_REPORTS and update - at[0] >= _MIN_UPDATES
        ]
        self.slowest = slowest = max(steady, key=lead.__getitem__, default=None)
        if slowest is not None and slowest not in self._named:
            self._named.add(slowest)
            logger.warning(
                f"Rank {slowest} is steadily slower than the rest: it works for {1000 * busy[slowest]:.0f} ms of an "
                f"update, against their {1000 * usual[slowest]:.0f} ms, and they wait for it. Check its device's clock "
                "and temperature, its data loading, and the length of its batches."
            )
