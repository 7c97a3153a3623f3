"""Random numbers under tensor parallelism.

The ranks of a tensor-parallel group share one stream, so dropout on a replicated tensor is the same on each. For a
sharded tensor, such as the attention heads, each rank draws from a stream of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsbackend.device.current import default_generator
from dsbackend.distributed.group import Group
from dsbackend.parallel.groups import tensor_group


@contextmanager
def independent_randomness(group: Group | None = None) -> Iterator[None]:
    """Within this context random numbers differ across the tensor-parallel ranks.

    The seed comes from torch's default generator. So there is no other state, and whatever restores that generator
    (any kind of activation checkpointing, or a resume) repeats the numbers.

    Args:
        group: The ranks that are to differ. The default is the current tensor-parallel group.
    """
    group = group or tensor_group()
    if group is None:
        yield
        return
    seed = int(torch.randint(1 << 62, (), device="cpu")) + group.rank
    generator = default_generator(group.device)
    shared = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(shared)


def share_random_stream(group: Group) -> None:
    """Give every rank the first one's state of the device's generator."""
    generator = default_generator(group.device)
    state = generator.get_state().to(group.device)
    group.broadcast(state, "the random state").wait()
    generator.set_state(state.cpu())
