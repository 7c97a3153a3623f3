"""Entering `GatheredParameters` for one parameter after another moves the model once."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsbackend.distributed import group
from dsbackend.errors import CommunicationError
from dsbackend.offload.disk import SwapFile
from dsbackend.zero import GatheredParameters
from tests.support.gpu_standin import checker
from tests.support.jobs import Job
from tests.support.ranks import run_on_ranks, run_on_standin


def blocks(width=45):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Sequential(*(nn.Linear(width, width + size) for size in range(5))) for _ in range(2))


def gather_one_by_one(zero, width=45):
    """The traffic between the ranks and from the disk, in units of the model, and the stand-in's counts."""
    want = dict(blocks(width).named_parameters())
    engine = Job(model=lambda: blocks(width), zero=zero).start(3)
    params = list(engine.module.named_parameters())
    random.Random(0).shuffle(params)
    moved, got = [], {}
    checker.counts.clear()
    with (
        mock.patch.object(group, "listeners", [lambda _, nbytes, *rest: moved.append(nbytes)]),
        mock.patch.object(SwapFile, "move", autospec=True, side_effect=SwapFile.move) as disk,
    ):
        for name, param in params:
            with GatheredParameters([param]):
                got[name] = param.data
    counts = dict(checker.counts)
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)
    size = sum(param.nbytes for param in want.values())
    from_disk = sum(call.args[2].nbytes for call in disk.call_args_list if call.args[1].__name__ == "preadv")
    return sum(moved) / size, from_disk / size, counts.get("H2D bytes", 0) / size


@pytest.mark.parametrize(("world", "zero"), [(2, {}), (4, {}), (4, {"zero_hpz_partition_size": 2})])
def test_the_ranks_exchange_the_model_once(world, zero):
    assert [moved for moved, _, _ in run_on_ranks(gather_one_by_one, zero, world=world)] == [1] * world


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offloaded_weights_reach_the_device_once(device, tmp_path):
    target = {"device": device, "pin_memory": True, **({"nvme_path": str(tmp_path)} if device == "nvme" else {})}
    moved, from_disk, uploaded = zip(*run_on_standin(gather_one_by_one, {"offload_param": target}, 200), strict=True)
    assert moved == (1, 1)
    assert sum(uploaded) == pytest.approx(1)
    assert 1 <= sum(from_disk) <= 1.2 if device == "nvme" else not any(from_disk)


def count_host_syncs():
    engine = Job(model=blocks).start(3)
    checker.counts.clear()
    with GatheredParameters(engine.parameters()):
        on_entry = checker.counts["host syncs"]
    return on_entry, checker.counts["host syncs"]


def test_looking_for_writes_waits_for_the_device_once():
    assert run_on_standin(count_host_syncs) == [(0, 1)] * 2


def gather_different_parameters():
    engine = Job(model=blocks).start(3)
    block = engine.module[0]
    with pytest.raises(CommunicationError, match="diverged"), GatheredParameters(block[dist.get_rank()].weight):
        pass


def test_ranks_that_ask_for_different_parameters_are_told():
    run_on_ranks(gather_different_parameters)
