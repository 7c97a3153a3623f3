"""Named random streams, so that dropout can differ between tensor-parallel ranks in some places and agree in others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dsbackend.activation_checkpointing.options import options
from dsbackend.device.current import default_generator, device_type
from dsbackend.errors import UsageError

MODEL_PARALLEL_STREAM = "model-parallel-rng"
_MODEL_PARALLEL_OFFSET = 2718  # Megatron's and DeepSpeed's, so that a seed gives the same numbers here.


class CudaRNGStatesTracker:
    """Named states of the default generator of this rank's device, which may be the CPU."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all streams."""
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        """Return the generator state of each stream, by name."""
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        """Replace all streams.

        Args:
            states: A result of `get_states`.
        """
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a new stream.

        Args:
            name: A name that no other stream has.
            seed: A seed that no other stream has.
        """
        if name in self.states_ or seed in self.seeds_:
            taken = f"name {name!r}" if name in self.states_ else f"seed {seed}"
            raise UsageError(f"The RNG tracker already has a stream with the {taken}. Pick another, or call reset().")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(_generator().device).manual_seed(seed).get_state()

    @contextmanager
    def replaying(self, states: Mapping[str, Tensor]) -> Iterator[None]:
        """Within this context the streams repeat what they once gave, and afterwards they go on as before it.

        Args:
            states: What `get_states` returned at that time.
        """
        current = self.get_states()
        self.set_states(states)
        try:
            yield
        finally:
            self.set_states(current)

    @contextmanager
    def fork(self, name: str = MODEL_PARALLEL_STREAM) -> Iterator[None]:
        """Within this context, random numbers come from a named stream, and the default one stays as it was.

        Args:
            name: The stream. The default differs between tensor-parallel ranks.
        """
        if name not in self.states_:
            raise UsageError(
                f"The RNG tracker has no stream {name!r}; it has {list(self.states_)}. Call "
                "checkpointing.model_parallel_cuda_manual_seed, or the tracker's add, first."
            )
        generator = _generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """Return the process's tracker of named random streams."""
    return _tracker


def set_device_rng_state(new_state: Tensor, device: int | str | torch.device = -1) -> None:
    """Set the state of a device's default generator. -1 stands for the current device."""
    if isinstance(device, int):
        device = torch.device(device_type(), device) if device >= 0 else device_type()
    default_generator(torch.device(device)).set_state(new_state)


def model_parallel_cuda_manual_seed(seed: int, *, tensor_rank: int | None = None) -> None:
    """Seed the default stream alike on all ranks, and the tracker's model-parallel stream by tensor-parallel rank.

    Args:
        seed: The same number on all tensor-parallel ranks.
        tensor_rank: This rank's number among them. By default it comes from the `mpu_` of `configure`.
    """
    _tracker.reset()
    _generator().manual_seed(seed)
    _tracker.add(MODEL_PARALLEL_STREAM, _model_parallel_seed(seed, tensor_rank))


def model_parallel_reconfigure_tp_seed(seed: int) -> None:
    """Seed the tracker's model-parallel stream again, and leave the default stream as it is.

    Args:
        seed: The same number on all tensor-parallel ranks.
    """
    with _tracker.fork():
        _generator().manual_seed(_model_parallel_seed(seed, None))


def _model_parallel_seed(seed: int, tensor_rank: int | None) -> int:
    if tensor_rank is None:
        tensor_rank = options.tensor_group.rank if options.tensor_group else 0
    return seed + _MODEL_PARALLEL_OFFSET + tensor_rank


def _generator() -> torch.Generator:
    return default_generator(torch.device(device_type()))
