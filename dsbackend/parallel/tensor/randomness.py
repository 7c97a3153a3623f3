"""Random numbers under tensor parallelism.

The ranks of a tensor-parallel group share one stream, so dropout on a replicated tensor is the same on each. For a
sharded tensor, such as the attention heads, each rank draws from a stream of its own.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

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
    with seeded(group.device, int(torch.randint(1 << 62, (), device="cpu")) + group.rank):
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Within this context the device's random numbers come from `seed`. Its own stream is left as it was."""
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def draw_shared_seed(device: torch.device) -> int:
    """A seed that is the same on the ranks that share the device's stream. Reading a drawn one would wait for it."""
    state = default_generator(device).get_state()
    torch.rand((), device=device)  # So that the next seed differs.
    return int.from_bytes(hashlib.blake2b(state.numpy().tobytes(), digest_size=7).digest(), "little")


def seeded_dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout whose mask depends only on `seed`, an integer on the host. Unlike `seeded`, it can be compiled."""
    return x * _dropout_mask(x.detach(), p, seed) * (1 / (1 - p) if p < 1 else 0)


@torch.library.custom_op("dsbackend::dropout_mask", mutates_args=())
def _dropout_mask(like: Tensor, p: float, seed: Tensor) -> Tensor:
    with seeded(like.device, int(seed)):
        return _empty_mask(like, p, seed).bernoulli_(1 - p)


def _empty_mask(like: Tensor, p: float, seed: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)


_dropout_mask.register_fake(_empty_mask)


def share_random_stream(group: Group) -> None:
    """Give every rank the first one's state of the device's generator."""
    generator = default_generator(group.device)
    state = generator.get_state().to(group.device)
    group.broadcast(state, "the random state").wait()
    generator.set_state(state.cpu())
