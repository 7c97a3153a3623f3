"""Delays that bring races out on a real GPU, where work on tiny tensors ends before a missing wait can matter.

Before each copy and each collective, both the compute stream and the transfer spin for a random time. So either may
be the late one.
"""

import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from dsbackend.device.memory import AcceleratorMemory

_MAX_CYCLES = 4_000_000  # About 2 ms, which is far longer than the host takes to launch what follows.
# Methods of a process group. torch 2.13 renamed the last three.
_COLLECTIVES = (
    *("allreduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single"),
    *("_allgather_base", "_reduce_scatter_base", "alltoall_base"),
)


@contextmanager
def delayed_transfers():
    generator, side = random.Random(0), torch.cuda.Stream()

    def spin(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(generator.randrange(_MAX_CYCLES))

    def delayed_copy(memory, out, tensor, copy=AcceleratorMemory.copy):
        spin(memory._upload if out.is_cuda else memory._download)
        started = copy(memory, out, tensor)
        spin(torch.cuda.current_stream())
        return started

    def delayed(collective):
        def call(*args, **kwargs):
            # A blocking collective runs on the caller's stream, so nothing can overtake it.
            if not getattr(kwargs.get("opts", args[-1]), "asyncOp", True):
                return collective(*args, **kwargs)
            side.wait_stream(torch.cuda.current_stream())
            spin(side)
            with torch.cuda.stream(side):  # NCCL's stream waits for the current one.
                work = collective(*args, **kwargs)
            spin(torch.cuda.current_stream())
            return work

        return call

    collectives = [(dist.ProcessGroup, name) for name in _COLLECTIVES if hasattr(dist.ProcessGroup, name)]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(AcceleratorMemory, "copy", delayed_copy))
        for owner, name in [*collectives, (dist, "batch_isend_irecv")]:
            patches.enter_context(mock.patch.object(owner, name, delayed(getattr(owner, name))))
        yield
