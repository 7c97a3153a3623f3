import itertools

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler

from dsbackend.engine.data import RepeatingLoader, build_loader
from dsbackend.errors import ConfigError, UnsupportedError

DATA = list(range(11))


def loader(dataset=DATA, **options):
    return build_loader(dataset, **{"batch_size": 4, "rank": 1, "num_replicas": 2, "num_workers": 0, **options})


def test_training_order_is_torchs_distributed_sampler_in_every_epoch():
    expected = list(DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 1), collate_fn=list))
    ours = loader(collate_fn=list, num_workers=None)
    assert list(ours) == list(ours) == expected
    assert len(ours) == len(expected)
    ours.data_sampler.set_epoch(1)
    assert list(ours) != expected


@pytest.mark.parametrize("route", ["eval", "predict"])
def test_evaluation_keeps_the_order_and_pads_by_repeating(route):
    assert [batch.tolist() for batch in loader(route=route)] == [[1, 3, 5, 7], [9, 0]]


def test_drop_last_and_a_clients_sampler():
    ours = loader(data_sampler=[10, 9, 8, 7, 6], drop_last=True)
    assert len(ours) == 1
    assert [batch.tolist() for batch in ours] == [[10, 9, 8, 7]]


def test_an_iterator_continues_where_it_stopped():
    ours = loader(route="eval", batch_size=1)
    batches = iter(ours)
    assert [next(batches), next(ours), *itertools.islice(batches, 1)] == [1, 3, 5]


def test_repeating_loader_starts_again():
    batches = itertools.islice(RepeatingLoader(loader(route="eval")), 3)
    assert torch.cat(list(batches)).tolist() == [1, 3, 5, 7, 9, 0, 1, 3, 5, 7]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dataset": ChainDataset([])}, UnsupportedError, "IterableDataset"),
        ({"dataset": DataLoader(DATA)}, ConfigError, "is a DataLoader"),
        ({"dataset": "train.jsonl"}, ConfigError, "is a str"),
        ({"route": "test"}, ConfigError, "route is 'test'"),
        ({"batch_size": 0}, ConfigError, "batch_size is 0"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        loader(**options)
