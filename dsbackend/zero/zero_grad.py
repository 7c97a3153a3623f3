"""The model's own `zero_grad`, which would otherwise miss the gradients that are in shards."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class ZeroGrad:
    """Takes the place of one module's method. It keeps neither the module nor the engine alive."""

    def __init__(self, module: nn.Module, discard: Callable[[bool], bool]) -> None:
        """`discard` takes `set_to_none`, and returns False if the gradients are to be kept."""
        self._module = weakref.ref(module)
        self._discard = weakref.WeakMethod(discard)

    def __call__(self, set_to_none: bool = True) -> None:
        discard, module = self._discard(), self._module()
        if module is not None and (discard is None or discard(set_to_none)):
            # A subclass's own method may take no argument.
            type(module).zero_grad(module, *(() if set_to_none else (False,)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module belongs to no engine, and a pickled one must load without this library."""
        module = self._module()
        return partial, (type(module).zero_grad, module)  # type: ignore[union-attr]
