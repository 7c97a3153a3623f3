"""The gloo group beside NCCL: which network it takes, and what the ranks learn of their node on it."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from dsbackend.device.node import ranks_on_this_node, share_of_cores
from dsbackend.distributed import host, node_share
from dsbackend.errors import CommunicationError
from tests.support.ranks import Ranks

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.0.1", "eth1": "10.1.0.1", "ib0": "10.2.0.1"}


@pytest.fixture(scope="module")
def ranks():
    """Not the shared ones, because these tests make them count themselves again."""
    with Ranks(2, device="cpu") as own:
        yield own


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "bond,down,ib"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker,eth"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=docker0,eth10,eth"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "absent", "MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth1"}, "eth1"),
    ],
)
def test_gloo_takes_nccls_interface_and_a_failure_names_it(monkeypatch, variables, expected):
    addresses = {"down0": "10.3.0.1", **INTERFACES}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n in INTERFACES) for n in addresses})
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(host, "timeout_of", lambda group: None)
    # A lazy group is made without a connection, and fails at its first use.
    monkeypatch.setattr(dist, "new_group", lambda **options: SimpleNamespace(size=lambda: 2))
    monkeypatch.setattr(dist, "all_gather", mock.Mock(side_effect=RuntimeError("Connection refused")))
    with pytest.raises(CommunicationError, match=f"Set GLOO_SOCKET_IFNAME .* it is {expected}. .*Connection refused"):
        host.new_host_group(mock.Mock(size=lambda: 2))


def share_as_under_ray(affinities, is_one_node, over_lazy_gloo):
    rank = dist.get_rank()
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1", TORCH_GLOO_LAZY_INIT="1"),
        mock.patch("os.sched_getaffinity", lambda _: set(affinities[rank])),
        mock.patch.object(node_share.socket, "gethostname", lambda: "node" if is_one_node else f"node{rank}"),
    ):
        del os.environ["LOCAL_WORLD_SIZE"]
        host.counted_shares.clear()
        host.new_host_group(dist.group.WORLD) if over_lazy_gloo else host.host_group()
        with share_of_cores():
            return ranks_on_this_node(), torch.get_num_threads()


@pytest.mark.parametrize("over_lazy_gloo", [False, True])
@pytest.mark.parametrize(
    ("affinities", "is_one_node", "expected"),
    [
        ([range(8), range(8)], True, [(2, 4), (2, 4)]),
        ([range(4), range(4, 8)], True, [(2, 4), (2, 4)]),
        ([range(2), range(8)], True, [(2, 1), (2, 7)]),
        ([range(8), range(8)], False, [(1, 8), (1, 8)]),
    ],
    ids=["unbound", "bound", "overlapping", "two_nodes"],
)
def test_ranks_find_their_share_of_the_node_untold(ranks, affinities, is_one_node, over_lazy_gloo, expected):
    assert ranks.run(share_as_under_ray, affinities, is_one_node, over_lazy_gloo) == expected
