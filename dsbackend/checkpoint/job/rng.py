"""The random number generators that a training step may draw from, and when a resume restores them.

Note [Deferred generators]: a script that resumes in the middle of an epoch seeds, loads, shuffles its data again and
skips the batches that it has had. If the load restored the generator that shuffles, the order would differ, and samples
would be lost. Every other script needs its generators back at once: for the next epoch's order, or for the next batch.

So a load restores a generator at once, unless the saving job may have shuffled with it and was not at the end of an
epoch. Then it waits until the first training forward, and does nothing if the script has seeded that generator since.
"""

from contextlib import suppress
from typing import Any

import torch

from dsbackend._torch_private import DataLoaderIterator
from dsbackend.activation_checkpointing.rng import get_cuda_rng_tracker
from dsbackend.checkpoint.job.host_generators import HOST_GENERATORS, host_states
from dsbackend.checkpoint.job.instances import live_instances
from dsbackend.device.current import default_generator, is_accelerator

States = dict[str, Any]  # By the name of the host's generator.


class RngStates:
    """It watches what the job draws around its first two steps, to learn which generators may shuffle its data."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._at_start = host_states()
        self._before_first_step: States | None = None
        self._after_first_step: States | None = None
        self._before_second_step: States | None = None
        # These two come from a checkpoint until this job has seen enough itself.
        self._shuffling: list[str] = []
        self._epoch_length: int | None = None  # In micro-batches. It is 0 for a DataLoader that has no length.
        self._is_shuffling_known = False
        self._deferred: dict[str, tuple[Any, Any]] = {}  # The state at the load, and the saved one.

    def before_training(self) -> None:
        if self._before_first_step is None:
            self._before_first_step = host_states()
            self._find_epoch_length(self._before_first_step)
        elif self._after_first_step and self._before_second_step is None:
            self._before_second_step = host_states()
        if self._deferred:
            self.restore()

    def after_update(self) -> None:
        if self._after_first_step is None:
            self._after_first_step = host_states()

    def restore(self) -> None:
        for name, state in self._due().items():
            HOST_GENERATORS[name].set_state(state)
        self._deferred = {}

    def state_dict(self, num_micro_batches: int) -> dict[str, Any]:
        """`num_micro_batches` is how many this rank has trained on in the entire run."""
        self._find_shuffling()
        is_epoch_end = bool(self._epoch_length and num_micro_batches % self._epoch_length == 0)
        state = host_states() | self._due()
        state["tracker"] = get_cuda_rng_tracker().get_states()  # For dropout under tensor parallelism.
        if is_accelerator(self._device):
            state[self._device.type] = default_generator(self._device).get_state()
        return state | {"shuffling": self._shuffling, "epoch_length": self._epoch_length, "is_epoch_end": is_epoch_end}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """None only cancels what an earlier load has deferred."""
        self._deferred = {}
        if state is None:
            return
        self._shuffling = state.get("shuffling", [])
        self._epoch_length = state.get("epoch_length")
        for name, generator in HOST_GENERATORS.items():
            if name in self._shuffling and not state["is_epoch_end"]:
                self._deferred[name] = generator.get_state(), state[name]
                continue
            generator.set_state(state[name])
            if self._before_first_step is None:
                self._at_start[name] = state[name]

        saved_on = next((key for key, value in state.items() if key != "cpu" and torch.is_tensor(value)), "cpu")
        if saved_on != self._device.type:  # The rest belongs to another kind of generator.
            return
        get_cuda_rng_tracker().set_states(get_cuda_rng_tracker().get_states() | state["tracker"])
        if is_accelerator(self._device):
            default_generator(self._device).set_state(state[saved_on])

    def _due(self) -> States:
        """The deferred states, less those that user code has since seeded, set, or passed by replaying its draws."""
        due = {}
        for name, (at_load, saved) in self._deferred.items():
            generator = HOST_GENERATORS[name]
            drawn = generator.draws_between(at_load, generator.get_state())
            if drawn == 0 or (drawn is not None and generator.draws_between(at_load, saved, drawn) is None):
                due[name] = saved
        return due

    def _find_epoch_length(self, now: States) -> None:
        """A DataLoader that is being iterated at the first training forward has the training data."""
        if all(each.draws_between(self._at_start[name], now[name], 0) == 0 for name, each in HOST_GENERATORS.items()):
            return  # Nothing was shuffled.
        for iterator in live_instances(DataLoaderIterator):
            length = 0
            with suppress(TypeError, NotImplementedError):
                length = len(iterator)
            # A resumed job may iterate over only the rest of its epoch.
            self._epoch_length = max(self._epoch_length or 0, length)

    def _find_shuffling(self) -> None:
        if self._is_shuffling_known or self._before_first_step is None:
            return
        self._is_shuffling_known = self._before_second_step is not None
        known = [] if self._is_shuffling_known else self._shuffling
        self._shuffling = [name for name in HOST_GENERATORS if name in known or self._may_shuffle(name)]

    def _may_shuffle(self, name: str) -> bool:
        """Whether more was drawn before the first step than it takes to make a batch."""
        assert self._before_first_step is not None
        draws_between = HOST_GENERATORS[name].draws_between
        per_batch = None
        if self._after_first_step and self._before_second_step:
            per_batch = draws_between(self._after_first_step[name], self._before_second_step[name]) or 0
        at_first = draws_between(self._at_start[name], self._before_first_step[name])
        if self._epoch_length is not None or per_batch == 0:  # torch's samplers draw only a seed, so a few words count.
            return at_first not in (0, per_batch or 0)
        # Without a DataLoader, the script may sample each batch, which takes a varying number of draws.
        return per_batch is not None and at_first is not None and at_first > 2 * per_batch
