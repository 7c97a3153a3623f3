"""The engine's own loader in a job that expects to be stopped. It goes on from the same sample, on any number of ranks.

Nothing is saved for that: the position follows from the engine's count of samples.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler

from dsbackend.engine.data import DeepSpeedDataLoader
from dsbackend.errors import ConfigError


class WholeBatchSampler(DistributedSampler[int]):
    """An epoch is whole global batches, so each of them has the same samples however many ranks share it."""

    def __init__(self, like: DistributedSampler[int], global_batch: int, drop_last: bool) -> None:
        super().__init__(like.dataset, like.num_replicas, like.rank, like.shuffle, like.seed, drop_last)
        length = len(like.dataset)  # type: ignore[arg-type]
        self.total_size = (length // global_batch if drop_last else -(-length // global_batch)) * global_batch
        if not self.total_size:
            raise ConfigError(f"The training data has {length} samples, which give no global batch of {global_batch}.")
        self.num_samples = self.total_size // self.num_replicas
        self.first_sample = 0  # Counted over all ranks.

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), self.first_sample // self.num_replicas, None)


class ResumingLoader(DeepSpeedDataLoader):
    """After a load, its next pass has only the rest of the epoch. Its length stays that of a whole one."""

    def __init__(self, like: DeepSpeedDataLoader, global_batch: int) -> None:
        self._sampler = WholeBatchSampler(like.data_sampler, global_batch, like.dataloader_drop_last)
        super().__init__(
            like.dataset, like.batch_size, like.pin_memory, collate_fn=like.collate_fn, data_sampler=self._sampler
        )
        self._num_seeks = 0
        self.first_epoch = 0  # The epoch in which the job has resumed.

    def seek(self, num_samples: int) -> None:
        """Go on after this many samples of the whole run. A pass that is under way follows."""
        self.first_epoch, self._sampler.first_sample = divmod(num_samples, self._sampler.total_size)
        self._num_seeks += 1

    def rewind(self) -> None:
        """Later passes are whole epochs. It is called once training goes on, so a look at a batch moves nothing."""
        self._sampler.first_sample = 0

    def __iter__(self) -> Iterator[Any]:
        self._epoch = self._batches()
        return self._epoch

    def _batches(self) -> Iterator[Any]:
        """It starts at the first `next`, because a `RepeatingLoader` is often made before the load."""
        num_seeks = self._num_seeks
        for batch in self.dataloader:
            yield batch
            if num_seeks != self._num_seeks:
                yield from self._batches()
                return
