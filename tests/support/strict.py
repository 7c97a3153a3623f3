"""A transport that behaves as badly as NCCL may, so that a missing wait fails without a GPU.

Within `strict_transport()`, every new `Group`:
- uses the collectives that NCCL users get, and ignores tags;
- fills outputs with NaN until they are waited for, and fails if any buffer is changed or freed before that;
- runs its sends and receives one batch at a time, and a send blocks until its receive is posted.
Memory that is fresh or handed back is filled with NaN. On exit, every operation must have been waited for, and the
calls of all ranks together must obey nccl_rules.py.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from dsbackend.device.memory import Memory
from dsbackend.distributed import backends, control
from dsbackend.distributed.group import Group
from tests.support import nccl_rules
from tests.support.ranks import DEVICE


def poison(tensor):
    tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 113)
    return tensor


def _bytes(tensor):
    assert tensor.is_contiguous(), "the transport was given a tensor that is not contiguous"
    assert tensor.untyped_storage().nbytes() >= tensor.nbytes, "a buffer was freed in flight"
    return tensor.detach().reshape(-1).view(torch.uint8)


class _Log:
    def __init__(self):
        self.calls, self.in_flight, self.queues, self.opened = [], {}, {}, set()


def _contents(tensor):
    assert tensor.dtype not in nccl_rules.UNSUPPORTED_DTYPES, f"NCCL has no {tensor.dtype}"
    return f"{tensor.numel()} of {tensor.dtype}"


def _was_used_by_an_earlier_test(group):
    """Tests share ranks, and the library keeps its subgroups. The world always counts as new."""
    return group is not dist.group.WORLD and (
        group in backends._shm_channels or group._get_sequence_number_for_group() > 0
    )


class _StrictBackend:
    """The real operation runs on private copies, and its result arrives only in the wait."""

    matches_tags = False

    def __init__(self, log, group, device):
        self._log, self._group, self._ranks = log, group, dist.get_process_group_ranks(group)
        self._real = backends.SingleRank() if group.size() == 1 else backends.Collectives(group, device)

    def all_gather(self, full, shard, tag):
        nccl_rules.check_in_place("all_gather", full, shard, self._group.rank())
        self._record("all_gather", _contents(full))
        return self._run("all_gather", [full], [shard], lambda out, given: self._real.all_gather(*out, *given, 0))

    def all_gather_uneven(self, full, sizes, tag):
        self._record("all_gather", f"{_contents(full)} in parts of {sizes}")
        return self._run("all_gather", [full], [], lambda out, _: self._real.all_gather_uneven(*out, sizes, 0))

    def reduce_scatter(self, shard, full, scale, tag):
        def start(out, given):
            return self._real.reduce_scatter(*out, *given, scale, 0)

        nccl_rules.check_in_place("reduce_scatter", full, shard, self._group.rank())
        self._record("reduce_scatter", _contents(full))
        return self._run("reduce_scatter", [shard], [full], start, spoils_inputs=True)

    def all_reduce(self, tensor, scale, tag):
        self._record("all_reduce", _contents(tensor))
        return self._run("all_reduce", [tensor], [], lambda out, _: self._real.all_reduce(*out, scale, 0))

    def broadcast(self, tensor, source):
        self._record("broadcast", f"{tensor.nbytes} bytes from {source}")
        return self._run("broadcast", [tensor], [], lambda out, _: self._real.broadcast(*out, source))

    def all_to_all(self, out, tensor, out_sizes, sizes, tag):
        def messages(whole, rows):
            parts = whole.split(rows) if rows else whole.tensor_split(len(self._ranks))
            return [(part, peer) for peer, part in enumerate(parts)]

        nccl_rules.check_in_place("all_to_all", out, tensor, self._group.rank())
        self._record("all_to_all", "", messages(tensor, sizes), messages(out, out_sizes))
        return self._run(
            "all_to_all", [out], [tensor], lambda o, given: self._real.all_to_all(*o, *given, out_sizes, sizes, 0)
        )

    def send_and_receive(self, sends, receives, tag):
        def start(outputs, inputs):
            sent = [(tensor, peer) for tensor, (_, peer) in zip(inputs, sends, strict=True)]
            received = [(tensor, peer) for tensor, (_, peer) in zip(outputs, receives, strict=True)]
            queue = self._log.queues.setdefault(self._group, ThreadPoolExecutor(1))
            return queue.submit(lambda: self._real.send_and_receive(sent, received, 0)()).result

        if self._group not in self._log.opened and not _was_used_by_an_earlier_test(self._group):
            peers = [peer for _, peer in (*sends, *receives)]
            nccl_rules.check_first_call(self._group.rank(), peers, self._group.size())
        self._record("batch", "", sends, receives)
        return self._run("batch", [tensor for tensor, _ in receives], [tensor for tensor, _ in sends], start)

    def _record(self, name, arguments, sends=(), receives=()):
        messages = ([[self._ranks[peer], _contents(tensor)] for tensor, peer in each] for each in (sends, receives))
        self._log.calls.append(nccl_rules.Call(self._group.group_name, self._ranks, name, arguments, *messages))
        self._log.opened.add(self._group)

    def _run(self, name, outputs, inputs, start, spoils_inputs=False):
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
    """Every rank enters it, before it makes the engine or the groups under test. A GPU keeps NCCL."""
    if not enabled or DEVICE != "cpu":
        yield
        return
    log = _Log()
    try:
        with mock.patch.object(backends, "pick_backend", lambda *args: _StrictBackend(log, *args)), _poisoned_memory():
            yield
    finally:
        for queue in log.queues.values():
            queue.shutdown(wait=False)
    assert not log.in_flight, f"never waited for: {list(log.in_flight.values())}"
    logs = control.all_gather_json(Group.world(torch.device("cpu")), log.calls, "the strict transport's check")
    nccl_rules.check_calls([[nccl_rules.Call(*call) for call in calls] for calls in logs])
