"""Taking over methods of the optimizer that was given to `initialize`, which user code may go on calling."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from dsbackend._torch_private import mark_as_scheduler_wrapper


class Override:
    """Takes the place of one optimizer's method. It keeps neither that optimizer nor the engine alive.

    `handler` is a bound method. It gets `leading`, then the optimizer's own method, and then the call's arguments.
    """

    def __init__(self, optimizer: Optimizer, name: str, handler: Callable[..., Any], *leading: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._name = name
        self._handler = weakref.WeakMethod(handler)
        self._leading = leading
        self._previous = vars(optimizer).get(name)
        mark_as_scheduler_wrapper(self)  # A scheduler's own wrapper would call the class's method, and bypass this.
        vars(optimizer)[name] = self
        weakref.finalize(handler.__self__, _remove, weakref.ref(self)).atexit = False  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._own_method()
        handler = self._handler()
        return handler(*self._leading, method, *args, **kwargs) if handler else method(*args, **kwargs)

    def remove(self) -> None:
        optimizer = self._optimizer()
        self._handler = lambda: None  # type: ignore[assignment]  # User code may have wrapped it, or kept it.
        if optimizer is not None and vars(optimizer).get(self._name) is self:
            del vars(optimizer)[self._name]
            if self._previous is not None:
                vars(optimizer)[self._name] = self._previous

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the optimizer belongs to no engine, and a pickled one must load without this library."""
        optimizer = self._optimizer()
        return partial, (getattr(type(optimizer), self._name), optimizer)

    def _own_method(self) -> Callable[..., Any]:
        if self._previous is not None:
            return self._previous
        optimizer = self._optimizer()
        defined = next(vars(kind)[self._name] for kind in type(optimizer).__mro__ if self._name in vars(kind))
        return defined.__get__(optimizer, type(optimizer))


def _remove(reference: weakref.ref[Override]) -> None:
    if override := reference():
        override.remove()
