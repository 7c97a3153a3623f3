"""torch.save files, read with `weights_only` and written without importing the classes that they name."""

import argparse
import pathlib
import pickle
import types
from collections.abc import Callable
from functools import cache
from typing import IO, Any

import numpy as np
import torch

from dsbackend.checkpoint.contents import some
from dsbackend.errors import CheckpointError

_TRUST = "If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 for the job, or give the tool --trust."
HOW_TO_LOAD = f"To load them, first allow these classes with torch.serialization.add_safe_globals. {_TRUST}"


class StandIn:
    """Takes the place of an object whose class is not loaded. It runs nothing, and pickles back to what it was."""

    global_name = ""
    args: tuple[Any, ...]
    was_called = False
    state: Any = None

    def __new__(cls, *args: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *args: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        if self.was_called:
            return type(self), self.args, self.state
        return __newobj__, (type(self), *self.args), self.state


def __newobj__(cls: type, *args: Any) -> Any:
    """pickle recognises this name, and writes its instruction that makes an object without calling the class."""
    return cls.__new__(cls, *args)


@cache
def stand_in(global_name: str) -> type[StandIn]:
    return type(global_name.rpartition(".")[2], (StandIn,), {"global_name": global_name})


def make(global_name: str, **attributes: Any) -> StandIn:
    """What `save` writes as an instance of the named class with these attributes."""
    instance = StandIn.__new__(stand_in(global_name))
    instance.state = attributes
    return instance


def load(source: pathlib.Path | IO[bytes], where: object, *, trust: bool, inert: bool, **options: Any) -> Any:
    """Load a torch.save file. A class that is not known to be safe becomes a `StandIn` if `inert`, else an error."""
    options.setdefault("map_location", "cpu")
    try:
        if trust:
            return torch.load(source, weights_only=False, pickle_module=_module(Unpickler=_Unpickler), **options)
        unknown = unknown_classes(source)
        if unknown and not inert:
            raise CheckpointError(f"{where} holds objects of {some(unknown)}, which could run any code. {HOW_TO_LOAD}")
        allowed: list[Any] = [(value, name) for name, value in _harmless().items()]
        allowed += [(stand_in(name), name) for name in unknown]
        with torch.serialization.safe_globals(allowed):
            return torch.load(source, weights_only=True, **options)
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or error
        raise CheckpointError(f"{where} holds something that cannot be loaded safely ({cause}). {_TRUST}") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(f"Cannot read {where}: {type(error).__name__}: {error}") from error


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
                storages.setdefault(obj.untyped_storage()._cdata, obj.untyped_storage())
            return NotImplemented

    torch.save(content, target, pickle_module=_module(Pickler=Pickler))
    return list(storages.values())


@cache
def _harmless() -> dict[str, Callable[..., Any]]:
    """Plain data that jobs often keep in their client state."""
    numeric_dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?U"}
    classes = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, np.ndarray, np.dtype, *numeric_dtypes]
    found: dict[str, Any] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2.
        found[f"{module}._reconstruct"] = np.empty(0).__reduce__()[0]
        found[f"{module}.scalar"] = np.float32(0).__reduce__()[0]
    return found


class _Pickler(pickle._Pickler):  # The C pickler insists on importing every class that it names.
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, StandIn)):
            return super().save_global(obj, name)  # type: ignore[misc]
        module, _, name = obj.global_name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        self.memoize(obj)  # type: ignore[attr-defined]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "deepspeed":  # It may be absent, and its readers here expect stand-ins.
            return stand_in(f"{module}.{name}")
        return super().find_class(module, name)


def _module(**members: Any) -> Any:
    """torch takes a pickler or an unpickler only as a member of a module."""
    return types.SimpleNamespace(__name__=__name__, **members)
