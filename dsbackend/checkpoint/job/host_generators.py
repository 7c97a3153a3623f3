"""The global generators of Python, NumPy and torch, and how far apart two states of one are.

All three are Mersenne Twisters. A generator that was only drawn from is further on in the same stream of 32-bit words,
and one that was seeded is in another stream. That tells the two apart without wrapping any seeding function.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_DRAWS = 1 << 24  # How far a search goes, in about 0.1 s. A state that is further off counts as newly seeded.
_CHUNK = 1 << 16
_STATE_WORDS = 624


class HostGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]
    to_numpy: Callable[[Any], Any]  # From its own form of a state to that of `np.random.MT19937`.

    def draws_between(self, earlier: Any, later: Any, limit: int = _MAX_DRAWS) -> int | None:
        """How many words lead from one state to the other, or None if that is not within `limit`."""
        states = self.to_numpy(earlier), self.to_numpy(later)
        if any(state["bit_generator"] != "MT19937" for state in states):  # NumPy's can be exchanged for another kind.
            return 0 if repr(states[0]) == repr(states[1]) else None
        source, target = np.random.MT19937(0), np.random.MT19937(0)
        source.state, target.state = states
        wanted = target.random_raw(4)  # The next outputs identify a place in the stream.
        tail = source.random_raw(len(wanted))
        for start in range(0, limit + 1, _CHUNK):
            words = np.concatenate([tail, source.random_raw(min(_CHUNK, limit + 1 - start))])
            for at in np.flatnonzero(words[: -len(wanted)] == wanted[0]):
                if np.array_equal(words[at : at + len(wanted)], wanted):
                    return start + int(at)
            tail = words[-len(wanted) :]
        return None


def _twister(words: Any, position: int) -> dict[str, Any]:
    return {"bit_generator": "MT19937", "state": {"key": np.array(words, np.uint32), "pos": position}}


def _from_python(state: tuple[Any, ...]) -> dict[str, Any]:
    *words, position = state[1]
    return _twister(words, position)


def _from_torch(state: torch.Tensor) -> dict[str, Any]:
    """torch stores the seed, a count of the words that are left, a position, and then the words in 64 bits each."""
    data = state.numpy()
    num_left = int(data[8:12].view(np.int32)[0])
    return _twister(data[24 : 24 + 8 * _STATE_WORDS].view(np.uint64), _STATE_WORDS + 1 - num_left)


HOST_GENERATORS = {
    "python": HostGenerator(random.getstate, random.setstate, _from_python),
    "numpy": HostGenerator(lambda: np.random.get_state(legacy=False), np.random.set_state, lambda state: state),
    "cpu": HostGenerator(torch.get_rng_state, torch.set_rng_state, _from_torch),
}


def host_states() -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in HOST_GENERATORS.items()}
