"""A transport that behaves as badly as NCCL may, so that a missing wait fails without a GPU.

Within `strict_transport()`, every new `Group`:
- uses the collectives that NCCL users get, and ignores tags;
- fills outputs with NaN until they are waited for, and fails if any buffer is changed or freed before that;
- runs its sends and receives one batch at a time, and a send blocks until its receive is posted.
Memory that is fresh or handed back is filled with NaN. On exit, every operation must have been waited for, and any
two ranks must have started the collectives that they share in one order, across all groups.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

import torch
import torch.distributed as dist

from dsbackend.comm import wires
from dsbackend.comm.transport import Group
from dsbackend.offload.memory import Memory


def poison(tensor):
    tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 113)
    return tensor


def _bytes(tensor):
    assert tensor.is_contiguous(), "the transport was given a tensor that is not contiguous"
    assert tensor.untyped_storage().nbytes() >= tensor.nbytes, "a buffer was freed in flight"
    return tensor.detach().reshape(-1).view(torch.uint8)


class _Log:
    def __init__(self):
        self.collectives, self.in_flight, self.queues = [], {}, {}


class _StrictWire:
    """The real operation runs on private copies, and its result arrives only in the wait."""

    def __init__(self, log, group, device):
        self._log, self._real = log, wires.Collectives(group, device)
        self._ranks = dist.get_process_group_ranks(group)

    def all_gather(self, full, shard, tag):
        return self._run("all_gather", [full], [shard], lambda out, given: self._real.all_gather(*out, *given, 0))

    def reduce_scatter(self, shard, full, scale, tag):
        def start(out, given):
            return self._real.reduce_scatter(*out, *given, scale, 0)

        return self._run("reduce_scatter", [shard], [full], start, spoils_inputs=True)

    def all_reduce(self, tensor, scale, tag):
        return self._run("all_reduce", [tensor], [], lambda out, _: self._real.all_reduce(*out, scale, 0))

    def broadcast(self, tensor, source):
        return self._run("broadcast", [tensor], [], lambda out, _: self._real.broadcast(*out, source))

    def all_to_all(self, out, tensor, out_sizes, sizes):
        return self._run(
            "all_to_all", [out], [tensor], lambda o, given: self._real.all_to_all(*o, *given, out_sizes, sizes)
        )

    def send_and_receive(self, sends, receives, tag):
        def start(outputs, inputs):
            sent = [(tensor, peer) for tensor, (_, peer) in zip(inputs, sends, strict=True)]
            received = [(tensor, peer) for tensor, (_, peer) in zip(outputs, receives, strict=True)]
            queue = self._log.queues.setdefault(self._real.group, ThreadPoolExecutor(1))
            return queue.submit(lambda: self._real.send_and_receive(sent, received, 0)()).result

        return self._run("message", [tensor for tensor, _ in receives], [tensor for tensor, _ in sends], start)

    def _run(self, name, outputs, inputs, start, spoils_inputs=False):
        if name != "message":
            size = None if name == "all_to_all" else outputs[0].nbytes
            self._log.collectives.append([self._ranks, name, size])
        results = [tensor.detach().clone() for tensor in outputs]
        wait = start(results, [tensor.detach().clone() for tensor in inputs])
        for tensor in outputs + inputs * spoils_inputs:
            poison(tensor)
        watched = [(tensor, tensor.data_ptr(), _bytes(tensor).clone()) for tensor in outputs + inputs]

        def finish():
            del self._log.in_flight[finish]
            for tensor, address, before in watched:
                assert torch.equal(_bytes(tensor), before), f"a buffer of a {name} was changed in flight"
                assert tensor.data_ptr() == address, f"a buffer of a {name} was moved in flight"
            wait()
            for tensor, result in zip(outputs, results, strict=True):
                tensor.data.copy_(result)

        self._log.in_flight[finish] = name
        return finish


@contextmanager
def _poisoned_memory():
    on_device, refill, give, free = Memory.on_device, Memory.refill, Memory.give, Memory.free

    def refill_poisoned(memory, tensor):
        refill(memory, tensor)
        poison(tensor)

    with mock.patch.multiple(
        Memory,
        on_device=lambda memory, *args: poison(on_device(memory, *args)),
        refill=refill_poisoned,
        give=lambda memory, tensor: give(memory, poison(tensor)),
        free=lambda memory, tensor: free(memory, poison(tensor)),
    ):
        yield


@contextmanager
def strict_transport(enabled=True):
    """Every rank enters it, before it makes the engine or the groups under test."""
    if not enabled:
        yield
        return
    log = _Log()
    try:
        with mock.patch.object(wires, "pick_wire", lambda *args: _StrictWire(log, *args)), _poisoned_memory():
            yield
    finally:
        for queue in log.queues.values():
            queue.shutdown(wait=False)
    assert not log.in_flight, f"never waited for: {list(log.in_flight.values())}"
    logs = Group.world(torch.device("cpu")).share(log.collectives, "the strict transport's check")
    for pair in combinations(range(len(logs)), 2):
        first, second = ([entry for entry in logs[rank] if set(pair) <= set(entry[0])] for rank in pair)
        assert first == second, f"ranks {pair} started their collectives in different orders"
