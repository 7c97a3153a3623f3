"""torch.save files, read with `weights_only` and written without importing the classes that they name."""

import argparse
import datetime
import pathlib
import pickle
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any

import numpy as np
import torch

from dsbackend._torch_private import storage_id
from dsbackend.checkpoint.format.contents import some
from dsbackend.errors import CheckpointError

_TRUST = "If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 for the job, or give the tool --trust."
HOW_TO_LOAD = f"To load them, first allow these classes with torch.serialization.add_safe_globals. {_TRUST}"


class Stub:
    """Takes the place of an object whose class is not loaded. It runs nothing, and pickles back to what it was."""

    global_name = ""
    args: tuple[Any, ...]
    was_called = False
    state: Any = None
    items: list[Any] | dict[Any, Any] | None = None  # If its class is a kind of list or dict.

    def __new__(cls, *args: Any) -> "Stub":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *args: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        maker = (type(self), self.args) if self.was_called else (__newobj__, (type(self), *self.args))
        elements = iter(self.items) if isinstance(self.items, list) else None
        return *maker, self.state, elements, iter(self.items.items()) if isinstance(self.items, dict) else None


_WITH_ATTRIBUTES = Stub | argparse.Namespace | types.SimpleNamespace | OrderedDict


def __newobj__(cls: type, *args: Any) -> Any:
    """pickle recognises this name, and writes its instruction that makes an object without calling the class."""
    return cls.__new__(cls, *args)


@cache
def stub_class(global_name: str) -> type[Stub]:
    module, _, name = global_name.rpartition(".")
    return type(name, (Stub,), {"global_name": global_name, "__module__": module})


def make(global_name: str, **attributes: Any) -> Stub:
    """What `save` writes as an instance of the named class with these attributes."""
    instance = Stub.__new__(stub_class(global_name))
    instance.state = attributes
    return instance


def load(source: pathlib.Path | IO[bytes], where: object, *, trust: bool, inert: bool, **options: Any) -> Any:
    """Load a torch.save file. A class that is not known to be safe becomes a `Stub` if `inert`, else an error."""
    options.setdefault("map_location", "cpu")
    try:
        if trust:
            return torch.load(source, weights_only=False, pickle_module=_module(Unpickler=_Unpickler), **options)
        unknown = unknown_classes(source)
        if unknown and not inert:
            raise CheckpointError(f"{where} holds objects of {some(unknown)}, which could run any code. {HOW_TO_LOAD}")
        return _load_safely(source, unknown, options)
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or error
        raise CheckpointError(f"{where} holds something that cannot be loaded safely ({cause}). {_TRUST}") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(f"Cannot read {where}: {type(error).__name__}: {error}") from error


def _load_safely(source: pathlib.Path | IO[bytes], unknown: list[str], options: dict[str, Any]) -> Any:
    classes = {name: stub_class(name) for name in unknown}
    containers = _Containers()
    allowed = _harmless() | classes
    allowed |= {"collections.deque": containers.proxy(deque, list)}
    allowed |= {"collections.defaultdict": containers.proxy(defaultdict, OrderedDict)}
    while True:
        try:
            with torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
                return containers.restore(torch.load(source, weights_only=True, **options))
        except pickle.UnpicklingError as error:
            # Only the refusal to fill an object shows that its class is a container.
            refusal = re.search(r"Can only (SETITEM|append|extend).* but got (<class .*>)", str(error))
            names = [name for name, cls in classes.items() if refusal and repr(cls) == refusal[2]]
            if not refusal or not names:
                raise
            allowed[names[0]] = containers.proxy(
                classes.pop(names[0]), OrderedDict if refusal[1] == "SETITEM" else list
            )
            if not isinstance(source, pathlib.Path):
                source.seek(0)


class _Containers:
    """`weights_only` fills only plain lists and dicts. So other containers load as those, and are then rebuilt."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # By the plain one's id: itself, and what it stands for.
        self._classes: dict[type, type] = {}  # By their proxies.

    def proxy(self, cls: type, plain: type) -> type:
        """What to give the unpickler for `cls`. It calls either the class or only its `__new__`."""

        def maker(make: Callable[..., Any]) -> Callable[..., Any]:
            def make_plain(_: type, *args: Any) -> Any:
                value = plain()
                self._made[id(value)] = value, make(*self._restore(args, set()))
                return value

            return make_plain

        metaclass = type("Proxy", (type,), {"__call__": maker(cls)})
        proxy = metaclass(cls.__name__, (), {"__new__": maker(partial(cls.__new__, cls))})
        self._classes[proxy] = cls
        return proxy

    def restore(self, content: Any) -> Any:
        return self._restore(content, set())

    def _restore(self, value: Any, seen: set[int]) -> Any:
        if isinstance(value, type):
            return self._classes.get(value, value)
        if type(value) is tuple:
            return tuple(self._restore(item, seen) for item in value)
        _, result = self._made.get(id(value), (value, value))
        if id(value) in seen or not isinstance(value, list | dict | _WITH_ATTRIBUTES):
            return result
        seen.add(id(value))
        if isinstance(value, list):
            value[:] = [self._restore(item, seen) for item in value]
        elif isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._restore(item, seen)
        if isinstance(value, _WITH_ATTRIBUTES):
            self._restore(vars(value), seen)
        if result is not value and isinstance(value, list | dict):
            if isinstance(result, Stub):
                result.items, result.state = value, getattr(value, "__dict__", None) or None
            else:
                (result.extend if isinstance(result, deque) else result.update)(value)
        return result


def unknown_classes(source: pathlib.Path | IO[bytes]) -> list[str]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    if not isinstance(source, pathlib.Path):
        source.seek(0)
    return sorted(set(names) - set(_harmless()))


def save(content: Any, target: pathlib.Path | IO[bytes]) -> list[torch.UntypedStorage]:
    """Like torch.save. Returns the storages in the order in which the file numbers them."""
    storages: dict[int, torch.UntypedStorage] = {}

    class Pickler(_Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, torch.Tensor) and obj.layout is torch.strided:
                storages.setdefault(storage_id(obj), obj.untyped_storage())
            return NotImplemented

    torch.save(content, target, pickle_module=_module(Pickler=Pickler))
    return list(storages.values())


@cache
def _harmless() -> dict[str, Callable[..., Any]]:
    """Plain data that jobs often keep in their client state."""
    numeric_dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?U"}
    classes = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, np.ndarray, np.dtype, *numeric_dtypes]
    classes += [list, dict, tuple, frozenset, deque, defaultdict, int, float, bool, str, range, slice]
    classes += [datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone]
    found: dict[str, Any] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2.
        found[f"{module}._reconstruct"] = np.empty(0).__reduce__()[0]
        found[f"{module}.scalar"] = np.float32(0).__reduce__()[0]
    return found


class _Pickler(pickle._Pickler):  # The C pickler insists on importing every class that it names.
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, Stub)):
            return super().save_global(obj, name)  # type: ignore[misc]
        module, _, name = obj.global_name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        self.memoize(obj)  # type: ignore[attr-defined]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "deepspeed":  # It may be absent, and its readers here expect stubs.
            return stub_class(f"{module}.{name}")
        return super().find_class(module, name)


def _module(**members: Any) -> Any:
    """torch takes a pickler or an unpickler only as a member of a module."""
    return types.SimpleNamespace(__name__=__name__, **members)
