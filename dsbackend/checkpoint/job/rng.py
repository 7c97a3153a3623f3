"""The random number generators that a training step may draw from, and when a resume restores them.

Many programs seed, load a checkpoint, shuffle their data and skip the batches that they have had. They need the host's
generators as they seeded them for the shuffle, and as they were saved for dropout. So a load leaves those alone until
training starts. The exception is a generator from which the saving job drew nothing more before its first step than
before its second: it shuffles nothing, and may make the first batch's noise, so it is restored at once.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsbackend.activation_checkpointing.rng import get_cuda_rng_tracker

_MAX_DRAWS = 1 << 24  # How far a search goes, in about 0.1 s. A state that is further off counts as newly seeded.
_CHUNK = 1 << 16
_WORDS = 624  # In the state of a Mersenne Twister, which all three host generators are.


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]
    in_numpy_form: Callable[[Any], dict[str, Any]]


def _twister(key: Any, position: int) -> dict[str, Any]:
    return {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}


def _from_torch(state: Tensor) -> dict[str, Any]:
    """torch stores the seed, a count of the words that are left, a position, and then the words in 64 bits each."""
    data = state.numpy()
    return _twister(data[24 : 24 + 8 * _WORDS].view(np.uint64), _WORDS + 1 - int(data[8:12].view(np.int32)[0]))


_HOST = {
    "python": _Generator(random.getstate, random.setstate, lambda state: _twister(state[1][:-1], state[1][-1])),
    "numpy": _Generator(lambda: np.random.get_state(legacy=False), np.random.set_state, lambda state: state),
    "cpu": _Generator(torch.get_rng_state, torch.set_rng_state, _from_torch),
}


class RngStates:
    """The engine calls `before_training` before each training forward and update, and `after_update` after the last."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The states at `initialize`, before the first step, after it, and before the second.
        self._history = [_host_states()]
        self._restored_at_load: list[str] = []  # What is known so far, from the history or from a checkpoint.
        self._num_judged = 1  # How long the history was then.
        self._pending: dict[str, tuple[Any, Any]] = {}  # The state at the load, and the saved one.

    def before_training(self) -> None:
        if len(self._history) in (1, 3):
            self._history.append(_host_states())
        if self._pending:
            self.restore()

    def after_update(self) -> None:
        if len(self._history) == 2:
            self._history.append(_host_states())

    def restore(self) -> None:
        for name, state in self._due().items():
            _HOST[name].set_state(state)
        self._pending = {}

    def state_dict(self) -> dict[str, Any]:
        state = _host_states() | self._due()
        state["tracker"] = get_cuda_rng_tracker().get_states()  # For dropout under tensor parallelism.
        if self._device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self._device)
        if self._num_judged < len(self._history):
            self._num_judged = len(self._history)
            known = self._restored_at_load if len(self._history) < 4 else ()
            self._restored_at_load = [name for name in _HOST if name in known or self._shuffles_nothing(name)]
        state["restored_at_load"] = self._restored_at_load
        return state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """None only cancels what an earlier load has left to do."""
        self._pending = {}
        if state is None:
            return
        self._restored_at_load = state.get("restored_at_load", [])
        for name, generator in _HOST.items():
            if name in self._restored_at_load:
                generator.set_state(state[name])
                if len(self._history) == 1:
                    self._history[0][name] = state[name]
            else:
                self._pending[name] = generator.get_state(), state[name]
        if (self._device.type == "cuda") != ("cuda" in state):  # The rest belongs to another kind of generator.
            return
        get_cuda_rng_tracker().set_states(get_cuda_rng_tracker().get_states() | state["tracker"])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"], self._device)

    def _due(self) -> dict[str, Any]:
        """The saved states, less those that the program has since seeded, set, or passed by replaying its draws."""
        due = {}
        for name, (at_load, saved) in self._pending.items():
            drawn = _draws_between(name, at_load, _HOST[name].get_state(), _MAX_DRAWS)
            if drawn == 0 or (drawn is not None and _draws_between(name, at_load, saved, drawn) is None):
                due[name] = saved
        return due

    def _shuffles_nothing(self, name: str) -> bool:
        states = [states[name] for states in self._history]
        per_step = (_draws_between(name, states[2], states[3], _MAX_DRAWS) or 0) if len(states) == 4 else 0
        return _draws_between(name, states[0], states[1], per_step) in (0, per_step)


def _host_states() -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in _HOST.items()}


def _draws_between(name: str, earlier: Any, later: Any, limit: int) -> int | None:
    """How many 32-bit words lead from one state to the other, or None if that is not within `limit`."""
    first, second = (_HOST[name].in_numpy_form(state) for state in (earlier, later))
    if first["bit_generator"] != "MT19937" or second["bit_generator"] != "MT19937":  # NumPy's can be exchanged.
        return 0 if repr(first) == repr(second) else None
    source, target = np.random.MT19937(0), np.random.MT19937(0)
    source.state, target.state = first, second  # type: ignore[assignment]
    wanted = target.random_raw(4)  # The next outputs identify a place in the stream.
    tail = source.random_raw(len(wanted))
    for start in range(0, limit + 1, _CHUNK):
        words = np.concatenate([tail, source.random_raw(min(_CHUNK, limit + 1 - start))])
        for at in np.flatnonzero(words[: -len(wanted)] == wanted[0]):
            if np.array_equal(words[at : at + len(wanted)], wanted):
                return start + int(at)
        tail = words[-len(wanted) :]
    return None
