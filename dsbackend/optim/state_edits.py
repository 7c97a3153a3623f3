"""Noticing what user code has done to `optimizer.state`.

Note [Edits to the state]: `optimizer.state` is an ordinary dict, keyed by the model's parameters. Its tensors are this
rank's part of the state itself, so an edit in place needs nothing more. Any other edit runs no code of ours: replacing
a tensor, deleting an entry, clearing the dict or loading a state dict. So an update takes a fingerprint of the dict,
and looks through the entries only when that has changed. Every rank makes the same edit.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

State = dict[str, Any]  # One parameter's entry in `optimizer.state`.


class Fingerprint:
    """Which entries an optimizer's `state` has, and where their values lie."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._values = list(state.values())
        self._entries = [entry for entry in self._values if isinstance(entry, dict)]
        self.addresses = self._read_addresses()

    def matches(self, state: Mapping[Any, Any]) -> bool:
        """It runs in every step, so its loops are all in C."""
        has_same_entries = len(state) == len(self._values) and all(map(is_, state.values(), self._values))
        return has_same_entries and self._read_addresses() == self.addresses

    def _read_addresses(self) -> list[int]:
        try:
            return list(map(Tensor.data_ptr, chain.from_iterable(map(dict.values, self._entries))))
        except (TypeError, RuntimeError):
            return list(map(address_of, chain.from_iterable(map(dict.values, self._entries))))


def address_of(value: object) -> int:
    """Unlike `id`, it also changes when a tensor's `data` is replaced."""
    return value.data_ptr() if type(value) is Tensor and not value.is_sparse else id(value)


class LazyState(dict[str, Any]):
    """An entry whose tensors are not in this rank's memory. `fetch` gives one when it is asked for, or None."""

    def __init__(self, fetch: Callable[[str], Tensor | None]) -> None:
        super().__init__()
        self._fetch = fetch

    def __missing__(self, name: str) -> Tensor:
        if (value := self._fetch(name)) is None:
            raise KeyError(name)
        self[name] = value
        return value

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)
