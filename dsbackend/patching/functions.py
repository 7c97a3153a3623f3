"""Wrapping a client's function or method, where the client's own code cannot work with a sharded model."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def wrap_function(target: str, wrapper: Callable[..., Any]) -> None:
    """Have calls of `module:function` or `module:Class.method` go to `wrapper(function, *args, **kwargs)`.

    A repeated call changes nothing. Nothing is imported: a client that is not loaded, or whose release lacks the
    function, does not call it.
    """
    module_name, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    module = sys.modules.get(module_name)
    owner = getattr(module, class_name, None) if class_name else module
    function = getattr(owner, name, None)
    if function is None or getattr(function, "_ds_wrapper", None) is wrapper:
        return

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    wrapped._ds_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)
