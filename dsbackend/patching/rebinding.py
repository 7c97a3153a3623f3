"""Running a class's own forward with one of the global names that it uses changed, for that call alone.

Patching the name in its Python module would also change every other model of that family in the process.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn


def global_used_by_forward(module: nn.Module, name: str) -> Any:
    """The value of the global `name`, or None if the module's forward does not use it."""
    forward = inspect.unwrap(type(module).forward)
    is_used = isinstance(forward, FunctionType) and name in forward.__code__.co_names
    return forward.__globals__.get(name) if is_used else None


def forward_with_global(module: nn.Module, name: str, value: Any) -> Callable[..., Any] | None:
    """The forward of the module's class with the global `name` set to `value`, or None if it cannot be copied."""
    forward = _rebound(type(module).forward, name, value)
    return None if forward is None else _shared_forward(type(module), name, value, forward)  # type: ignore[arg-type]


@functools.cache
def _shared_forward(kind: type[nn.Module], name: str, value: Any, _current: object) -> "_ReboundForward":
    """All layers of a class get the same object, because torch 2.6 would compile a layer anew for another one."""
    return _ReboundForward(kind, name, value)


class _ReboundForward:
    """A copied function cannot be pickled by name, so this pickles as the arguments that make it."""

    def __init__(self, kind: type[nn.Module], name: str, value: Any) -> None:
        self._arguments = (kind, name, value)
        self._forward: Any = _rebound(kind.forward, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReboundForward, self._arguments


@functools.cache
def _rebound(function: Any, name: str, value: Any) -> Callable[..., Any] | None:
    """A copy of `function`, and of each decorator around it. None if a decorator is not a plain closure."""
    if not isinstance(function, FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__ or ()
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        # Without its module's name, or torch.compile would look the globals up there.
        namespace = {key: item for key, item in namespace.items() if key != "__name__"} | {name: value}
    else:
        inner = _rebound(wrapped, name, value)
        if inner is None or not any(_holds(cell, wrapped) for cell in closure):
            return None
        closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in closure)
    result = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The variable was never assigned.
        return False
