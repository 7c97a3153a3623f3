"""The loader of micro-batches that `initialize(training_data=...)` and `engine.deepspeed_io` return."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from dsbackend.device.current import device_type
from dsbackend.errors import ConfigError, UnsupportedError

_ROUTES = ("train", "eval", "predict", "encode")
_ORDERED_ROUTES = ("eval", "predict")
_DEFAULT_NUM_WORKERS = 2


class RepeatingLoader:
    """An endless iterator, which starts a loader again each time it ends.

    Args:
        loader: Anything that can be iterated more than once.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)


class DeepSpeedDataLoader:
    """This rank's micro-batches of a dataset.

    With the default sampler, every epoch has the same order until `data_sampler.set_epoch` is called.

    Args:
        dataset: A dataset with `__getitem__` and `__len__`.
        batch_size: The samples in a micro-batch.
        pin_memory: Whether batches are put in pinned memory, where there is an accelerator.
        local_rank: Unused, because a process drives one device.
        tput_timer: Unused, because the engine times its own steps.
        collate_fn: Turns a list of samples into a micro-batch.
        num_local_io_workers: The number of worker processes. The default is 2.
        data_sampler: Chooses this rank's samples. The default is a shuffling `DistributedSampler`.
        data_parallel_world_size: The number of replicas, for the default sampler.
        data_parallel_rank: This rank's replica, for the default sampler.
        dataloader_drop_last: Whether a last micro-batch that is too small is dropped.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        pin_memory: bool = True,
        local_rank: int = 0,
        tput_timer: object = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
        data_sampler: Any = None,
        data_parallel_world_size: int | None = None,
        data_parallel_rank: int | None = None,
        dataloader_drop_last: bool = False,
    ) -> None:
        _check_dataset(dataset)
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ConfigError(f"The data loader's batch_size is {batch_size!r}, but it must be a positive integer.")
        if data_sampler is None:
            data_sampler = DistributedSampler(dataset, data_parallel_world_size, data_parallel_rank)
        self.dataset = dataset
        self.batch_size = batch_size
        self.pin_memory = pin_memory
        self.collate_fn = collate_fn
        self.num_local_io_workers = _DEFAULT_NUM_WORKERS if num_local_io_workers is None else num_local_io_workers
        self.data_sampler = data_sampler
        self.dataloader_drop_last = dataloader_drop_last
        self._epoch: Iterator[Any] | None = None

    @property
    def dataloader(self) -> DataLoader[Any]:
        """A torch loader with the current settings, which user code may change between epochs."""
        return DataLoader(
            self.dataset,
            batch_size=self.batch_size,
            sampler=self.data_sampler,
            collate_fn=self.collate_fn,
            num_workers=self.num_local_io_workers,
            pin_memory=self.pin_memory and device_type() != "cpu",
            drop_last=self.dataloader_drop_last,
        )

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        self._epoch = iter(self.dataloader)
        return self._epoch

    def __next__(self) -> Any:
        return next(iter(self) if self._epoch is None else self._epoch)


def build_loader(
    dataset: Any,
    *,
    batch_size: int,
    rank: int,
    num_replicas: int,
    route: str = "train",
    pin_memory: bool = True,
    data_sampler: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int | None = None,
    drop_last: bool = False,
) -> DeepSpeedDataLoader:
    """Share `dataset` among the data-parallel ranks, shuffled unless the route is "eval" or "predict"."""
    _check_dataset(dataset)
    if route not in _ROUTES:
        raise ConfigError(f"The data loader's route is {route!r}, but it must be one of {', '.join(_ROUTES)}.")
    if data_sampler is None:
        data_sampler = DistributedSampler(dataset, num_replicas, rank, shuffle=route not in _ORDERED_ROUTES)
    return DeepSpeedDataLoader(
        dataset,
        batch_size,
        pin_memory,
        collate_fn=collate_fn,
        num_local_io_workers=num_workers,
        data_sampler=data_sampler,
        dataloader_drop_last=drop_last,
    )


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        raise UnsupportedError(
            f"The training data is an IterableDataset ({kind}), which a sampler cannot share among ranks and workers. "
            "Leave training_data out and iterate over a torch DataLoader of your own."
        )
    if isinstance(dataset, str | bytes) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ConfigError(
            f"The training data is a {kind}, but it must be a dataset, with __getitem__ and __len__. "
            "If you already have a loader, leave training_data out and iterate over it."
        )
