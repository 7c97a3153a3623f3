"""Noticing what user code has done to `optimizer.state`.

Note [Edits to the state]: `optimizer.state` is an ordinary dict, keyed by the model's parameters. Its tensors are this
rank's part of the state itself, so an edit in place needs nothing more. Any other edit runs no code of ours: replacing
a tensor, deleting an entry, clearing the dict or loading a state dict. So an update records the dict, and looks
through the entries only when it differs from that record. Every rank makes the same edit.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsbackend._torch_private import storage_use_count, without_subclass_dispatch
from dsbackend.optim.state_shard import StateShard
from dsbackend.optim.state_view import StateView

State = dict[str, Any]  # One parameter's entry in `optimizer.state`.
_PLAIN = (Tensor, StateView, StateShard)


class Snapshot:
    """A shallow copy of a `state` whose tensors are views of a few `buffers`. It is compared in every step.

    Reading every view's address would cost a small model 1% of its step. But replacing a view's `data` changes how many
    tensors use the buffer, so the addresses are read only then, apart from those of the first entry.
    """

    def __init__(self, state: Mapping[Any, Any], buffers: Sequence[Tensor]) -> None:
        self._values = list(state.values())
        self._entries = [entry for entry in self._values if isinstance(entry, dict)]
        self._copies = [dict(dict.items(entry)) for entry in self._entries]
        self._views = [value for entry in self._entries for value in dict.values(entry) if type(value) in _PLAIN]
        self._unread = self._read_unread()
        self._addresses = list(map(address_of, self._views))
        self._num_first = len(self._entries[0]) if self._entries else 0
        self._buffers = buffers
        self._use_counts: list[int] = []

    def matches(self, state: Mapping[Any, Any]) -> bool:
        if not _are_same(state, self._values) or (self._unread and self._read_unread() != self._unread):
            return False
        try:
            with _RefusingTensors():
                if self._entries != self._copies:
                    return False
        except _TensorsCompared:
            return False
        use_counts = list(map(storage_use_count, self._buffers))
        count = self._num_first if use_counts == self._use_counts else len(self._views)
        self._use_counts = use_counts
        return list(map(address_of, self._views[:count])) == self._addresses[:count]

    def _read_unread(self) -> list[frozenset[str]]:
        return [entry.unread for entry in self._entries if isinstance(entry, LazyState)]


class _TensorsCompared(Exception):
    pass


class _RefusingTensors(TorchFunctionMode):
    """Dicts compare their values by identity first. So a tensor is asked only if it has been replaced."""

    def __torch_function__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _TensorsCompared


class Fingerprint:
    """Which entries a `state` has, and where their values lie. It lets a tensor that has been replaced be freed."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._values = list(state.values())
        self._entries = [entry for entry in self._values if isinstance(entry, dict)]
        self.addresses = self._read_addresses()

    def matches(self, state: Mapping[Any, Any]) -> bool:
        return _are_same(state, self._values) and self._read_addresses() == self.addresses

    def _read_addresses(self) -> list[int]:
        try:
            with without_subclass_dispatch():
                return list(map(Tensor.data_ptr, chain.from_iterable(map(dict.values, self._entries))))
        except (TypeError, RuntimeError):
            return list(map(address_of, chain.from_iterable(map(dict.values, self._entries))))


def _are_same(state: Mapping[Any, Any], values: Sequence[object]) -> bool:
    return len(state) == len(values) and all(map(is_, state.values(), values))


def address_of(value: Any) -> int:
    """Unlike `id`, it also changes when a tensor's `data` is replaced."""
    with without_subclass_dispatch():
        return value.data_ptr() if type(value) in _PLAIN and not value.is_sparse else id(value)


class LazyState(dict[str, Any]):
    """An entry whose tensors are not in this rank's memory. Libraries that map over dicts call its constructor.

    Each is read when it is first asked for, and all are when the entry is iterated. `dict.items` gives those read.
    """

    unread: frozenset[str] = frozenset()
    _fetch: Callable[[str], Tensor]
    _has_any_name = False

    @classmethod
    def of(cls, fetch: Callable[[str], Tensor], names: Iterable[str] | None = None) -> "LazyState":
        """Without `names`, it gives a tensor for any name, and lists only those that it has given."""
        entry = cls()
        entry._fetch = fetch
        entry.unread = frozenset(names or ())
        entry._has_any_name = names is None
        return entry

    def __missing__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        self[name] = value = self._fetch(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self.unread -= {name}
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __contains__(self, name: Any) -> bool:
        return self._has_any_name or name in self.unread or super().__contains__(name)

    def __len__(self) -> int:
        return len(self.unread | super().keys())

    def __iter__(self) -> Iterator[str]:
        return iter([*super().keys(), *sorted(self.unread - super().keys())])

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        self.unread -= {name}
        return super().pop(name, *default)

    def clear(self) -> None:
        self.unread = frozenset()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `weights_only` loads this.
