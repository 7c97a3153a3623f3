"""What NCCL and torch's ProcessGroupNCCL demand of their callers, and gloo does not.

A breach hangs or corrupts data on a GPU. The strict transport applies all of these, and the stand-in GPU those that
one rank can check alone.
"""

from collections import defaultdict, deque
from itertools import combinations
from typing import NamedTuple

import torch

UNSUPPORTED_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class Call(NamedTuple):
    """A collective, or a batch of sends and receives. Ranks are global, and JSON can hold it all."""

    group: str  # The process group's name.
    ranks: list
    name: str
    arguments: str  # What all ranks of a collective must agree on.
    sends: list  # Each is [peer, count and dtype]. An all-to-all is made of them too.
    receives: list


def check_first_call(rank, peers, size):
    """A group's first call makes its communicator, and waits until all its ranks have made one."""
    assert len({rank, *peers}) == size, (
        f"the first call in a group of {size} ranks is a send or receive that involves only {sorted({rank, *peers})}"
    )


def check_in_place(name, whole, part, rank):
    """The two buffers may overlap only where `part` is this rank's slot of `whole`, and never in an all-to-all."""
    offset = part.data_ptr() - whole.data_ptr()
    overlaps = whole.nbytes and part.nbytes and -part.nbytes < offset < whole.nbytes
    is_in_place = name != "all_to_all" and offset == rank * part.nbytes
    assert is_in_place or not overlaps, f"the buffers of a {name} overlap, and not in this rank's slot"


def check_calls(calls_by_rank):
    """Raises unless the calls, which each rank made in this order, would all end and pair up."""
    collectives = [[call for call in calls if call.name != "batch"] for calls in calls_by_rank]
    for pair in combinations(range(len(collectives)), 2):
        first, second = (
            [(call.group, call.name) for call in collectives[rank] if {*pair} <= {*call.ranks}] for rank in pair
        )
        assert first == second, f"ranks {pair} started their collectives in different orders"
    streams = defaultdict(lambda: defaultdict(deque))
    for rank, calls in enumerate(calls_by_rank):
        for call in calls:
            streams[(call.group, *call.ranks)][rank].append(call)
    for (_, *ranks), queues in streams.items():
        _replay({rank: queues[rank] for rank in ranks})


def _replay(queues):
    """A group has one stream on each rank, for batches and collectives alike. A send ends only with its receive."""
    while any(queues.values()):
        heads = {rank: queue[0] for rank, queue in queues.items() if queue}
        batches = {rank: call for rank, call in heads.items() if call.name == "batch"}
        if not batches and len(heads) == len(queues):
            arguments = {rank: call.arguments for rank, call in heads.items()}
            assert len({*arguments.values()}) == 1, f"the ranks disagree about a collective: {arguments}"
            batches = heads
        has_delivered = _deliver(batches)
        done = [rank for rank, call in batches.items() if not call.sends and not call.receives]
        waiting = {rank: call.name for rank, call in heads.items()}
        assert done or has_delivered, f"NCCL would deadlock, with the ranks in these calls: {waiting}"
        for rank in done:
            queues[rank].popleft()


def _deliver(calls):
    """Take out each send that meets its receive. Those of two ranks meet in the order posted."""
    has_delivered = False
    for sender, call in calls.items():
        for send in list(call.sends):
            receiver, sent = send
            receives = calls[receiver].receives if receiver in calls else []
            if receive := next((each for each in receives if each[0] == sender), None):
                assert sent == receive[1], f"rank {sender} sends {sent}, but rank {receiver} receives {receive[1]}"
                call.sends.remove(send)
                receives.remove(receive)
                has_delivered = True
    return has_delivered
