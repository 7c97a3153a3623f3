"""Wrapping a method of a client's class, where the client's own code cannot work with a partitioned model."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def wrap_method(module_name: str, class_name: str, method_name: str, wrapper: Callable[..., Any]) -> None:
    """Have calls of a method go to `wrapper(method, self, *args, **kwargs)`. A repeated call changes nothing.

    Nothing is imported for this: a client that is not loaded, or whose release lacks the method, does not call it.
    """
    owner = getattr(sys.modules.get(module_name), class_name, None)
    method = getattr(owner, method_name, None)
    if method is None or getattr(method, "_ds_wrapper", None) is wrapper:
        return

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    wrapped._ds_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, method_name, wrapped)
