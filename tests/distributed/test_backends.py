"""Each backend gives the results of the definitions."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dsbackend._torch_private import timeout_of
from dsbackend.distributed import backends
from dsbackend.distributed.group import Group
from dsbackend.distributed.shm import _MAPPED_BYTES, ShmChannel
from tests.support.ranks import DEVICE, run_on_ranks

BACKENDS = {
    "default": nullcontext,
    "gloo messages": lambda: mock.patch.dict(backends._shm_channels, {dist.group.WORLD: None}),
    "collectives": lambda: mock.patch.object(backends, "pick_backend", backends.Collectives),
}


def values_of(rank, numel, dtype):
    return ((torch.arange(numel, device=DEVICE) + rank) % 7).to(dtype)


def run_every_operation(backend, numel, dtype):
    with BACKENDS[backend]():
        group = Group.world(torch.device(DEVICE))
        rank, ranks, total = group.rank, range(group.size), numel * group.size
        full, shard = torch.empty(total, dtype=dtype, device=DEVICE), torch.empty(numel, dtype=dtype, device=DEVICE)
        summed, odd, sent = (values_of(rank, size, dtype) for size in (total, total + 1, numel))
        # Rank r gets r elements from each, so some parts are empty.
        dealt, hand = values_of(rank, sum(ranks), dtype), torch.empty(rank * group.size, dtype=dtype, device=DEVICE)
        # All in flight at once, and waited for in another order.
        transfers = [
            group.all_gather(full, values_of(rank, numel, dtype), "a test", tag=1),
            group.reduce_scatter(shard, values_of(rank, total, dtype), "a test", scale=0.5, tag=2),
            group.all_reduce(summed, "a test", tag=3),
            group.all_reduce(odd, "a test", tag=4),
            group.all_to_all(hand, dealt, "a test", [rank] * group.size, list(ranks)),
            group.broadcast(sent, "a test", source=group.size - 1),
        ]
        for transfer in reversed(transfers):
            transfer.wait()
    expected = sum(values_of(other, total + 1, dtype) for other in ranks)
    assert torch.equal(full, torch.cat([values_of(other, numel, dtype) for other in ranks]))
    assert torch.equal(shard, expected[rank * numel : (rank + 1) * numel] / 2)
    assert torch.equal(summed, expected[:-1])
    assert torch.equal(odd, expected)
    assert torch.equal(hand, torch.cat([values_of(r, sum(ranks), dtype).split(list(ranks))[rank] for r in ranks]))
    assert torch.equal(sent, values_of(ranks[-1], numel, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("world", "numel", "dtype"), [(1, 5, torch.float32), (2, 70_001, torch.bfloat16), (3, 50_000, torch.float16)]
)
def test_operations_give_their_definitions(backend, world, numel, dtype):
    run_on_ranks(run_every_operation, backend, numel, dtype, world=world)


def mean_of_large_halves(backend):
    with BACKENDS[backend]():
        group, values = Group.world(torch.device(DEVICE)), torch.full((32,), 60_000, dtype=torch.float16, device=DEVICE)
        group.all_reduce(values, "a test", scale=1 / group.size).wait()
    return values.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mean_in_fp16_does_not_overflow_on_the_way(backend):
    assert run_on_ranks(mean_of_large_halves, backend)[0] == [60_000] * 32


def open_shm_channels():
    group, timeout = dist.group.WORLD, timeout_of(dist.group.WORLD)
    with mock.patch("os.readlink", return_value=f"machine {group.rank()}"):
        assert ShmChannel.open(group, timeout) is None
    with mock.patch.object(ShmChannel, "_connect", side_effect=[PermissionError if group.rank() else None]):
        assert ShmChannel.open(group, timeout) is None

    channel, peer, out = ShmChannel.open(group, timeout), 1 - group.rank(), torch.empty(5000)
    for number in range(50):
        channel.send(torch.full((5000,), float(number)), [peer], 0)
        channel.expect(out, peer, 0)()
        assert out.eq(number).all()
    dist.barrier()
    return os.fstat(channel._send_buffer_of[peer]).st_blocks * 512


def test_shared_memory_is_used_by_all_ranks_or_none_and_its_space_is_reused():
    assert max(run_on_ranks(open_shm_channels)) <= 3 * 20_480


def reduce_past_the_window():
    """The first message lies in the mapped part of the send buffer, the second across its end, and the third beyond."""
    group, numel = Group.world(torch.device("cpu")), _MAPPED_BYTES * 5 // 32
    shards = [torch.empty(numel) for _ in range(3)]
    fulls = [values_of(group.rank + number, 2 * numel, torch.float32) for number in range(3)]
    transfers = [group.reduce_scatter(*pair, "a test") for pair in zip(shards, fulls, strict=True)]
    dist.barrier()
    for number, (transfer, shard) in enumerate(zip(transfers, shards, strict=True)):
        transfer.wait()
        expected = sum(values_of(rank + number, 2 * numel, torch.float32) for rank in range(2))
        assert torch.equal(shard, expected.view(2, -1)[group.rank])


def test_messages_are_read_in_place_or_copied_wherever_they_lie():
    run_on_ranks(reduce_past_the_window)


def flood_then_trim():
    """More headers than a pipe holds, from both sides at once."""
    group = dist.group.WORLD
    channel, peer, out = ShmChannel.open(group, timeout_of(group)), 1 - group.rank(), torch.empty(1)
    for number in range(4000):
        channel.send(torch.tensor([float(number)]), [peer], 0)
    for number in range(4000):
        channel.expect(out, peer, 0)()
        assert out.item() == number
    for _ in range(2):  # Until both have every receipt.
        channel.send(out, [peer], 1)
        channel.expect(out, peer, 1)()
    dist.barrier()
    channel.trim()
    dist.barrier()
    return os.fstat(channel._send_buffer_of[peer]).st_blocks


def test_a_full_pipe_holds_nobody_up_and_the_send_buffer_can_be_freed():
    assert run_on_ranks(flood_then_trim, deadline=30) == [0, 0]


def send_before_anything_is_read():
    """A send ends when its receive is posted. The pipeline's schedules count on that."""
    group = Group.world(torch.device("cpu"))
    group.all_reduce(torch.zeros(1), "a test").wait()
    out, peer = torch.empty(100_000), 1 - group.rank
    received = group.send_and_receive([], [(out, peer)], "a test")
    group.send_and_receive([(torch.full((100_000,), float(group.rank)), peer)], [], "a test").wait()
    received.wait()
    return out.mean().item()


def test_a_large_send_does_not_wait_to_be_read():
    assert run_on_ranks(send_before_anything_is_read, deadline=30) == [1, 0]
