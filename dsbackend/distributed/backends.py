"""The backends of a `Group`: torch's collectives, and for CPU ranks a faster form made of sends and receives.

Each call starts an operation and returns the function that waits for it. That function keeps the tensors alive.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend._torch_private import timeout_of
from dsbackend.device.cuda import uses_nccl
from dsbackend.distributed import tags
from dsbackend.distributed.shm import ShmChannel
from dsbackend.errors import ConfigError
from dsbackend_kernels import accumulate
from dsbackend_kernels.reductions import MAX_SOURCES

Wait = Callable[[], Any]
Message = tuple[Tensor, int]  # A tensor, and the rank in the group that it goes to or comes from.

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_SMALL_BYTES = 1 << 17  # Up to here, one round of full tensors is quicker than two rounds of parts.

_shm_channels: WeakKeyDictionary[dist.ProcessGroup, ShmChannel | None] = WeakKeyDictionary()
_gloo_peers: WeakKeyDictionary[dist.ProcessGroup, set[int]] = WeakKeyDictionary()  # Those that have had a message.


class Collectives:
    """One collective per operation. NCCL runs it on its own stream, and waiting holds up only the compute stream."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.is_nccl = uses_nccl(group, device)
        self.matches_tags = not self.is_nccl

    def all_gather(self, full: Tensor, shard: Tensor, tag: int) -> Wait:
        return _all_gather(full, shard, group=self.group, async_op=True).wait

    def all_gather_uneven(self, full: Tensor, sizes: list[int], tag: int) -> Wait:
        waits = [self.broadcast(part, rank) for rank, part in enumerate(full.split(sizes)) if part.numel()]
        return lambda: [wait() for wait in waits]

    def reduce_scatter(self, shard: Tensor, full: Tensor, scale: float, tag: int) -> Wait:
        return self._scaled_sum(partial(_reduce_scatter, shard, full), shard, full, scale)

    def all_reduce(self, tensor: Tensor, scale: float, tag: int) -> Wait:
        return self._scaled_sum(partial(dist.all_reduce, tensor), tensor, tensor, scale)

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        # As bytes, because the backends lack some dtypes. A lone element may have any stride.
        as_bytes = (tensor.as_strided((1,), (1,)) if tensor.numel() == 1 else tensor.view(-1)).view(torch.uint8)
        return dist.broadcast(as_bytes, group=self.group, group_src=source, async_op=True).wait

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int] | None, sizes: list[int] | None, tag: int
    ) -> Wait:
        return dist.all_to_all_single(out, tensor, out_sizes, sizes, group=self.group, async_op=True).wait

    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Wait:
        if self.is_nccl:
            # One batch, because a lone NCCL send blocks until its receive is posted.
            operations = [dist.P2POp(dist.isend, tensor, group=self.group, group_peer=peer) for tensor, peer in sends]
            operations += [dist.P2POp(dist.irecv, out, group=self.group, group_peer=peer) for out, peer in receives]
            return _wait_for_all(dist.batch_isend_irecv(operations))
        # Gloo's messages hold host memory only.
        staged = [(out if out.is_cpu else torch.empty_like(out, device="cpu"), peer) for out, peer in receives]
        wait = post_on_gloo(self.group, [(tensor.cpu(), peer) for tensor, peer in sends], staged, tags.TENSOR + tag)

        def finish() -> None:
            wait()
            for (out, _), (received, _) in zip(receives, staged, strict=True):
                if received is not out:
                    out.copy_(received)

        return finish

    def _scaled_sum(self, collective: Callable[..., Any], out: Tensor, terms: Tensor, scale: float) -> Wait:
        """NCCL's average rounds 1 / ranks to the tensor's dtype, and rules out reductions in NVLink switches.

        So the terms are summed, and the result is scaled. Only fp16 is scaled first, because its sum could overflow.
        """
        op = dist.ReduceOp.SUM
        if scale != 1 and terms.dtype == torch.float16:
            is_exact_average = scale == 1 / self.size and self.size.bit_count() == 1
            if self.is_nccl and is_exact_average:
                op = dist.ReduceOp.AVG
            else:
                terms.mul_(scale)
            scale = 1
        work = collective(op=op, group=self.group, async_op=True)

        def finish() -> None:
            work.wait()
            if scale != 1:
                out.mul_(scale)

        return finish


class SingleRank(Collectives):
    """A group of one rank launches no collective, and copies only when the output is not the input."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.matches_tags = True

    def all_gather(self, full: Tensor, shard: Tensor, tag: int) -> Wait:
        return self._assign(full, shard)

    def reduce_scatter(self, shard: Tensor, full: Tensor, scale: float, tag: int) -> Wait:
        return self._assign(shard, full, scale)

    def all_reduce(self, tensor: Tensor, scale: float, tag: int) -> Wait:
        return self._assign(tensor, tensor, scale)

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        return self._assign(tensor, tensor)

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int] | None, sizes: list[int] | None, tag: int
    ) -> Wait:
        return self._assign(out, tensor)

    @torch.no_grad()
    def _assign(self, out: Tensor, tensor: Tensor, scale: float = 1.0) -> Wait:
        if out.data_ptr() != tensor.data_ptr():
            out.copy_(tensor.view_as(out))
        if scale != 1:
            out.mul_(scale)
        return lambda: None


class PointToPoint(Collectives):
    """Collectives for a few CPU ranks, which copy less than gloo's and sum in fp32.

    Shards go through shared memory where the ranks have that in common, and as gloo's messages elsewhere.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_gather(self, full: Tensor, shard: Tensor, tag: int) -> Wait:
        return self._all_gather(full, shard, tags.COLLECTIVE + tag)

    def all_gather_uneven(self, full: Tensor, sizes: list[int], tag: int) -> Wait:
        if (channel := self._shm_channel()) is None:
            return super().all_gather_uneven(full, sizes, tag)
        parts = full.split(sizes)
        if sizes[self.rank]:
            channel.send(parts[self.rank], self.peers, tags.COLLECTIVE + tag)
        return post(self.group, [], [(parts[peer], peer) for peer in self.peers if sizes[peer]], tags.COLLECTIVE + tag)

    def _all_gather(self, full: Tensor, shard: Tensor, tag: int) -> Wait:
        slots = full.view(self.size, -1).unbind()
        wait = self._exchange(shard, slots, tag)

        def finish() -> None:
            if slots[self.rank].data_ptr() != shard.data_ptr():
                slots[self.rank].copy_(shard.view(-1))  # Now, so that it is in the cache for whoever waits.
            wait()

        return finish

    def reduce_scatter(self, shard: Tensor, full: Tensor, scale: float, tag: int) -> Wait:
        return self._reduce(shard.view(-1), full.view(self.size, -1).unbind(), scale, tags.COLLECTIVE + tag)

    def all_reduce(self, tensor: Tensor, scale: float, tag: int) -> Wait:
        if not tensor.is_floating_point():
            return super().all_reduce(tensor, scale, tag)
        full = tensor.view(-1)
        if full.nbytes <= _SMALL_BYTES or full.numel() % self.size:
            return self._reduce(full, [full] * self.size, scale, tags.COLLECTIVE + tag)
        shard = full.view(self.size, -1)[self.rank]
        reduced = self.reduce_scatter(shard, full, scale, tag)

        def finish() -> None:
            reduced()
            self._all_gather(full, shard, tags.ALL_REDUCE_GATHER + tag)()

        return finish

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int] | None, sizes: list[int] | None, tag: int
    ) -> Wait:
        sent = tensor.split(sizes) if sizes else tensor.tensor_split(self.size)
        received = out.split(out_sizes) if out_sizes else out.tensor_split(self.size)
        wait = self._exchange(sent, received, tags.COLLECTIVE + tag if tag else tags.ALL_TO_ALL)
        received[self.rank].detach().copy_(sent[self.rank].detach().view_as(received[self.rank]))
        return wait

    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Wait:
        wait = post(self.group, sends, receives, tags.TENSOR + tag)
        # A large send ends once its receive is posted, as on gloo. A rank that only sends could else fill the memory.
        are_posted = post(self.group, _signals_for(receives), _signals_for(sends), tags.RECEIVE_POSTED + tag)
        return lambda: (wait(), are_posted())

    def _reduce(self, out: Tensor, for_each_rank: Sequence[Tensor], scale: float, tag: int) -> Wait:
        terms = list(for_each_rank)
        for peer in self.peers:
            is_free = peer == self.peers[0] and out.data_ptr() != terms[self.rank].data_ptr()
            terms[peer] = out if is_free else torch.empty_like(out)
        if (channel := self._shm_channel()) is None:
            wait = self._exchange(for_each_rank, terms, tag)

            def sum_copies() -> None:
                wait()
                accumulate(out, terms, scale=scale)

            return sum_copies
        for peer in self.peers:
            channel.send(for_each_rank[peer], [peer], tag)
        arrivals = {peer: channel.expect_in_place(terms[peer], peer, tag) for peer in self.peers}

        def sum_in_place() -> None:
            views = {peer: arrive() for peer, arrive in arrivals.items()}
            accumulate(out, [views[at].values if at in views else own for at, own in enumerate(terms)], scale=scale)
            for view in views.values():
                view.release()

        return sum_in_place

    def _exchange(self, sent: Tensor | Sequence[Tensor], received: Sequence[Tensor], tag: int) -> Wait:
        """Send one tensor to all peers, or to each its own, and receive from each. Sequences are indexed by rank."""
        if (channel := self._shm_channel()) and isinstance(sent, Tensor):
            channel.send(sent, self.peers, tag)
            sends = []
        else:
            sends = [(sent if isinstance(sent, Tensor) else sent[peer], peer) for peer in self.peers]
        return post(self.group, sends, [(received[peer], peer) for peer in self.peers], tag)

    def _shm_channel(self) -> ShmChannel | None:
        if self.group not in _shm_channels:
            is_allowed = chosen_transport() == "auto"
            _shm_channels[self.group] = ShmChannel.open(self.group, timeout_of(self.group)) if is_allowed else None
        return _shm_channels.get(self.group)


def post(group: dist.ProcessGroup, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Wait:
    """Start messages of host tensors on a gloo group, through its shared-memory channel if it has one.

    A group gets that channel in its first collective. A send before that collective would never meet a receive after
    it, so both ends of a message must be posted on the same side of it.
    """
    if (channel := _shm_channels.get(group)) is None:
        return post_on_gloo(group, sends, receives, tag)
    for tensor, peer in sends:
        channel.send(tensor, [peer], tag)
    waits = [channel.expect(out, peer, tag) for out, peer in receives]
    return lambda: [wait() for wait in waits]


def post_on_gloo(group: dist.ProcessGroup, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Wait:
    works = [group.recv([out], peer, tag) for out, peer in receives]
    works += [group.send([tensor], peer, tag) for tensor, peer in sends]
    _gloo_peers.setdefault(group, set()).update(peer for _, peer in (*sends, *receives))
    return _wait_for_all(works)


def connected_peers(group: dist.ProcessGroup) -> set[int]:
    """The ranks of a gloo group to which this one is sure to have a connection."""
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
        return set(_gloo_peers.get(group, ()))
    return set(range(group.size())) - {group.rank()}


def _signals_for(messages: Sequence[Message]) -> list[Message]:
    return [(torch.zeros(1, device="cpu"), peer) for tensor, peer in messages if tensor.nbytes > _SMALL_BYTES]


def has_shm_channel(group: dist.ProcessGroup) -> bool:
    return _shm_channels.get(group) is not None


def trim_shm_channels() -> None:
    for channel in filter(None, _shm_channels.values()):
        channel.trim()


def close_shm_channels() -> None:
    """Make the ranks that wait for this one through shared memory fail at once."""
    for channel in filter(None, _shm_channels.values()):
        channel.close()


def chosen_transport() -> str:
    """With "torch", CPU ranks use the collectives that GPUs get, and no shared memory.

    With "tcp" they use our own collectives as they would between machines, over gloo's sends and receives.
    """
    chosen = os.environ.get("DSBACKEND_TRANSPORT") or "auto"
    if chosen not in ("auto", "tcp", "torch"):
        raise ConfigError(f'DSBACKEND_TRANSPORT is "{chosen}". It should be "auto", "tcp" or "torch".')
    return chosen


def pick_backend(group: dist.ProcessGroup, device: torch.device) -> Collectives:
    is_small_gloo = (
        chosen_transport() != "torch"
        and device.type == "cpu"
        and group.size() <= MAX_SOURCES
        and "cpu:gloo" in dist.get_backend_config(group)
    )
    if group.size() == 1:
        return SingleRank()
    return PointToPoint(group, device) if is_small_gloo else Collectives(group, device)


def _wait_for_all(works: Sequence[Any]) -> Wait:
    return lambda: [work.wait() for work in works]
